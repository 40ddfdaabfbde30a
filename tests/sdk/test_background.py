"""Progress, background calls and questions."""

import threading

import pytest

import sojourn
from sojourn import v1 as pb
from sojourn._standing import Standing
from sojourn_server.testing import Call

ASK = Call("ask_user", {"question": "Which colour?", "choices": ["Red", "Blue"]})


@pytest.fixture
def go():
    yield (go := threading.Event())
    go.set()


@pytest.fixture
def config(go):
    def crawl(context: sojourn.Context, page: int = 1) -> str:
        context.progress("Crawling", done=page)
        go.wait()
        return f"Crawled {page}."

    tools = {
        "fetch": {"python": crawl},
        "crawl": {"python": crawl, "background": True},
        "refund": {"python": lambda: "Refunded.", "background": True, "review": "always"},
    }
    return {"tools": tools, "agents": {"default": {"tools": [*tools, "ask_user"]}}}


@pytest.mark.parametrize("method", ["call", "stream", "wait"])
def test_progress_is_reported_while_the_call_runs(session, model, go, method):
    model.add(Call("fetch", {"page": 3}), "Done.")
    seen, updates = [], []
    options = {"on_progress": lambda p: (seen.append(p), go.set()), "on_update": updates.append}
    if method == "wait":
        reply = session.wait(session.cast("Go."), **options)
    else:
        reply = getattr(session, method)("Go.", temperature=0, **options)
    assert (reply.finish() if method == "stream" else reply).text == "Done."
    assert [(each.message, each.done) for each in seen] == [("Crawling", 3)]
    assert any(update.event.HasField("tool_finished") for update in updates)


def test_outcome_waits_for_the_reply_to_a_call_and_finds_it_later(session, model, go):
    model.add(Call("crawl", {}), "Begun.", "Nine.", "It is crawled.", "Bye.")
    session.call("Go.")
    (call,) = session.info().background_calls
    session.call("When do you open?")
    reply = session.outcome(on_progress=lambda _: go.set())
    assert (reply.turn, reply.text) == (3, "It is crawled.")
    session.call("Thanks.")
    assert session.outcome(call) == session.outcome(call.id) == session.outcome() == reply


def test_outcome_waits_through_a_review_and_tells_calls_apart(session, model, go):
    model.add(Call("refund", {}), Call("crawl", {}), "Both begun.", "Crawled.", "Paid.")
    session.call("Go.")
    refund, crawl = session.info().background_calls
    go.set()
    assert session.outcome(crawl).text == "Crawled."
    with pytest.raises(sojourn.DeadlineExceededError):
        session.outcome(refund, timeout=0.2)
    session.approve(*session.reviews())
    assert session.outcome(refund).text == "Paid."


def test_the_outcome_of_a_cancelled_or_unknown_call(session, model):
    model.add(Call("refund", {}), "Asked.")
    with pytest.raises(sojourn.NotFoundError, match="no background call yet"):
        session.outcome()
    session.chat("Go.")
    with pytest.raises(sojourn.NotFoundError, match="no background call nope"):
        session.outcome("nope")
    call_id, name, _ = session.chat("/calls").text.split()
    session.chat(f"/calls cancel {call_id}")
    assert (name, session.outcome().status) == ("refund", "cancelled")
    assert session.chat("/calls").text == "No background calls."


def test_chat_shows_a_question_and_takes_the_next_line_for_its_answer(client, session, model):
    model.add(ASK, "Blue it is.", ASK, "Never mind.")
    assert session.chat("Paint it.").text == "Which colour?\n1. Red\n2. Blue"
    assert client.session(session.id).chat("2").text == "Blue it is."
    assert model.requests[-1].results[0].text == "Blue"
    session.chat("Again.")
    assert session.chat("/decline").text == "Never mind."
    with pytest.raises(sojourn.FailedPreconditionError, match="no question"):
        session.chat("/decline")


def test_chat_goes_on_beside_a_review_in_the_background(session, model):
    model.add(Call("refund", {}), "Asked.")
    session.chat("Refund me.")
    assert (session.chat("y").text, len(session.reviews())) == ("You said: y", 1)


def test_a_misspelt_way_to_wait_is_named(session):
    with pytest.raises(TypeError, match="no option 'on_progres'"):
        session.wait(on_progres=print)


def test_standing_follows_a_call_that_a_worker_takes():
    wait = pb.Wait(id="w", worker={"name": "shop", "call": {"id": "c"}})
    started = {"call": {"id": "c"}, "worker_id": "7", "expire_time": {"seconds": 9}}
    standing = Standing()
    standing.take(pb.Update(attached={"last_seq": 1, "waits": [wait]}))
    standing.take(pb.Update(event={"seq": 2, "tool_started": started}))
    taken = standing.waits["w"]
    assert (taken.worker.name, taken.worker.worker_id, taken.expire_time.seconds) == (
        "shop",
        "7",
        9,
    )
