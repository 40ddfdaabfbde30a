"""Runs a program with no shell, and leaves none of its processes behind."""

import asyncio
import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, NamedTuple

from sojourn_server.providers.results import Trouble
from sojourn_server.text import shorten
from sojourn_server.tools.threads import Threads

_INHERITED = ("PATH", "HOME", "LANG", "LC_ALL", "TMPDIR", "TZ")
_LARGEST_PIPE = 2**20


class Ended(NamedTuple):
    status: int | None
    """The exit status. It is negative if a signal ended the program, and None if its time did."""
    output: bytes
    errors: bytes


def ending(status: int | None, timeout: float) -> str:
    if status is None:
        return f"timed out after {timeout:g} s"
    if status < 0:
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"


@contextlib.contextmanager
def _watchdog() -> Iterator[Callable[[int], object]]:
    """A process that kills the group it is told of, if its pipe closes because the server died."""
    try:
        dog = subprocess.Popen(
            ["/bin/sh", "-c", 'read group && { read _ || kill -s KILL -- "-$group"; }'],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={},
            start_new_session=True,
        )
    except FileNotFoundError:  # Some containers have no shell, and end with their server anyway.
        yield lambda _: None
        return
    except OSError as error:
        raise Trouble(f"cannot start a process: {error.strerror}") from None
    with dog:
        pipe = dog.stdin
        assert pipe is not None
        try:
            yield lambda group: pipe.write(b"%d\n" % group)
        finally:
            dog.kill()


class Runner:
    """Runs programs, and keeps the last `kept` bytes of each stream. `merge` joins the two."""

    def __init__(self, cwd: Path, kept: int, *, merge: bool) -> None:
        self._cwd = cwd
        self._kept = kept
        self._stderr = subprocess.STDOUT if merge else subprocess.PIPE
        self._threads = Threads("process")

    async def run(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        given: str = "",
        cwd: Path | None = None,
        timeout: float | None = None,
    ) -> Ended:
        with _watchdog() as watch, self._start(command, env, given, cwd or self._cwd) as process:
            try:
                watch(process.pid)
                with (
                    self._reading(process.stdout) as output,
                    self._reading(process.stderr) as errors,
                ):
                    ended = await self._threads.start(process.wait)
                    done, _ = await asyncio.wait([ended], timeout=timeout)
            finally:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                await self._threads.run(process.wait)
        return Ended(process.returncode if done else None, bytes(output), bytes(errors))

    def _start(
        self, command: Sequence[str], env: Mapping[str, str], given: str, cwd: Path
    ) -> subprocess.Popen[bytes]:
        inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        # The input is a file, because writing to a pipe would block if the program never read it.
        with tempfile.TemporaryFile() as stdin:
            stdin.write(given.encode())
            stdin.seek(0)
            try:
                # Spawning through the event loop would run gRPC's fork handlers, which can
                # deadlock.
                return subprocess.Popen(
                    command,
                    stdin=stdin,
                    stdout=subprocess.PIPE,
                    stderr=self._stderr,
                    cwd=cwd,
                    env={**inherited, **env},
                    start_new_session=True,
                )
            except (OSError, ValueError) as error:
                why = getattr(error, "strerror", None) or "its environment holds a NUL character"
                if getattr(error, "filename", None) == cwd:
                    why = f"there is no folder {shorten(str(cwd), 500)} that it can enter"
                raise Trouble(f"cannot start {command[0]!r}: {why}") from None

    @contextlib.contextmanager
    def _reading(self, pipe: IO[bytes] | None) -> Iterator[bytearray]:
        """Collects a pipe's tail. It never waits for the end, which a stray process may delay."""
        tail, loop = bytearray(), asyncio.get_running_loop()
        if pipe is None:
            yield tail
            return
        os.set_blocking(descriptor := pipe.fileno(), False)

        def read() -> None:
            with contextlib.suppress(BlockingIOError):
                if not (data := os.read(descriptor, _LARGEST_PIPE)):
                    loop.remove_reader(descriptor)
                tail.extend(data)
                del tail[: -self._kept]

        loop.add_reader(descriptor, read)
        try:
            yield tail
            read()
        finally:
            loop.remove_reader(descriptor)
