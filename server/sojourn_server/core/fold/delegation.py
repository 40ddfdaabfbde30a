"""Events between a parent and its children: orders go down, and reports come up."""

from sojourn import v1 as pb
from sojourn_server.core.fold.table import begin_lasting_step, end_step, spend, transition
from sojourn_server.core.state import Child, State
from sojourn_server.core.units import subtract_usage


def owner(state: State, wait_id: str) -> Child | None:
    """The child that a wait is shown for. Such a wait's id is the child's, a slash, and its own."""
    child_id, slash, _ = wait_id.partition("/")
    return state.children[child_id] if slash else None


@transition
def order_given(state: State, event: pb.Event, body: pb.OrderGiven) -> None:
    order = body.order
    if order.HasField("assignment"):
        assert order.child_session_id not in state.children, "two assignments at once"
        state.children[order.child_session_id] = Child(order.call_id, order.step, event.seq)
    child = state.children[order.child_session_id]
    child.last_order, child.waiting = event.seq, False
    child.cancelled |= order.cancel
    if order.HasField("steer"):
        state.flow.runs[child.step_name].steers.append(order.steer.text)
    child.outbox.append(event)
    begin_lasting_step(state, child.outbox[0])  # one at a time, so that they arrive in order


@transition
def order_delivered(state: State, event: pb.Event, body: pb.OrderDelivered) -> None:
    child = state.children[body.child_session_id]
    end_step(state, child.outbox.pop(0).seq)
    if body.HasField("failure"):
        del state.children[body.child_session_id]
    elif child.outbox:
        begin_lasting_step(state, child.outbox[0])


@transition
def child_reported(state: State, event: pb.Event, body: pb.ChildReported) -> None:
    report = body.report
    child = state.children[report.child_session_id]
    spend(state, event, subtract_usage(report.usage, child.usage))
    child.usage, child.last_report, child.waiting = report.usage, report.number, report.waiting
    if body.done:
        assert not child.waits, "a child ended with its waits open"
        for order in child.outbox:
            end_step(state, order.seq)
        del state.children[report.child_session_id]


@transition
def wait_updated(state: State, event: pb.Event, body: pb.WaitUpdated) -> None:
    child = owner(state, body.wait.id)
    assert child is not None and body.wait.id in child.waits, "no such wait"
    child.waits[body.wait.id] = body.wait


@transition
def order_taken(state: State, event: pb.Event, body: pb.OrderTaken) -> None:
    """The event's turn is the one whose result will answer the order."""
    link = state.link
    assert link is not None, "an order with no parent"
    link.order = body.number
    if body.assignment:
        link.usage_before = state.usage
    if event.turn != link.turn:
        link.turn, link.result = event.turn, None


@transition
def report_made(state: State, event: pb.Event, body: pb.ReportMade) -> None:
    assert state.link is not None, "a report with no parent"
    state.link.report_step, state.link.reported = begin_lasting_step(state, event), body.report
    state.link.ended_waits = {}


@transition
def report_delivered(state: State, event: pb.Event, body: pb.ReportDelivered) -> None:
    assert state.link is not None, "a report with no parent"
    state.link.report_step = end_step(state, state.link.report_step)


def sever(state: State) -> None:
    """A copy of a journal has no claim on the original's parent or children."""
    for child in state.children.values():
        for order in child.outbox:
            end_step(state, order.seq)
    if state.link is not None:
        end_step(state, state.link.report_step)
    state.children, state.link = {}, None
    for call in state.active.calls.values() if state.active else ():
        call.child = ""
    for run in state.workflow.runs.values() if state.workflow else ():
        run.child, run.assigned, run.passed = "", False, []
