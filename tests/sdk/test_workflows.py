import grpc
import pydantic
import pytest

import sojourn
from sojourn import v1 as pb
from sojourn_server.testing import Gate, Reply


@pytest.fixture
def config():
    step = {"participant": "default", "task": "Write.", "inputs": {"given": "input?"}}
    steps = {
        "plain": step,
        "typed": step | {"output_schema": {"type": "object"}},
        "checked": step | {"checks": ["editor"], "attempts": 2},
    }
    workflows = {name: {"steps": {"a": step}, "output": "a"} for name, step in steps.items()}
    return {"workflows": workflows, "checks": {"editor": {"approval": "Is it fit to print?"}}}


def review_of(workflow):
    return next(state.waits[0] for state in workflow.follow() if state.waits)


def test_a_repeated_start_gets_the_same_instance_and_output(client, model):
    class City(pydantic.BaseModel):
        name: str

    model.add('{"name": "Oslo"}')
    assert client.start_workflow("typed", "Norway", id="w").wait() == {"name": "Oslo"}
    assert client.start_workflow("typed", "Norway", id="w").wait(output=City) == City(name="Oslo")
    with pytest.raises(sojourn.AlreadyExistsError):
        client.start_workflow("typed", "Peru", id="w")
    (request,) = model.requests
    (child,) = client.list_sessions(parent="w")
    assert "Norway" in request.text and child.parent.ancestors == ["w"]
    assert [each.id for each in client.list_sessions(workflows=True)] == ["w"]


def test_a_failed_instance_raises_with_its_verdicts(client):
    workflow = client.start_workflow("checked")
    for comment in ("Too dull.", "Still dull."):
        workflow.deny(review_of(workflow), comment=comment)
    with pytest.raises(sojourn.WorkflowFailedError, match="Still dull") as raised:
        workflow.wait()
    assert (raised.value.code, raised.value.reason) == (grpc.StatusCode.ABORTED, "ATTEMPTS_SPENT")
    first, _ = raised.value.workflow.steps[0].attempts
    assert first.verdicts[0].feedback == "Too dull."


def test_a_participant_is_steered_and_replaced(client, model):
    model.add("One.", "Two.", "Three.")
    workflow = client.start_workflow("checked")
    review_of(workflow)
    workflow.steer("a", "Shorter.")
    assert review_of(workflow).review.answer_json == '"Two."'
    workflow.replace("a")
    workflow.approve(review_of(workflow))
    *_, last = workflow.follow()
    assert (last.status, workflow.wait()) == (pb.TURN_STATUS_COMPLETED, "Three.")
    assert len({attempt.child_session_id for attempt in last.steps[0].attempts}) == 2


def test_a_timeout_leaves_the_instance_running_and_a_cancel_ends_it(client, model):
    model.add(Reply(hold=(gate := Gate())))
    workflow = client.workflow(client.start_workflow("plain").id)
    gate.reached.wait()
    with pytest.raises(sojourn.DeadlineExceededError):
        workflow.wait(timeout=0.01)
    workflow.cancel()
    gate.aborted.wait()
    with pytest.raises(sojourn.WorkflowFailedError, match="cancelled"):
        workflow.wait()


def test_a_large_answer_is_reviewed_and_returned_whole(client, model):
    model.add(Reply([text := "x" * 3_200_000]))
    workflow = client.start_workflow("checked")
    whole = [review_of(workflow).review.answer_json, workflow.reviews()[0].review.answer_json]
    assert [len(each) for each in whole] == [len(text) + 2] * 2
    workflow.approve(review_of(workflow))
    assert len(workflow.wait()) == len(workflow.info().result.output_json) - 2 == len(text)


@pytest.mark.parametrize("method", ["info", "wait", "cancel"])
def test_a_plain_session_is_no_workflow(client, session, method):
    session.call("Hello")
    with pytest.raises(sojourn.NotFoundError, match="not a workflow"):
        getattr(client.workflow(session.id), method)()


def test_watching_sessions_goes_on_after_a_cut_and_from_a_cursor(client, connect, relay):
    def finish(id):
        client.session(id, agent="default").call("Hello")

    finish("a")
    batches = connect(relay.address).watch_sessions()
    first = next(batches)
    relay.cut()
    finish("b")
    assert [each.id for each in (*first.sessions, *next(batches).sessions)] == ["a", "b"]
    batches.close()
    resumed = client.watch_sessions(first.cursor)
    assert [each.id for each in next(resumed).sessions] == ["b"]
    resumed.close()
