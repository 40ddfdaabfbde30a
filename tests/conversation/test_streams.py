"""Converse and WatchSession: one history, cursors, previews and the half-close."""

import asyncio

import pytest

from sojourn import v1 as pb
from sojourn_server.testing import Gate, Reply
from tests.conversation.support import (
    MIB,
    PLAIN_TURN,
    assert_goes_on,
    finished,
    mid_reply,
    refused,
    to_end,
)
from tests.harness import Stream, command, kinds, send, steer


async def test_an_attach_with_no_id_creates_a_session_of_the_default_agent(serve):
    client, _ = await serve()
    first, second = [(await client.attach(metadata={"a": "b"})).session for _ in range(2)]
    assert first.id != second.id
    assert (first.agent.name, first.status) == ("default", pb.SESSION_STATUS_NEW)
    assert first == await client.session(first.id)
    assert first.metadata == {"a": "b"}


async def test_an_attach_leaves_an_existing_session_as_it_is(serve):
    client, _ = await serve()
    created = (await client.CreateSession(session_id="s", metadata={"a": "b"})).session
    stream = await client.attach("s", agent={"instructions": "Other."}, metadata={"a": "b"})
    assert stream.session == created


@pytest.mark.parametrize(("after_seq", "first"), [(0, 1), (3, 4), (6, 7), (None, 7)])
async def test_a_cursor_replays_what_follows_it_and_then_goes_live(serve, after_seq, first):
    client, _ = await serve()
    await client.run("one")
    stream = await client.attach("s", after_seq=after_seq)
    await stream.submit(send("two"))
    await stream.call.done_writing()
    await to_end(stream)

    assert stream.session.last_seq == 6
    assert stream.events == (await client.events())[first - 1 :]


async def test_every_client_sees_one_history_and_only_its_own_acks(serve):
    client, _ = await serve()
    await client.CreateSession(session_id="s")
    watcher = Stream(client.WatchSession(session_id="s", after_seq=0))

    async def take_part(name):
        stream = await client.attach("s", after_seq=0)
        mine = [each for _ in range(4) for each in (send(name), steer(name), command(cancel={}))]
        for each in mine:
            await stream.submit(each)
        assert [ack.command_id for ack in stream.acks] == [each.id for each in mine]
        return stream

    streams = await asyncio.gather(*map(take_part, "abcd"))
    await finished(client)
    journal = await client.events()
    for stream in (*streams, watcher):
        await stream.until(lambda stream=stream: len(stream.events) == len(journal))
        assert stream.events == journal
        seen = 0
        for update in stream.updates:
            seen = update.event.seq or seen
            assert not update.HasField("ack") or update.ack.seq > seen
    assert not watcher.acks


async def test_a_half_closed_stream_ends_with_ok_once_the_queue_has_run(serve):
    client, model = await serve()
    stream, gate = await mid_reply(client, model, send("one"))
    for each in (send("two"), send("")):
        await stream.call.write(pb.ConverseRequest(command=each))
    await stream.call.done_writing()
    await stream.until(lambda: len(stream.acks) == 3)
    gate.open()
    await to_end(stream)

    assert (await stream.call.code()).name == "OK"
    assert kinds(stream.events).count("turn_finished") == 2


async def test_a_half_closed_stream_does_not_wait_for_a_paused_session(serve):
    client, _ = await serve()
    stream = await client.attach("s", agent={"checkpoints": {"before_model": True}})
    await stream.call.write(pb.ConverseRequest(command=send("one")))
    await stream.call.done_writing()
    await to_end(stream)
    assert kinds(stream.events)[-1] == "session_paused"


async def test_dropping_the_stream_never_stops_a_turn(serve):
    client, model = await serve(hibernate_after=0)
    stream, gate = await mid_reply(client, model, send("one"))
    stream.call.cancel()
    assert not (await client.session()).hibernated
    gate.open()

    assert (await finished(client)).last_result.text == "Once upon a time."
    assert kinds(await client.events())[1:] == PLAIN_TURN
    await client.until(lambda session: session.hibernated)


async def test_a_client_that_joins_mid_reply_gets_the_preview_from_its_start(serve):
    client, model = await serve()
    _, gate = await mid_reply(client, model, send("one"))
    late = await client.attach("s")
    await late.until(lambda: late.preview == "Once ")
    gate.open()

    assert (await late.result()).text == "Once upon a time."
    # It may have kept a preview from an earlier stream.
    assert late.updates[1].delta == pb.Delta(turn=1, text="Once ", restart=True)


async def test_a_reply_that_is_tried_again_restarts_the_preview(serve):
    gate = Gate()
    client, _ = await serve([Reply(["A false ", gate], drop=True), "The true one."])
    stream = await client.attach("s", agent={})
    await stream.submit(send("one"))
    await stream.until(lambda: stream.preview == "A false ")
    gate.open()

    assert (await stream.result()).text == "The true one."
    assert any(update.delta.restart for update in stream.updates)


async def test_a_replay_has_no_deltas(serve):
    client, _ = await serve()
    await client.run("one")
    stream = await client.attach("s", after_seq=0)
    await stream.call.done_writing()
    await to_end(stream)
    assert kinds(stream.updates) == ["attached"] + ["event"] * 6


async def test_a_client_that_never_reads_holds_nobody_up_and_misses_nothing(serve):
    client, _ = await serve(lambda _: "ok")
    asleep = await client.attach("s", agent={}, after_seq=0)
    for _ in range(24):  # more than the transport buffers
        await client.run("x" * (MIB // 2))
        await client.submit(command(reset={}))

    journal = await client.events()
    await asleep.until(lambda: len(asleep.events) == len(journal))
    assert asleep.events == journal
    assert (await asleep.submit(send("awake"))).turn == 25


async def test_a_stream_must_attach_first_and_only_once(serve):
    client, _ = await serve()
    for requests in ([pb.ConverseRequest(command=send("early"))], []):
        unattached = client.stub.Converse(iter(requests))
        assert await refused(unattached.read()) == ("FAILED_PRECONDITION", "NOT_ATTACHED")

    stream = await client.attach("s", agent={})
    for request in (pb.ConverseRequest(attach={"session_id": "t"}), pb.ConverseRequest()):
        await stream.call.write(request)
    assert (await stream.submit(send("one"))).failure.reason == "ALREADY_ATTACHED"
    await stream.result()
    assert [ack.failure.reason for ack in stream.acks[1:]] == ["INVALID_ARGUMENT", ""]
    await assert_goes_on(client, "one")
