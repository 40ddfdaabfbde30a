"""Health tells ready from draining from a store that is down."""

import resource
import signal

import pytest

from sojourn_server.testing import Gate, Reply
from tests.harness import (
    PATIENCE,
    Client,
    ServerProcess,
    model_config,
    reason,
    refusal,
    send,
    until,
)
from tests.operations.support import READY, STORE_DOWN, health


@pytest.fixture
async def served(tmp_path, model):
    with ServerProcess(tmp_path, "shutdown_grace = 30" + model_config(model)) as server:
        async with Client(server.address) as client:
            await client.CreateSession(session_id="s")
            yield server, client


async def test_a_draining_server_says_so_while_its_turns_finish(served, model):
    server, client = served
    assert await health(client) == READY
    model.add(Reply(["Once ", gate := Gate(), "more."]))
    await client.submit(send("hello"))
    await gate.reached

    server.process.send_signal(signal.SIGTERM)
    await until(lambda: health(client), lambda serving: serving == {"store"})
    gate.open()
    assert server.process.wait(PATIENCE) == 0


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux, to limit a process")
async def test_a_store_that_fails_is_reported_and_so_is_its_return_with_no_traffic(served):
    server, client = served

    def limit_files(size):
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    limit_files(0)
    assert reason(await refusal(client.CreateSession(session_id="t"))) == "STORE_UNAVAILABLE"
    await until(lambda: health(client), STORE_DOWN.__eq__)
    limit_files(resource.RLIM_INFINITY)
    await until(lambda: health(client), READY.__eq__)
