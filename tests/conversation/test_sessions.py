"""The unary calls: run a turn, create, list, read and delete."""

import asyncio
import random

import pytest

from sojourn import v1 as pb
from sojourn_server.store.journal import PAGE_BYTES
from sojourn_server.testing import Reply
from tests.conversation.support import (
    COMPLETED,
    MIB,
    assert_goes_on,
    finished,
    held_reply,
    mid_reply,
    on_disk,
    refused,
    running,
    to_end,
    turns,
)
from tests.harness import command, send

TAKEN = ("ALREADY_EXISTS", "SESSION_EXISTS")
DELETED = ("NOT_FOUND", "SESSION_DELETED")


def with_file(**content):
    return {"text": "look", "attachments": [{"media_type": "image/png", **content}]}


async def blob(client, blob_id, session_id="s"):
    pieces = client.ReadBlob(session_id=session_id, blob_id=blob_id)
    return b"".join([piece.data async for piece in pieces])


async def pages(call, field, **request):
    found, token = [], ""
    while True:
        page = await call(page_token=token, **request)
        found.append(getattr(page, field))
        if not (token := page.next_page_token):
            return found


async def test_run_turn_answers_with_the_turn_and_the_session(serve):
    client, _ = await serve()
    answer = await client.RunTurn(input={"text": "one"})
    session = answer.session

    assert [answer.turn] == await turns(client, session.id)
    assert session == await client.session(session.id)
    assert (session.status, session.last_result) == (pb.SESSION_STATUS_FINISHED, answer.turn.result)
    events = await client.events(session.id)
    assert (session.create_time, session.update_time) == (events[0].time, events[-1].time)
    assert (answer.turn.create_time, answer.turn.end_time) == (events[1].time, events[-1].time)


async def test_a_turn_outlives_its_call_and_a_repeat_waits_for_the_same_one(serve):
    client, model = await serve()
    gate = held_reply(model)
    first = client.RunTurn(session_id="s", agent={}, input={"text": "one"}, command_id="id")
    await gate.reached
    first.cancel()
    during = asyncio.create_task(client.run("one", command_id="id"))
    await client.submit(send("two"))
    gate.open()

    turn = (await during).turn
    assert (turn.number, turn.result.text) == (1, "Once upon a time.")
    assert (await client.run("one", command_id="id")).turn == turn
    await assert_goes_on(client, "one", "two")


async def test_run_turn_answers_with_a_queued_turn_while_the_session_is_paused(serve):
    client, _ = await serve()
    first = await client.run("one", agent={"checkpoints": {"before_model": True}})
    second = await client.run("two")
    assert (first.turn.status, second.turn.status) == (pb.TURN_STATUS_ACTIVE, pb.TURN_STATUS_QUEUED)
    assert second.session.status == pb.SESSION_STATUS_PAUSED


async def test_simultaneous_run_turns_each_get_their_own_answer(serve):
    client, _ = await serve()
    answers = await asyncio.gather(*(client.run(str(number)) for number in range(20)))
    assert [a.turn.result.text for a in answers] == [f"You said: {n}" for n in range(20)]


async def test_creating_again_gives_the_same_session_and_other_content_is_refused(model, tmp_path):
    request = {"session_id": "s", "agent": {"instructions": "Hi."}, "metadata": {"a": "1", "b": ""}}
    async with running(model, tmp_path) as client:
        made = await asyncio.gather(*(client.CreateSession(**request) for _ in range(5)))
        assert all(each == made[0] for each in made)
    async with running(model, tmp_path, agents={"default": {"temperature": 1}}) as client:
        assert await client.CreateSession(**request) == made[0]
        for change in ({"agent": {}}, {"metadata": {"a": "1"}}):
            assert await refused(client.CreateSession(**request | change)) == TAKEN
        await assert_goes_on(client)
    assert model.requests[0].instructions == "Hi."
    assert model.requests[0].body["temperature"] == 1


async def test_sessions_are_listed_newest_first_by_page_status_and_labels(serve):
    client, _ = await serve()
    for number in range(6):
        labels = {"half": str(number % 2), "third": str(number % 3)}
        await client.CreateSession(session_id=str(number), metadata=labels)
    await client.run("one", "2")

    async def listed(**request):
        found = await pages(client.ListSessions, "sessions", **request)
        return ["".join(session.id for session in page) for page in found]

    assert await listed() == await listed(page_size=2**32 - 1) == ["543210"]
    assert await listed(page_size=3) == ["543", "210"]
    assert await listed(status=pb.SESSION_STATUS_FINISHED) == ["2"]
    assert await listed(metadata={"half": "0"}, page_size=2) == ["42", "0"]
    assert await listed(metadata={"half": "0", "third": "1"}) == ["4"]
    assert await listed(metadata={"half": "0"}, status=pb.SESSION_STATUS_NEW) == ["40"]
    assert await listed(metadata={"half": "2"}) == [""]


async def test_turns_and_events_come_in_pages(serve):
    client, _ = await serve()
    for text in "abcd":
        await client.run(text)

    found = await pages(client.ListTurns, "turns", session_id="s", page_size=2)
    assert [[turn.input.text for turn in page] for page in found] == [["a", "b"], ["c", "d"]]
    page = await client.ListEvents(session_id="s", after_seq=4, page_size=3)
    assert ([event.seq for event in page.events], page.last_seq) == ([5, 6, 7], 21)
    assert await client.ListEvents(session_id="s", after_seq=21) == pb.ListEventsResponse(
        last_seq=21
    )


async def test_an_attachment_becomes_a_blob_of_its_own_session(serve):
    client, model = await serve()
    data = b"\x89PNG\r\n\x1a\n" + random.Random(1).randbytes(4 * MIB + 1)
    turn = (await client.RunTurn(session_id="s", agent={}, input=with_file(data=data))).turn
    (stored,) = turn.input.attachments
    assert await blob(client, stored.blob_id) == data

    await client.RunTurn(session_id="s", input=with_file(blob_id=stored.blob_id))
    assert [m.media for m in model.requests[-1].messages] == [["image/png"], [], ["image/png"]]

    await client.CreateSession(session_id="t")
    borrowed = client.RunTurn(session_id="t", input=with_file(blob_id=stored.blob_id))
    for call in (borrowed, blob(client, stored.blob_id, "t")):
        assert await refused(call) == ("NOT_FOUND", "BLOB_NOT_FOUND")


async def test_long_text_is_clipped_in_every_response_and_whole_in_a_blob(serve):
    asked, answered = "é" * (3 * MIB), "字" * (3 * MIB // 2)
    client, model = await serve(
        [Reply([answered], usage=None)], agents={"default": {"context_window": 10**8}}
    )
    stream = await client.attach("s", agent={}, after_seq=0)
    answer = await client.run(asked)
    await stream.result()

    assert model.requests[0].text == asked
    assert answer.turn.clipped
    assert answer.session.clipped
    assert answer.turn.status == COMPLETED
    assert await turns(client) == [answer.turn]
    assert stream.events == await client.events()
    assert max(event.ByteSize() for event in stream.events) <= MIB
    assert "".join(update.delta.text for update in stream.updates) == answered
    queued, reply, _ = [
        pb.Event.FromString(await blob(client, event.whole_blob_id))
        for event in stream.events
        if event.whole_blob_id
    ]
    assert (queued.turn_queued.input.text, reply.assistant_message.text) == (asked, answered)


async def test_many_large_items_are_spread_over_responses_under_4_mib(serve):
    client, _ = await serve()
    large = "x" * (MIB - 1000)
    await client.CreateSession(session_id="s", agent={"checkpoints": {"before_model": True}})
    for _ in range(6):
        await client.submit(send(large))
    for _ in range(10):
        await client.CreateSession(agent={"instructions": large[: MIB // 2 - 1000]})

    assert sum(map(len, await pages(client.ListTurns, "turns", session_id="s"))) == 6
    assert sum(map(len, await pages(client.ListSessions, "sessions"))) == 11
    stream = await client.attach("s", after_seq=0)
    await stream.call.done_writing()
    await to_end(stream)
    assert stream.events == await client.events()
    assert [event.turn_queued.input.text for event in stream.events].count(large) == 6


async def test_a_delete_stops_the_work_ends_the_calls_and_retires_the_id(model, tmp_path):
    async with running(model, tmp_path) as client:
        stream, gate = await mid_reply(client, model, send("one"))
        waiting = asyncio.create_task(client.run("two"))
        await client.until(lambda session: session.queued_turns)
        await client.DeleteSession(session_id="s")

        await gate.aborted
        assert await refused(to_end(stream)) == await refused(waiting) == DELETED
    async with running(model, tmp_path) as client:
        for call in (client.session(), client.run("x"), client.DeleteSession(session_id="s")):
            assert await refused(call) == DELETED
        assert await refused(client.CreateSession(session_id="s")) == TAKEN
        assert not (await client.ListSessions()).sessions
    assert len(model.requests) == 1


@pytest.mark.parametrize("hibernate_after", [0, 30])
async def test_a_delete_erases_the_bytes_from_the_files(model, tmp_path, hibernate_after):
    async with running(model, tmp_path, hibernate_after=hibernate_after) as client:
        sizes = random.Random(2)
        for name in ("forget-me", "keep-me"):
            await client.CreateSession(
                session_id=name[0], agent={"instructions": name}, metadata={name: name}
            )
            for data in (name.encode() * 2000, b"shared"):
                await client.RunTurn(session_id=name[0], input=with_file(data=data))
        for name in ["forget-me", "keep-me"] * 15:  # so that the two share pages
            await client.run(name * sizes.randrange(1, 200), name[0])
        assert b"forget-me" in on_disk(tmp_path)

        await client.DeleteSession(session_id="f")
        assert b"forget-me" not in on_disk(tmp_path)
        shared = (await turns(client, "k"))[1].input.attachments[0].blob_id
        assert await blob(client, shared, "k") == b"shared"
    assert b"forget-me" not in on_disk(tmp_path)


async def test_a_delete_that_races_commands_leaves_nothing_behind(model, tmp_path):
    async def race(client, name):
        await client.run("forget-me", name)
        calls = [client.run("forget-me", name), client.submit(command(cancel={}), name)]
        calls += [client.DeleteSession(session_id=name), client.run("forget-me", name)]
        calls += [client.attach(name, agent={}), client.session(name), turns(client, name)]
        random.Random(name).shuffle(calls)
        for outcome in await asyncio.gather(*calls, return_exceptions=True):
            assert not isinstance(outcome, Exception) or outcome.code().name == "NOT_FOUND"

    async with running(model, tmp_path, hibernate_after=0) as client:
        await asyncio.gather(*(race(client, str(number)) for number in range(12)))
        assert not (await client.ListSessions()).sessions
    assert b"forget-me" not in on_disk(tmp_path)


async def test_reads_do_not_wake_a_session_and_a_command_does(model, tmp_path):
    async with running(model, tmp_path) as client:
        before = await client.RunTurn(session_id="s", agent={}, input=with_file(data=b"png"))
    async with running(model, tmp_path) as client:
        await client.events()
        await blob(client, (await turns(client))[0].input.attachments[0].blob_id)
        before.session.hibernated = True
        assert (await client.ListSessions()).sessions == [before.session]
        assert await client.session() == before.session

        await assert_goes_on(client, "look")
        assert not (await client.session()).hibernated
        assert [m.media for m in model.requests[-1].messages] == [["image/png"], [], []]


async def test_a_session_hibernates_once_its_last_client_has_left(serve):
    client, _ = await serve(hibernate_after=0.02)
    stream = await client.attach("s", agent={})
    await client.run("one")
    await client.run("one", "alone")
    await client.until(lambda session: session.hibernated, "alone")
    assert not (await client.session()).hibernated

    stream.call.cancel()
    await client.until(lambda session: session.hibernated)
    await assert_goes_on(client, "one")


async def test_above_the_cap_the_longest_idle_hibernate_and_the_busy_never(serve):
    client, model = await serve(max_resident_sessions=3)
    stream, gate = await mid_reply(client, model, send("one"))
    stream.call.cancel()
    for name in "abcad":
        await client.run("one", name)

    sessions = (await client.ListSessions()).sessions
    assert {session.id for session in sessions if not session.hibernated} == {"s", "a", "d"}
    gate.open()
    assert (await finished(client)).last_result.text == "Once upon a time."


async def test_constant_eviction_and_abandoned_calls_lose_nothing_and_pin_nothing(serve):
    client, model = await serve(max_resident_sessions=1, hibernate_after=0)

    async def talk(name):
        for number in range(6):
            request = {"session_id": name, "agent": {}, "command_id": str(number)}
            abandoned = [
                client.RunTurn(input={"text": str(number)}, **request),
                client.WatchSession(session_id=name),
            ]
            await client.ListSessions(page_size=1)
            for call in abandoned:
                call.cancel()
            await client.RunTurn(input={"text": str(number)}, **request)
        await assert_goes_on(client, *"012345", session_id=name)
        await client.until(lambda session: session.hibernated, name)

    await asyncio.gather(*map(talk, "abcdef"))
    assert len(model.requests) == 6 * 7


async def test_turns_are_listed_as_finished_however_large_their_reasoning(serve):
    """The store reads a turn's end with its reply, so a page of short ends can stop early."""
    client, _ = await serve(lambda _: Reply("Yes.", reasoning="x" * (PAGE_BYTES // 8)))
    for _ in range(10):
        await client.run("Think.")
    texts, token = [], ""
    while token or not texts:
        page = await client.ListTurns(session_id="s", page_token=token)
        texts, token = texts + [turn.result.text for turn in page.turns], page.next_page_token
    assert texts == ["Yes."] * 10
