"""Orderings between a parent and its child that random runs seldom reach."""

from sojourn_server.core.advance import advance
from sojourn_server.core.outcomes import Checked, Opening, Reply, settle

from sojourn import v1 as pb
from sojourn_server.config import Agent, Config
from sojourn_server.config.providers import Provider
from sojourn_server.core import commands, delegation, lifecycle, spec, workflow_commands
from sojourn_server.core.draft import Draft
from sojourn_server.core.policy import Policy
from sojourn_server.core.state import State

AGENT = Agent(model="main:model", subagents=("default",))
POLICY = Policy(Config(providers={"main": Provider(api="demo")}, agents={"default": AGENT}))
SPEC = spec.configured_spec("default", AGENT)


def new_draft():
    return Draft(State(), POLICY, 1000, session_id="id")


def last(draft, kind):
    """The newest event of a kind, once all that follows has been decided."""
    advance(draft)
    return next(event for event in reversed(draft.events) if event.HasField(kind))


def submit(draft, **command):
    return commands.decide(draft, pb.Command(**command), "", None)


def report(draft, status):
    order = last(draft, "order_given").order_given.order
    made = pb.Report(
        child_session_id=order.child_session_id,
        number=draft.next_seq,
        order=order.number,
        result={"status": status},
    )
    delegation.take_report(draft, made)


def open_attempt(draft):
    settle(draft, last(draft, "attempt_entered").seq, Opening("{}", []))
    return last(draft, "order_given").order_given.order.assignment.input.text


def workflow_with_an_answer(attempts):
    step = {"name": "a", "participant": "p", "task": "Go.", "checks": ["c"], "attempts": attempts}
    definition = pb.WorkflowDefinition(steps=[step], max_parallel=1, participants={"p": SPEC})
    lifecycle.create(draft := new_draft(), pb.AgentSpec(), {}, b"")
    workflow_commands.open_workflow(draft, definition, "", [pb.Pin(provider="c", participant="p")])
    open_attempt(draft)
    report(draft, pb.TURN_STATUS_COMPLETED)
    return draft


def test_a_result_does_not_wait_for_the_subagents_of_a_later_turn():
    task = {"input": {"text": "Go."}, "agent": SPEC, "parent": {"ancestors": ["parent"]}}
    delegation.take_order(child := new_draft(), "parent", pb.Order(number=1, assignment=task))
    submit(child, send={"input": {"text": "And this."}})
    child.emit(pb.ReportMade(), turn=0)  # an earlier report, which is still on its way
    settle(child, last(child, "reply_started").seq, Reply(pb.AssistantMessage(text="Done.")))
    call = pb.ToolCall(name="default", arguments_json='{"task": "More."}')
    settle(child, last(child, "reply_started").seq, Reply(pb.AssistantMessage(tool_calls=[call])))
    advance(child)
    child.emit(pb.ReportDelivered(), turn=0)
    assert child.state.children
    assert last(child, "report_made").report_made.report.result.text == "Done."


def test_a_steer_that_comes_with_the_last_failure_is_refused():
    draft = workflow_with_an_answer(attempts=1)
    settle(draft, last(draft, "check_started").seq, Checked(pb.VERDICT_BLOCK))
    ack = submit(draft, steer_participant={"step": "a", "text": "Be brief."})
    assert ack.failure.reason == "STEP_NOT_ACTIVE"


def test_a_steer_outlasts_an_attempt_that_ended_before_the_model_saw_it():
    draft = workflow_with_an_answer(attempts=3)
    submit(draft, steer_participant={"step": "a", "text": "Be brief."})
    assert "Be brief." in open_attempt(draft)
    report(draft, pb.TURN_STATUS_FAILED)
    assert "Be brief." in open_attempt(draft)
