"""Send, steer, cancel and reset, and the ids that make them safe to repeat."""

import asyncio

import pytest

from sojourn import v1 as pb
from sojourn_server.testing import Gate, Reply
from tests.conversation.support import (
    CANCELLED,
    COMPLETED,
    PLAIN_TURN,
    assert_goes_on,
    dialogue,
    failure,
    finished,
    mid_reply,
    refused,
    running,
    turns,
)
from tests.harness import command, kinds, send, steer


async def test_a_send_is_acked_before_its_events_and_runs_one_turn(serve):
    client, _ = await serve([Reply("Hello there.", usage=(7, 3))])
    stream = await client.attach("s", agent={})
    ack = await stream.submit(send("/reset", id="first"))
    result = await stream.result()

    assert ack == pb.Ack(command_id="first", turn=1, seq=2)
    assert kinds(stream.updates)[:3] == ["attached", "ack", "event"]
    assert kinds(stream.events) == PLAIN_TURN
    assert stream.events[0].command_id == "first"
    assert {event.turn for event in stream.events} == {1}
    assert result == pb.TurnResult(
        status=COMPLETED,
        text="Hello there.",
        finish_reason=pb.FINISH_REASON_STOP,
        usage={"input_tokens": 7, "output_tokens": 3},
        agent_revision=stream.session.agent.revision,
    )


async def test_sends_queue_in_order_up_to_a_bound(serve):
    client, model = await serve(max_queued_turns=2)
    stream, gate = await mid_reply(client, model, send("one"))
    assert [(await stream.submit(send(text))).turn for text in ("two", "three")] == [2, 3]
    assert failure(await stream.submit(send("four"))) == ("RESOURCE_EXHAUSTED", "QUEUE_FULL")
    impatient = await stream.submit(send("five", only_if_idle=True))
    assert failure(impatient) == ("FAILED_PRECONDITION", "SESSION_BUSY")

    session = await client.session()
    assert (session.active_turn, session.queued_turns) == (1, [2, 3])
    assert [turn.status for turn in await turns(client)] == [
        pb.TURN_STATUS_ACTIVE,
        *[pb.TURN_STATUS_QUEUED] * 2,
    ]
    gate.open()
    await finished(client)
    assert [request.text for request in model.requests] == ["one", "two", "three"]
    await assert_goes_on(client, "one", "two", "three")


async def test_a_steer_cuts_the_reply_and_keeps_what_was_seen(serve):
    client, model = await serve()
    stream, gate = await mid_reply(client, model, send("a story"))
    assert (await stream.submit(steer("shorter", turn=1))).turn == 1

    cut = await stream.next("assistant_message")
    assert (cut.text, cut.finish_reason) == ("Once ", pb.FINISH_REASON_INTERRUPTED)
    assert (await stream.result()).text == "You said: shorter"
    await gate.aborted
    assert [text.strip() for _, text in dialogue(model.requests[1])] == [
        "a story",
        "Once",
        "shorter",
    ]
    await assert_goes_on(client, "a story")


async def test_a_steer_after_the_step_cuts_nothing_and_is_seen_before_the_turn_ends(serve):
    client, model = await serve()
    stream, gate = await mid_reply(client, model, send("a story"))
    await stream.submit(steer("and then?", after_step=True))
    gate.open()

    assert (await stream.result()).text == "You said: and then?"
    assert dialogue(model.requests[1])[1:] == [
        ("assistant", "Once upon a time."),
        ("user", "and then?"),
    ]


async def test_a_steer_with_no_active_turn_is_a_send_unless_it_names_a_turn(serve):
    client, _ = await serve()
    await client.run("one")
    late = client.submit(steer("too late", turn=1))
    assert await refused(late) == ("FAILED_PRECONDITION", "TURN_NOT_ACTIVE")
    assert (await client.submit(steer("two"))).turn == 2
    await assert_goes_on(client, "one", "two")


async def test_a_steer_that_races_the_end_of_a_turn_is_seen_exactly_once(serve):
    client, model = await serve()
    stream = await client.attach("s", agent={})
    for number in range(20):
        asked = model.request(len(model.requests))
        await stream.submit(send(f"send-{number}."))
        if number % 2:
            await asked
        await stream.submit(steer(f"steer-{number}."))
        await finished(client)

    heard = " ".join(text for role, text in dialogue(model.requests[-1]) if role == "user")
    assert heard.split() == [f"{kind}-{n}." for n in range(20) for kind in ("send", "steer")]


async def test_a_cancel_stops_the_model_keeps_the_text_and_lets_the_queue_run(serve):
    client, model = await serve()
    stream, gate = await mid_reply(client, model, send("one"))
    await stream.submit(send("two"))
    assert (await stream.submit(command(cancel={}))).turn == 1

    result = await stream.result()
    assert (result.status, result.text) == (CANCELLED, "Once ")
    assert result.finish_reason == pb.FINISH_REASON_INTERRUPTED
    await gate.aborted
    assert (await stream.result()).text == "You said: two"


@pytest.mark.parametrize(
    ("cancel", "statuses"),
    [
        ({"turn": 2}, [COMPLETED, CANCELLED, COMPLETED]),
        ({"clear_queue": True}, [CANCELLED] * 3),
        ({"turn": 3, "clear_queue": True}, [COMPLETED, CANCELLED, CANCELLED]),
        ({"turn": 9}, [COMPLETED] * 3),
    ],
)
async def test_a_cancel_ends_just_the_turns_that_it_names(serve, cancel, statuses):
    client, model = await serve()
    stream, gate = await mid_reply(client, model, send("one"))
    for each in (send("two"), send("three"), command(cancel=cancel)):
        assert not (await stream.submit(each)).HasField("failure")
    gate.open()
    await finished(client)

    assert [turn.status for turn in await turns(client)] == statuses
    assert kinds(await client.events()).count("turn_finished") == 3
    await assert_goes_on(client, "one", "two", "three")


async def test_a_steer_outlives_the_cancel_of_its_turn(serve):
    client, model = await serve()
    stream, _ = await mid_reply(client, model, send("one"))
    await stream.submit(steer("in French", after_step=True))
    await stream.submit(command(cancel={}))
    await client.run("two")
    assert model.requests[-1].text == "in French\n\ntwo"


async def test_a_cancel_before_the_first_word_leaves_a_usable_session(serve):
    client, model = await serve()
    model.add(Reply("never", hold=(gate := Gate())))
    stream = await client.attach("s", agent={})
    await stream.submit(send("one"))
    await gate.reached
    await stream.submit(command(cancel={}))
    assert (await stream.result()).text == ""
    await assert_goes_on(client, "one")


async def test_the_retry_of_a_cancel_that_found_nothing_spares_a_later_turn(serve):
    client, model = await serve()
    await client.run("one")
    first = await client.submit(cancel := command(cancel={}))
    _, gate = await mid_reply(client, model, send("two"))
    again = await client.submit(cancel)
    gate.open()

    assert (again.duplicate, again.seq, again.turn) == (True, first.seq, 0)
    assert (await finished(client)).last_result.status == COMPLETED


async def test_a_reset_clears_the_context_and_keeps_the_journal_and_usage(serve):
    client, model = await serve()
    stream, gate = await mid_reply(client, model, send("a secret"))
    busy = await stream.submit(command(reset={}))
    assert failure(busy) == ("FAILED_PRECONDITION", "SESSION_BUSY")
    gate.open()
    before = await finished(client)

    await stream.submit(command(reset={"label": "fresh"}))
    assert (await stream.next("context_reset")).label == "fresh"
    assert (await client.session()).usage == before.usage
    await assert_goes_on(client, "a secret")
    assert dialogue(model.requests[-1]) == [("user", "still there?")]


async def test_a_repeat_gets_the_first_ack_for_the_life_of_the_session(model, tmp_path):
    commands = [send("one"), *(command(cancel={"turn": 9}) for _ in range(600)), send("two")]

    async def assert_remembered(client):
        last_seq = (await finished(client)).last_seq
        for index in (0, 1, 256, 257, 601):
            again = await client.submit(commands[index])
            assert again.duplicate
            again.duplicate = False
            assert again == acks[index]
            other = client.submit(send("other", id=commands[index].id))
            assert await refused(other) == ("ALREADY_EXISTS", "COMMAND_ID_REUSED")
        assert (await client.session()).last_seq == last_seq

    async with running(model, tmp_path) as client:
        stream = await client.attach("s", agent={})
        for each in commands:
            await stream.call.write(pb.ConverseRequest(command=each))
        await stream.until(lambda: len(stream.acks) == len(commands))
        acks = stream.acks
        assert [ack.command_id for ack in acks] == [each.id for each in commands]
        await assert_remembered(client)
    async with running(model, tmp_path) as client:
        await assert_remembered(client)
        await assert_goes_on(client, "one", "two")


async def test_simultaneous_repeats_apply_once(serve):
    client, _ = await serve()
    await client.CreateSession(session_id="s")
    acks = await asyncio.gather(*(client.submit(send("one", id="same")) for _ in range(20)))
    assert sorted(ack.duplicate for ack in acks) == [False] + [True] * 19
    await assert_goes_on(client, "one")


async def test_refusals_empty_ids_and_other_sessions_ids_are_not_remembered(serve):
    client, _ = await serve()
    await client.run("elsewhere", "other", command_id="id")
    await client.CreateSession(session_id="s")
    assert await refused(client.submit(send(" \n", id="id"))) == ("INVALID_ARGUMENT", "EMPTY_INPUT")
    for each in (send("one", id="id"), send("twice", id=""), send("twice", id="")):
        assert not (await client.submit(each)).duplicate
    await assert_goes_on(client, "one", "twice", "twice")


async def test_turn_options_hold_for_their_turn_only(serve):
    client, model = await serve(agents={"default": {"instructions": "Be brief.", "top_p": 0.5}})
    options = {"extra_instructions": "Rhyme.", "profile": {"temperature": 0}}
    await client.run("one", options=options)
    await client.run("two")

    first, second = model.requests
    assert (first.body["temperature"], first.body["top_p"]) == (0, 0.5)
    assert b"Rhyme." in first.raw
    assert b"Rhyme." not in second.raw
    assert "temperature" not in second.body
