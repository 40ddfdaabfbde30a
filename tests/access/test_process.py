"""What only a whole process shows: its log, its files, and what it holds on to."""

import asyncio
import os
import signal

import psutil
import pytest

from sojourn_server.errors import StartupError
from sojourn_server.testing import ScriptedServer
from tests.access.support import fault
from tests.harness import PATIENCE, Client, ServerProcess

CYCLES = int(os.environ.get("ATTACH_CYCLES", 200))
# The server imports this as a tool, which lets it count its own tasks.
PROBE = """
import asyncio, signal, sys

def _report(*_):
    print("tasks", len(asyncio.all_tasks()), file=sys.stderr, flush=True)

signal.signal(signal.SIGUSR1, _report)

def probe() -> str:
    return ""
"""


async def test_no_secret_reaches_the_log_an_error_or_the_store(tmp_path, issuer):
    url = issuer.config()["jwks"] + "?key=url-secret"
    config = f"""
        tokens.backend.token_env = "BACKEND_TOKEN"
        jwt = {{ issuer = "the-issuer", audience = "sojourn", jwks = "{url}", keys_min_age = 1e-6 }}
    """
    good, bad = (
        ["static-secret", issuer.token(scope="chat")],
        ["wrong-secret", issuer.token(kid="unknown")],
    )
    env, said = {"BACKEND_TOKEN": good[0]}, ""
    with ServerProcess(tmp_path, config, env) as server:
        for token in good:
            async with Client(server.address, token) as client:
                await client.run("hi")
                said += (await fault(client.ListSessions())).message
        issuer.status = 500
        for token in bad:
            async with Client(server.address, token) as client:
                said += (await fault(client.run("hi"))).message
    assert "HTTP 500" in server.log
    stored = b"".join(file.read_bytes() for file in tmp_path.glob("sojourn.db*"))
    assert b"backend" in stored
    for secret in (*good, *bad, "url-secret"):
        assert secret not in said + server.log and secret.encode() not in stored


async def test_a_token_written_in_place_of_its_variable_is_not_repeated():
    with pytest.raises(StartupError, match=r"tokens\.a: .* is not set") as raised:
        async with ScriptedServer(tokens={"a": {"token_env": "pasted-secret"}}):
            pass
    assert "pasted-secret" not in str(raised.value)


async def cycle(address, count):
    """Attaches and drops: by turns the call alone is cancelled, or its connection is closed."""
    async with Client(address) as lasting:
        for number in range(count // 2):
            (await lasting.attach(f"s{number % 10}", agent={})).call.cancel()
            async with Client(address) as passing:
                await passing.attach(f"s{number % 10}", agent={})


async def holdings(server):
    seen, process = server.log.count("tasks"), psutil.Process(server.process.pid)
    process.send_signal(signal.SIGUSR1)
    while server.log.count("tasks") == seen:
        await asyncio.sleep(0.01)
    tasks = int(server.log.rpartition("tasks")[2].split()[0])
    return tasks, process.num_fds(), process.memory_info().rss / 2**20


async def test_attaching_and_dropping_leaves_tasks_sockets_and_memory_flat(tmp_path):
    (tmp_path / "probe.py").write_text(PROBE)
    config = """
        max_streams = 50
        tools.probe.python = "probe:probe"
    """
    with ServerProcess(tmp_path, config) as server:
        await cycle(server.address, 100)
        before = await holdings(server)
        await cycle(server.address, CYCLES)
        async with asyncio.timeout(PATIENCE):
            while (after := await holdings(server))[0] > before[0] or after[1] > before[1]:
                pass
    print(f"tasks, descriptors and MiB: {before} before {CYCLES} cycles, {after} after")
    assert after[2] - before[2] < 4
    assert "Traceback" not in server.log
