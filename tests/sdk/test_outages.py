"""Outages, retries, and learning from the stream that a session rests."""

import pytest

import sojourn
from sojourn import v1 as pb
from sojourn._remote import Remote
from sojourn_server.core.turn import failures
from sojourn_server.testing import Call, Reply
from tests.sdk.support import joined, until

DOWN = Reply(status=503, error="Down for repairs.", headers={"x-request-id": "req-7"})


def refund():
    return "refunded"


@pytest.fixture
def config():
    return {
        "providers": {"scripted": {"retries": 0}},
        "agents": {"default": {"tools": ["refund"]}, "hasty": {"patience": 0}},
        "tools": {"refund": {"python": refund, "review": "always"}},
    }


def test_a_stream_waits_through_an_outage_and_says_why(session, model):
    model.add(DOWN, "Back again.")
    told = []
    stream = session.stream("hi", on_outage=told.append)
    assert joined(stream) == stream.reply.text == "Back again."
    wait, back = told
    assert "Down for repairs." in wait.outage.failure.message
    assert wait.outage.give_up_time.seconds > wait.expire_time.seconds
    assert back is None


def test_a_retry_makes_a_parked_turn_ask_now(session, model, monkeypatch):
    monkeypatch.setattr(failures, "outage_pause_ms", lambda *_: 120_000)
    model.add(DOWN, "Back.")
    turn = session.cast("hi")
    until(session.outage)
    reply = session.retry()
    assert (reply.turn, reply.text, session.outage()) == (turn, "Back.", None)


@pytest.mark.parametrize(
    "retry",
    [
        lambda session: session.retry(),
        lambda session: session.stream_retry(1).finish(),
        lambda session: session.wait(session.cast_retry()),
        lambda session: session.chat("/retry").reply,
    ],
)
def test_a_failed_turn_is_retried_without_its_message(client, model, retry):
    model.add(DOWN, "Back.")
    session = client.session(agent="hasty")
    with pytest.raises(sojourn.TurnFailedError) as raised:
        session.call("hi")
    assert raised.value.provider_request_id == "req-7"
    reply = retry(session)
    assert (reply.turn, reply.text) == (2, "Back.")
    said, failed, *rest = (entry.text for entry in session.transcript())
    assert (said, rest) == ("hi", ["Turn 1 was retried.", "Back."])
    assert "req-7" in failed
    with pytest.raises(sojourn.FailedPreconditionError, match="nothing to retry"):
        session.retry()


def test_a_wait_is_learnt_without_asking_for_the_session(session, model, monkeypatch):
    model.add("Hello.", Call("refund"), "Done.")
    monkeypatch.delattr(Remote, "state")
    session.call("hi")
    reply = session.call("Refund.", command_id="once")
    assert reply.status == "waiting"
    assert session.wait().waits == session.call("Refund.", command_id="once").waits == reply.waits
    assert session.call("Queued.").status == "waiting"
    session.approve(reply.waits[0])
    assert session.wait(reply.turn).text == "Done."


def test_a_stream_that_fell_behind_is_told_of_the_rest(session, model):
    model.add(*["x" * 900_000] * 2)
    updates = session.updates()
    next(updates)
    for _ in range(2):
        session.call("hi")
    end = session.info().last_seq
    rests = (update.rested for update in updates if update.HasField("rested"))
    assert next(each for each in rests if each.last_seq == end).status == pb.SESSION_STATUS_FINISHED
