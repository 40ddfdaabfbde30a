"""A redaction that meets other work, a failure or bad input never misleads."""

import asyncio
import os
import signal
import sys

import pytest

from sojourn_server.core.redaction.record import Redact
from sojourn_server.store import StoreError
from sojourn_server.store.directory import Directory
from sojourn_server.store.revisions import Revisions
from sojourn_server.testing import Call, Gate, Reply, ScriptedModel
from tests.erasure.support import (
    MARK,
    at_rest,
    check_gone,
    obedient,
    redact,
    running,
    stored,
)
from tests.harness import (
    Client,
    ServerProcess,
    command,
    kinds,
    model_config,
    reason,
    refusal,
    send,
    until,
)

_DIE_ON_SWEEPING = """
import os, signal
from sojourn_server.store.sweeper import Sweeper
Sweeper.sweep = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
"""


async def test_a_running_fork_fails_the_call_and_a_repeat_finishes_it(tmp_path):
    gate = Gate()

    def script(request):
        return Reply("Late.", hold=gate) if request.text == "wait" else obedient(request)

    async with running(tmp_path, script) as client:
        await client.run(f"It is {MARK}")
        await client.ForkSession(session_id="s", new_session_id="busy")
        await client.submit(send("wait"), "busy")
        await gate.reached
        error = await refusal(redact(client, "turn_queued"))
        assert (reason(error), "'busy'" in error.details()) == ("SESSION_BUSY", True)
        gate.open()
        assert (await at_rest(client, "busy")).last_result.text == "Late."
        assert len(await redact(client, "turn_queued")) == 2
        await check_gone(client, tmp_path)


async def test_a_fork_that_a_redaction_overtakes_is_refused(tmp_path, monkeypatch):
    async def copy_slowly(self, *args, copy=Directory.copy):
        await copy(self, *args)
        await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(overtake(), loop))

    async def overtake():
        redactions.append(asyncio.create_task(redact(client, "turn_queued")))
        await until(client.events, lambda events: "message_redacted" in kinds(events))

    loop, redactions = asyncio.get_running_loop(), []
    async with running(tmp_path) as client:
        await client.run(f"It is {MARK}")
        with monkeypatch.context() as patch:
            patch.setattr(Directory, "copy", copy_slowly)
            assert reason(await refusal(client.ForkSession(session_id="s"))) == "SESSION_CHANGED"
        await redactions[0]
        await check_gone(client, tmp_path)


async def test_a_long_redaction_that_fails_half_way_is_finished_by_a_repeat(tmp_path, monkeypatch):
    async def fail(*_):
        raise StoreError("the power is out")

    async with running(tmp_path) as client:
        for text in (f"It is {MARK}", "think", "think"):
            await client.run(text)
        with monkeypatch.context() as patch:
            patch.setattr("sojourn_server.engine.redaction.SLICE_ROWS", 1)
            patch.setattr(Revisions, "commit", fail)
            assert reason(await refusal(redact(client, "turn_queued"))) == "STORE_UNAVAILABLE"
        assert [e.seq for e in await client.events() if MARK in str(e)] == [2]
    async with running(tmp_path) as client:
        await redact(client, "turn_queued")
        await check_gone(client, tmp_path)


async def test_a_crash_after_the_commit_leaves_the_files_to_the_next_start(tmp_path):
    """The process kills itself where it would first sweep."""
    (tmp_path / "sitecustomize.py").write_text(_DIE_ON_SWEEPING)
    path = os.pathsep.join([str(tmp_path), *sys.path])
    message = {"text": MARK, "attachments": [{"name": "a.txt", "data": MARK.encode()}]}
    with (
        ScriptedModel(["Noted."]) as model,
        ServerProcess(tmp_path, model_config(model), {"PYTHONPATH": path}) as server,
    ):
        async with Client(server.address) as client:
            await client.RunTurn(session_id="s", input=message, agent={})
            await refusal(redact(client, "turn_queued"))
        assert server.process.wait() == -signal.SIGKILL
    assert MARK.encode() in stored(tmp_path)
    async with running(tmp_path) as client:
        await until(lambda: MARK.encode() not in stored(tmp_path))
        assert kinds(await client.events())[-1] == "message_redacted"


async def test_a_bug_in_its_decision_fails_the_call_and_changes_nothing(tmp_path, monkeypatch):
    async with running(tmp_path) as client:
        await client.run(f"It is {MARK}")
        before = await client.events()
        with monkeypatch.context() as patch:
            patch.setattr(Redact, "decide", lambda *_: 1 / 0)
            assert reason(await refusal(redact(client, "turn_queued"))) == "INTERNAL"
        assert await client.events() == before
        await redact(client, "turn_queued")
        await check_gone(client, tmp_path)


async def test_a_failed_turn_cannot_be_retried_without_its_message(tmp_path):
    async with running(tmp_path, [Reply(status=401, error=f"not {MARK}"), Call("keep")]) as client:
        await client.run(f"It is {MARK}")
        await redact(client, "turn_queued")
        assert MARK.encode() not in stored(tmp_path)
        await refusal(client.submit(command(retry={})))
        assert len(client.model.requests) == 1


@pytest.mark.parametrize(
    ("session_id", "seq", "said"),
    [("s", 0, "seq"), ("s", 1, "holds no message"), ("s", 2**64 - 1, "seq"), ("t", 2, "'t'")],
)
async def test_a_bad_position_is_refused_and_changes_nothing(tmp_path, session_id, seq, said):
    async with running(tmp_path) as client:
        await client.run("Hello")
        before = await client.events()
        assert (
            said in (await refusal(client.RedactMessage(session_id=session_id, seq=seq))).details()
        )
        assert await client.events() == before
