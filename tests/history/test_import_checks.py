"""An import is whole or nothing, and grants nothing that this server's config does not."""

import asyncio
import gzip
import sqlite3

import pytest

from sojourn import v1 as pb
from sojourn_server.clock import Pace
from sojourn_server.core.proof import Proof
from sojourn_server.testing import Call
from tests.harness import reason, refusal
from tests.history.support import (
    PNG,
    approve,
    export,
    file_of,
    first,
    import_,
    plain,
    say,
    settled,
    show,
    with_tools,
)


async def journal(serve, refund):
    """The events of one turn with a call. The tool's count of runs is left at 0."""
    source, _ = await serve(plain, **with_tools(refund))
    await say(source, "use refund")
    refund.runs = 0
    return await source.events()


async def test_a_cut_or_damaged_file_is_refused_and_leaves_nothing(serve, tmp_path):
    source, _ = await serve(plain)
    await show(source)
    data = await export(source)
    target, _ = await serve(plain, store=str(tmp_path / "target.db"))
    for at in (*range(0, len(data), 23), len(data) - 1):
        flipped = data[:at] + bytes([data[at] ^ 0x10]) + data[at + 1 :]
        for bad in (data[:at], flipped):
            assert reason(await refusal(import_(target, bad, "s"))) == "INVALID_EXPORT", at

    database = sqlite3.connect(tmp_path / "target.db")
    for table in ("sessions", "events", "blobs", "staged"):
        assert database.execute(f"SELECT * FROM {table}").fetchall() == []
    database.close()
    assert (await import_(target, data)).id == "s"


async def test_a_file_that_cannot_be_used_is_refused_with_the_cause(serve):
    client, _ = await serve(plain)
    await show(client)
    data, events = await export(client), await client.events()
    from_the_future = pb.Event.FromString(b"\xba\x3e\x00")  # an empty field 999
    files = {
        "not a Sojourn export": gzip.compress(data),
        "ends too soon": data[:-1],
        "checksum": data.replace(b"look", b"LOOK"),
        "a newer Sojourn wrote it": file_of(events, b'{"version":3}'),
        "no events": file_of([]),
        "blob": file_of(events),
        "event 2 does not follow": file_of([events[0], *events[2:]], blobs=[PNG]),
        "newer": file_of([*events, from_the_future], blobs=[PNG]),
        "after its end": data + data,
    }
    said = {}
    for cause, file in files.items():
        (outcome,) = await asyncio.gather(import_(client, file, cause), return_exceptions=True)
        said[cause] = outcome.details() if isinstance(outcome, Exception) else "accepted"
    assert {cause: text for cause, text in said.items() if cause not in text} == {}


@pytest.mark.parametrize(
    ("spec", "why"),
    [
        ({"tools": {"names": ["refund"]}}, "NOT_ALLOWED"),
        ({"profile": {"model": "other:model"}}, "NOT_ALLOWED"),
        ({"name": "root"}, "AGENT_NOT_FOUND"),
        ({"client_tools": [{"name": "recall"}]}, "INVALID_ARGUMENT"),
    ],
)
async def test_a_spec_beyond_the_targets_config_is_refused(serve, refund, spec, why):
    config = {"tools": {"refund": {"python": refund}}, "providers": {"other": {"api": "demo"}}}
    client, _ = await serve(plain, **config)
    await say(client, "hello")
    events = await client.events()
    events[0].session_created.agent.MergeFrom(pb.AgentSpec(**spec))
    assert reason(await refusal(import_(client, file_of(events), "copy"))) == why


async def test_a_queued_turn_cannot_name_a_provider_that_the_agent_lacks(serve):
    client, _ = await serve(plain)
    await say(client, "hello")
    events = (await client.events())[:2]
    events[1].turn_queued.options.profile.model = "demo:echo"
    assert reason(await refusal(import_(client, file_of(events), "copy"))) == "NOT_ALLOWED"


async def test_the_targets_limits_bind_an_imported_session(serve, refund):
    events = await journal(serve, refund)
    target, _ = await serve(lambda request: Call("refund"), **with_tools(refund, max_steps=2))
    await import_(target, file_of(events))
    assert (await target.run("go on")).turn.result.failure.reason == "MAX_STEPS"


async def test_an_approval_in_a_file_is_asked_for_again(serve, refund):
    config = with_tools(refund, review="always")
    source, _ = await serve(plain, **config)
    await source.run("use refund")
    await approve(source)
    events = await source.events()
    target, _ = await serve(plain, **config)
    await import_(target, file_of(events[: first(events, "wait_ended").seq]))
    assert (await settled(target)).waits[0].review.call.name == "refund"
    assert refund.runs == 1


async def test_a_call_that_needed_no_review_at_its_source_gets_the_targets(serve, refund):
    events = await journal(serve, refund)
    target, _ = await serve(plain, **with_tools(refund, review="always"))
    await import_(target, file_of(events[: first(events, "assistant_message").seq]))
    assert (await settled(target)).waits[0].review.call.name == "refund"
    assert refund.runs == 0


async def imported(client, events):
    """Whether the file was taken. A refusal must be for being invalid."""
    (outcome,) = await asyncio.gather(import_(client, file_of(events)), return_exceptions=True)
    assert not isinstance(outcome, Exception) or reason(outcome) == "INVALID_EXPORT"
    return not isinstance(outcome, Exception)


@pytest.mark.parametrize("turn", [0, 1])
async def test_a_step_written_into_a_file_never_runs(serve, refund, turn):
    events = await journal(serve, refund)
    started = first(events, "tool_started")
    started.turn = turn
    target, _ = await serve(plain, **with_tools(refund, review="always"))
    if await imported(target, events[: started.seq]):
        await settled(target)
    assert refund.runs == 0


def withdrawing(kind):
    return lambda events: [pb.Event(content_withdrawn={"seqs": [first(events, kind).seq]})]


def compacting(replaced):
    return lambda _: [pb.Event(context_compacted={"summary": "notes", "replaced": replaced})]


def repeating_the_turn(events):
    return [pb.Event.FromString(e.SerializeToString() + b"\x18\x02") for e in events[1:]]


@pytest.mark.parametrize("api", ["openai-chat", "anthropic"])
@pytest.mark.parametrize(
    "edit",
    [
        pytest.param(withdrawing("assistant_message"), id="a result with no call"),
        pytest.param(withdrawing("turn_started"), id="a withdrawal of no message"),
        pytest.param(compacting(2), id="a cut between call and result"),
        pytest.param(compacting(99), id="a cut past the end"),
        pytest.param(repeating_the_turn, id="one call id twice"),
    ],
)
async def test_no_file_gives_the_model_an_invalid_history(serve, refund, edit, api):
    events = await journal(serve, refund)
    target, model = await serve(plain, api=api, **with_tools(refund))
    if await imported(target, [*events, *edit(events)]):
        await say(target, "hello")
    assert model.faults == []


async def test_no_file_puts_a_message_between_a_call_and_its_result(serve, refund):
    events = await journal(serve, refund)
    at = first(events, "assistant_message").seq
    events.insert(at, pb.Event(turn=1, context_compacted={"summary": "notes", "replaced": 2}))
    target, model = await serve(plain, **with_tools(refund))
    if await imported(target, events):
        await say(target, "hello")
    assert model.faults == []


async def test_other_work_runs_between_the_events_of_one_commit(serve, monkeypatch):
    client, _ = await serve(plain)
    await say(client, "hello")
    data, take, others_ran = await export(client), Proof.take, []

    def noting(proof, event):
        assert len(others_ran) == event.seq - 1
        asyncio.get_running_loop().call_soon(others_ran.append, True)
        take(proof, event)

    monkeypatch.setattr(Proof, "take", noting)
    monkeypatch.setattr(Pace, "is_due", lambda _: True)
    await import_(client, data, "copy")
    assert len(others_ran) == len(await client.events())
