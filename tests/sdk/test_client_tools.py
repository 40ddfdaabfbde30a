import asyncio
import json
import queue
import sys
import threading

import pytest

import sojourn
from sojourn import v1 as pb
from sojourn_server.testing import Call, Reply
from tests.sdk.support import ACK, joined


@pytest.fixture
def runs():
    return []


@pytest.fixture
def refund(runs):
    def refund(amount: int) -> dict:
        """Refunds an amount."""
        runs.append(amount)
        return {"refunded": amount}

    return refund


def results(session):
    return [
        entry.event.tool_finished.result for entry in session.transcript() if entry.role == "tool"
    ]


def test_a_plain_function_is_offered_and_run(client, model, refund, runs):
    amount = 2**60 + 1
    model.add(Reply("One moment.", calls=[Call("refund", {"amount": amount})]), "Done.")
    assert joined(client.session(tools=[refund]).stream("refund")) == "One moment.\n\nDone."
    assert model.requests[0].tools["refund"]["required"] == ["amount"]
    assert json.loads(model.requests[1].results[0].text) == {"refunded": amount}
    assert runs == [amount]


def test_blocking_and_async_functions_run_side_by_side(client, model):
    everyone = threading.Barrier(21, timeout=20)

    def blocking():
        return everyone.wait() >= 0

    async def awaiting():
        return await asyncio.to_thread(blocking)

    model.add(Reply(calls=[*[Call("blocking")] * 20, Call("awaiting")]), "Done.")
    client.session(tools=[blocking, awaiting]).call("go")
    assert [result.text for result in model.requests[1].results] == ["true"] * 21


async def cancelled():
    raise asyncio.CancelledError


@pytest.mark.parametrize(
    ("function", "failed", "content"),
    [
        (lambda: 1 / 0, True, "ZeroDivisionError: division by zero"),
        (lambda: sys.exit(3), True, "SystemExit: 3"),
        (lambda: next(iter(())), True, "StopIteration"),
        (cancelled, True, "CancelledError"),
        (lambda: object(), False, "The tool ran, but"),
        (lambda: "x" * 2**25, False, "xxx"),
        (lambda: pb.Attachment(data=b"?"), False, "The tool ran, but its result was refused"),
        (lambda: "a\ud800", False, "a\ufffd"),
        (lambda: None, False, "null"),
    ],
)
def test_whatever_a_function_does_its_call_gets_a_result(client, model, function, failed, content):
    model.add(Call("odd"), "Noted.")
    session = client.session(tools=[sojourn.Tool(function, name="odd")])
    assert session.call("go").text == "Noted."
    [result] = results(session)
    assert (result.outcome == pb.TOOL_OUTCOME_FAILED) == failed
    assert content in result.content


def test_a_tool_is_told_what_the_client_knows_of_its_session(client, model):
    seen = []

    def note(context: sojourn.Context):
        seen.append(context)

    model.add(Reply(calls=[Call("note")] * 2), "Done.")
    client.session("shop", tools=[note], metadata={"user": "u1"}).call("go")
    assert model.requests[0].tools["note"]["properties"] == {}
    known = [(each.session_id, each.agent, each.turn, each.metadata) for each in seen]
    assert known == [("shop", "default", 1, {"user": "u1"})] * 2
    assert len({each.idempotency_key for each in seen}) == 2
    assert not any(each.cancelled for each in seen)


def test_a_sync_tool_notices_that_its_turn_is_cancelled(client, model):
    noticed = queue.SimpleQueue()

    def work(context: sojourn.Context):
        session.cancel()
        noticed.put(context.cancelled.wait(30))

    model.add(Call("work"))
    session = client.session(tools=[work])
    assert session.call("go").status == "cancelled"
    assert noticed.get(timeout=60)


def test_an_async_tool_is_cancelled_with_its_turn(client, model, threads):
    began, ended = threading.Event(), threading.Event()

    async def work():
        began.set()
        try:
            await asyncio.Event().wait()
        finally:
            ended.set()

    model.add(Call("work"))
    session = client.session(tools=[work])
    reply = threads.submit(session.call, "go")
    assert began.wait(60)
    session.cancel()
    assert reply.result().status == "cancelled"
    assert ended.wait(60)


def test_of_several_clients_one_runs_the_call(server, connect, model, refund, runs, threads):
    model.add(Call("refund", {"amount": 5}), "Done.")
    sessions = [connect(server.address).session("shared", tools=[refund]) for _ in range(4)]
    sessions[0].cast("refund")
    assert list(threads.map(lambda session: session.wait().text, sessions)) == ["Done."] * 4
    assert runs == [5]


@pytest.mark.parametrize("lost", ["send", "claim", "result"])
def test_a_lost_ack_repeats_nothing(connect, relay, model, refund, runs, lost):
    session = connect(relay.address).session("named", tools=[refund])
    model.add(Call("refund", {"amount": 5}), "Done.")
    relay.lose(ACK, skip=["send", "claim", "result"].index(lost))
    assert session.call("refund").text == "Done."
    assert (runs, relay.losses, len(list(session.turns()))) == ([5], 1, 1)


def test_a_client_without_the_tool_is_told_what_the_turn_waits_for(client, model, refund, runs):
    model.add(Call("refund", {"amount": 5}), "Done.")
    owner = client.session(tools=[refund])
    owner.info()
    reply = client.session(owner.id).call("refund")
    assert (reply.status, reply.waits[0].client_tool.call.name, runs) == ("waiting", "refund", [])
    assert (owner.wait().text, runs) == ("Done.", [5])


def test_a_call_that_waited_gets_its_whole_arguments(client, model):
    def measure(text: str):
        return len(text)

    model.add(Call("measure", {"text": "x" * 1_500_000}), "Done.")
    owner = client.session(tools=[measure])
    owner.info()
    [wait] = client.session(owner.id).call("go").waits
    assert len(json.loads(wait.client_tool.call.arguments_json)["text"]) == 1_500_000
    owner.wait()
    assert [result.content for result in results(owner)] == ["1500000"]


def test_updates_run_new_calls_and_not_replayed_ones(client, model, refund, runs):
    model.add(Call("refund", {"amount": 1}), "Done.", Call("refund", {"amount": 2}), "Done.")
    session = client.session(tools=[refund])
    session.call("one")
    session.cast("two")
    events = (update.event for update in session.updates(after=0))
    next(event for event in events if event.HasField("turn_finished") and event.turn == 2)
    assert runs == [1, 2]


def test_tools_are_replaced_only_when_they_differ(client, refund):
    def offered(**settings):
        tools = client.session("shop", **settings).tools()
        return [tool.name for tool in tools if tool.name != "read_result"]

    assert offered(agent="default") == []
    assert offered(tools=[refund]) == offered(tools=[refund]) == offered(agent="default")
    assert offered() == ["refund"]
    session = client.session("shop")
    assert sum(event.HasField("client_tools_set") for event in session.events()) == 1
    client.session("shop", tools=[refund]).update(agent="default")
    assert offered() == ["refund"]
    session.set_tools([])
    assert offered() == []


def test_reviews_stop_the_call_until_they_are_answered(client, model, refund, runs):
    calls = [Call("refund", {"amount": amount}) for amount in (1, 2, 3)]
    model.add(Reply("Asking.", calls=calls), "Done.")
    session = client.session(tools=[sojourn.Tool(refund, review=True)])
    reply = session.call("refund")
    assert (reply.status, reply.text, list(reply.waits)) == (
        "waiting",
        "Asking.",
        session.reviews(),
    )
    first, second, third = reply.waits
    session.approve(first)
    assert (session.wait().waits, runs) == ((second, third), [1])
    assert session.call("queued behind").status == "waiting"
    session.deny(second.id, comment="Too much.")
    session.approve(third, arguments={"amount": 30}, reviewer="support desk")
    assert (session.wait(reply.turn).text, runs) == ("Done.", [1, 30])
    assert "Too much." in model.requests[1].results[1].text


def test_a_pause_during_a_call_returns_after_it(client, model):
    def hold():
        session.pause()

    model.add(Call("hold"), "Done.")
    session = client.session(tools=[hold])
    assert session.call("go").status == "paused"
    assert len(results(session)) == 1
    session.resume()
    assert session.wait().text == "Done."
