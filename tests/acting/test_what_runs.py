"""Checks see the call that will run, and a call that was given up stays out of others' way."""

import itertools
import json
import queue
import threading

import pydantic
import pytest

import sojourn
from sojourn_server import Context
from sojourn_server.testing import Call, Reply, ScriptedServer
from tests.acting.support import shown, with_tools


def refund(order: int, amount: int = 500) -> str:
    return f"Refunded {amount} of order {order}."


def test_guards_predicates_and_reviewers_see_what_will_run():
    judged = []
    config = with_tools(
        refund,
        agent={"tool_guards": [lambda name, arguments: judged.append(arguments)]},
        review=lambda arguments: arguments["amount"] > 100,
    )
    script = [Call("refund", {"order": "7"}), "Done."]
    with ScriptedServer(script, config) as server, sojourn.Client(server.address) as client:
        session = client.session()
        [wait] = session.call("Refund it.").waits
        assert json.loads(wait.review.call.arguments_json) == {"order": 7, "amount": 500}
        session.approve(wait, arguments={"order": "8"})
        assert session.wait().text == "Done."
    assert judged == [{"order": 7, "amount": 500}, {"order": 8, "amount": 500}]
    assert shown(server.model)[0].endswith("Refunded 500 of order 8.")
    assert rb"\"order\": \"7\"" in server.model.requests[-1].raw


class Refund(pydantic.BaseModel):
    order: int
    amount: int = 500
    notify: bool = True


def request(refund: Refund):
    return refund.model_dump(exclude_unset=True)


@pytest.mark.parametrize(
    ("edit", "given"),
    [
        (None, {"order": 7}),
        ({"refund": {"order": 7, "amount": 50, "notify": True}}, {"order": 7, "amount": 50}),
    ],
)
def test_a_nested_default_is_reviewed_and_still_left_out(edit, given):
    config = with_tools(request, review=lambda arguments: arguments["refund"]["amount"] > 100)
    script = [Call("request", {"refund": {"order": 7}}), "Done."]
    with ScriptedServer(script, config) as server, sojourn.Client(server.address) as client:
        session = client.session()
        [wait] = session.call("Refund it.").waits
        seen = json.loads(wait.review.call.arguments_json)
        assert seen == {"refund": {"order": 7, "amount": 500, "notify": True}}
        session.approve(wait, arguments=edit)
        assert session.wait().text == "Done."
    assert shown(server.model)[0].endswith(json.dumps(given))


@pytest.mark.parametrize(("changes", "polls"), [(0, 3), (8, 11)])
def test_polling_goes_on_for_as_long_as_its_result_changes(changes, polls):
    count = itertools.count()

    def status():
        return min(next(count), changes)

    config = with_tools(status, agent={"max_repeated_calls": 3})
    with (
        ScriptedServer(lambda request: Call("status"), config) as server,
        sojourn.Client(server.address) as client,
        pytest.raises(sojourn.TurnFailedError) as failure,
    ):
        client.session().call("Wait for it.")
    assert (failure.value.reason, next(count)) == ("REPEATED_CALL", polls)


class Desk:
    """A tool that writes to it ignores a cancel until it is released."""

    def __init__(self):
        self.written, self.news, self.release = [], queue.SimpleQueue(), threading.Event()

    def slow(self, context: Context):
        self.news.put("began")
        self.news.put(context.cancelled.wait(60))
        self.release.wait(60)
        self.written.append("slow")

    def quick(self):
        self.written.append("quick")


@pytest.mark.parametrize("alone", ["slow", "quick"])
def test_after_a_cancel_a_sync_tool_is_told_and_alone_still_holds(alone):
    desk = Desk()
    config = with_tools(desk.slow, desk.quick)
    config["tools"][alone]["alone"] = True
    script = [Call("slow"), Call("quick"), Call("quick"), "Elsewhere.", "Done."]
    with ScriptedServer(script, config) as server, sojourn.Client(server.address) as client:
        session = client.session()
        session.cast("One.")
        assert desk.news.get(timeout=60) == "began"
        session.cancel()
        assert desk.news.get(timeout=60) is True
        session.cast("Two.")
        events = (update.event for update in session.updates(after=0))
        next(e for e in events if e.tool_started.call.name == "quick")
        assert client.session().call("Another session is not held up.").text == "Elsewhere."
        desk.release.set()
        assert session.wait().text == "Done."
    assert desk.written == ["quick", "slow", "quick"]


def test_a_call_that_a_hung_one_keeps_waiting_is_not_run():
    desk = Desk()
    config = with_tools(desk.slow, desk.quick)
    config["tools"]["slow"] |= {"alone": True, "timeout": 0.5}
    script = [Reply(calls=[Call("slow"), Call("quick")]), "Done."]
    with ScriptedServer(script, config) as server, sojourn.Client(server.address) as client:
        client.session().call("Go.")
    timed_out, held = shown(server.model)
    assert "timed out" in timed_out and held.startswith("Not run: an earlier call of slow")
    assert desk.written == []
    desk.release.set()
