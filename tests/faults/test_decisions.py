"""A bad value is refused, and a bug in the core costs one command or one turn."""

import dataclasses

import grpc
import pytest

from sojourn import v1 as pb
from sojourn_server.core.commands import COMMANDS
from sojourn_server.core.inputs import Settle, Submit
from sojourn_server.core.machine import Machine
from sojourn_server.core.turn import progress
from sojourn_server.engine.session import LiveSession
from sojourn_server.testing import Gate, Reply
from tests.faults.support import Bug, assert_takes_a_message, count, logged, plant, spy
from tests.harness import command, refusal, send, until

TOOL = {"name": "locate"}


@pytest.mark.parametrize(
    ("policy", "field"),
    [
        ({"every": {"nanos": 1_500_000_000}}, "spec.every"),
        ({"every": {"seconds": 5, "nanos": -1}}, "spec.every"),
        ({"model_planner": {"max_delay": {"nanos": 10**9}}}, "spec.model_planner.max_delay"),
        ({"cron": {"expression": "² * * * *"}}, "cron"),
        ({"cron": {"expression": "*/² * * * *"}}, "cron"),
    ],
)
async def test_a_schedule_out_of_range_is_refused_by_its_field(serve, caplog, policy, field):
    client, _ = await serve()
    await client.CreateSession(session_id="s")
    spec = {"input": {"text": "x"}, "limits": {"max_iterations": 2}, **policy}
    error = await refusal(client.submit(command(start_loop={"spec": spec})))
    assert error.code() == grpc.StatusCode.INVALID_ARGUMENT and field in error.details()
    assert (await client.session()).last_seq == 1 and not logged(caplog, Exception)
    await assert_takes_a_message(client)


async def test_a_decision_that_raises_refuses_only_its_own_command(
    serve, disk, monkeypatch, caplog
):
    def half_done(draft, body):
        draft.emit(pb.AnchorSet(label="half"))
        raise Bug

    broken = dataclasses.replace(COMMANDS["anchor"], decide=half_done)
    monkeypatch.setitem(COMMANDS, "anchor", broken)
    client, _ = await serve([Reply("One.", hold=(gate := Gate())), "Two."])
    stream = await client.attach("s", agent={})
    await stream.submit(send("first"))
    await gate.reached

    # While one commit is held, an outcome and two commands gather for the next round.
    held = disk.hold("client_tools_set")
    await stream.call.write(pb.ConverseRequest(command=command(set_client_tools={"tools": [TOOL]})))
    await held.sprung.wait()
    posted, rounds = spy(monkeypatch, LiveSession, "post"), spy(monkeypatch, Machine, "decide")
    outcomes = spy(monkeypatch, Settle, "__init__")
    gate.open()
    await until(lambda: outcomes)
    for each in (command(anchor={"label": "a"}), send("second")):
        await stream.call.write(pb.ConverseRequest(command=each))
    await until(lambda: len(posted) == 3)
    held.lift()

    assert [(await stream.result()).text for _ in range(2)] == ["One.", "Two."]
    assert [type(item) for item in rounds[0][1]] == [Settle, Submit, Submit]
    assert [ack.failure.reason for ack in stream.acks] == ["", "", "INTERNAL", ""]
    assert await count(client, "anchor_set") == await count(client, "session_faulted") == 0
    assert logged(caplog) == 1


async def test_a_bug_in_advancing_fails_the_turn_and_the_next_one_works(serve, monkeypatch, caplog):
    client, _ = await serve()
    plant(monkeypatch, progress, "advance_turn", lambda draft: draft.state.turn.number == 1, 100)
    failure = (await client.run("first")).turn.result.failure
    assert (failure.code, failure.reason) == (grpc.StatusCode.INTERNAL.value[0], "INTERNAL")
    assert logged(caplog) == await count(client, "session_faulted") == 1
    await assert_takes_a_message(client)
