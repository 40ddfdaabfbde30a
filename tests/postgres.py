"""PostgreSQL for tests and benchmarks: a throw-away server, and a schema for each store.

`python -m tests.postgres COMMAND...` runs a command with SOJOURN_TEST_POSTGRES set to a new server.
"""

import asyncio
import concurrent.futures
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import asyncpg

from tests.harness import lasting_port

VARIABLE = "SOJOURN_TEST_POSTGRES"
URL = os.environ.get(VARIABLE)
_AS_USER = ["runuser", "-u", "postgres", "--"] if os.geteuid() == 0 else []  # it refuses root


def sql(url, statement, *parameters):
    """Blocks, also on a running loop. Gives the rows as tuples."""

    async def run():
        connection = await asyncpg.connect(url)
        try:
            return [tuple(row) for row in await connection.fetch(statement, *parameters)]
        finally:
            await connection.close()

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, run()).result()


@contextlib.contextmanager
def schema(url=URL):
    """Gives the URL of an empty store."""
    name = f"test_{uuid.uuid4().hex}"
    sql(url, f"CREATE SCHEMA {name}")
    try:
        yield f"{url}{'&' if '?' in url else '?'}search_path={name}"
    finally:
        sql(url, f"DROP SCHEMA {name} CASCADE")


class StandIns(contextlib.ExitStack):
    """Puts a schema in the place of each SQLite file that one test names."""

    def __init__(self):
        super().__init__()
        self._urls = {}

    def settings(self, path):
        if (path := Path(path).resolve()) not in self._urls:
            self._urls[path] = self.enter_context(schema())
        # A file has one server at a time. Under one address, each takes over from the last at once.
        return {"store": self._urls[path], "advertise": "unix:the-only-node", "lease": 5}


class Postgres:
    """A server of its own on loopback, in a temporary folder."""

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self._folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="postgres-"))
            if _AS_USER:
                shutil.chown(self._folder, "postgres")
            self._run("initdb", "--no-sync", "-A", "trust", "-U", "postgres", "-E", "UTF8")
            self.port = lasting_port()
            self.url = f"postgresql://postgres@127.0.0.1:{self.port}/postgres"
            self.start()
            stack.callback(self.crash)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    @property
    def pid(self):
        return int(Path(self._folder, "data", "postmaster.pid").read_text().split()[0])

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k '' -N 300"
        self._run("pg_ctl", "start", "-o", options, "-l", "log")

    def crash(self):
        """Stops it with no checkpoint, so that the next start replays its log."""
        if Path(self._folder, "data", "postmaster.pid").exists():
            self._run("pg_ctl", "stop", "-m", "immediate")

    def _run(self, program, *arguments):
        done = subprocess.run(
            [*_AS_USER, _binaries() / program, "-D", "data", *arguments],
            cwd=self._folder,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr


def _binaries():
    """Debian keeps them off the PATH."""
    on_path = shutil.which("initdb")
    found = [Path(on_path)] if on_path else sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    if not found:
        raise RuntimeError("initdb was not found: install PostgreSQL, or put it on the PATH")
    return found[-1].resolve().parent


if __name__ == "__main__":
    if not sys.argv[1:]:
        sys.exit(__doc__)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it is stopped then too
    with Postgres() as server:
        sys.exit(subprocess.call(sys.argv[1:], env=os.environ | {VARIABLE: server.url}))
