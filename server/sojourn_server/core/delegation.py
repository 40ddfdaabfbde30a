"""Both ends of the talk between sessions: a child takes orders, and a parent takes reports.

Each side writes a message to its own journal first and then delivers it, again if need be, so
both must know a repeat when they see one. Neither keeps a task open while the other works.
"""

from sojourn import v1 as pb
from sojourn_server.core import subagents, turns, workflows
from sojourn_server.core.draft import Draft
from sojourn_server.core.state import Child, Link
from sojourn_server.core.units import subtract_usage
from sojourn_server.errors import Code, Fault


def take_order(draft: Draft, parent_id: str, order: pb.Order) -> None:
    state, task = draft.state, order.assignment
    if not state.last_seq and order.HasField("assignment"):
        draft.emit(pb.SessionCreated(agent=task.agent, metadata=task.metadata, parent=task.parent))
    if (link := state.link) is None or link.parent.ancestors[-1] != parent_id:
        raise Fault(Code.FAILED_PRECONDITION, "NOT_A_CHILD", "the child's id is another session's")
    if order.number <= link.order:
        return
    taken = pb.OrderTaken(number=order.number, assignment=order.HasField("assignment"))
    if order.cancel:
        draft.emit(taken, turn=link.turn)
        for turn in state.open_turns:
            turns.cancel_turn(draft, turn)
    elif taken.assignment:
        draft.emit(taken, turn=state.turn_count + 1)
        turns.queue_turn(draft, pb.TurnQueued(input=task.input, options=task.options))
    elif state.active and state.active.number == link.turn:
        draft.emit(taken)
        turns.steer_turn(draft, order.steer, after_step=False)
    else:
        draft.emit(taken, turn=state.turn_count + 1)
        turns.queue_turn(draft, pb.TurnQueued(input=order.steer, options=link.options))


def report_if_changed(draft: Draft, link: Link) -> None:
    state = draft.state
    if link.report_step:
        return
    # Only once its own children have stopped is all that the assignment cost known.
    result = None if any(child.cancelled for child in state.children.values()) else link.result
    waits = [] if link.result else state.all_waits
    waiting = bool(waits) and state.status != pb.SESSION_STATUS_RUNNING
    last = link.reported
    if result is None:
        # An order makes the parent take this child for running, until it hears otherwise.
        known_waiting = last.waiting and last.order == link.order
        if waits == list(last.waits) and waiting == known_waiting:
            return
    elif last.HasField("result") and last.order == link.order:
        return
    report = pb.Report(
        child_session_id=draft.session_id,
        number=draft.next_seq,
        order=link.order,
        waiting=waiting,
        waits=waits,
        usage=subtract_usage(state.usage, link.usage_before),
        result=result,
        ended_waits=link.ended_waits,
    )
    draft.emit(pb.ReportMade(report=report), turn=0)


def take_report(draft: Draft, report: pb.Report) -> None:
    child_id = report.child_session_id
    child = draft.state.children.get(child_id)
    if child is None or report.order < child.first_order or report.number <= child.last_report:
        return
    # A result from before the latest order, such as a steer, is not the last word.
    done = report.HasField("result") and report.order == child.last_order
    if not child.cancelled:
        _show_waits(draft, child_id, child, report)
    brief = pb.Report(
        child_session_id=child_id,
        number=report.number,
        order=report.order,
        waiting=report.waiting and report.order == child.last_order,
        usage=report.usage,
    )
    draft.emit(pb.ChildReported(report=brief, done=done), turn=0 if child.cancelled else None)
    if done:
        _use_result(draft, child, report.result)


def order_delivered(draft: Draft, child_id: str, failure: pb.Failure | None) -> None:
    child = draft.state.children[child_id]
    for wait_id in list(child.waits) if failure else ():
        turns.end_wait(draft, wait_id, pb.WAIT_OUTCOME_WITHDRAWN)
    draft.emit(pb.OrderDelivered(child_session_id=child_id, failure=failure), turn=0)
    if failure:
        result = pb.TurnResult(status=pb.TURN_STATUS_FAILED, failure=failure)
        _use_result(draft, child, result, gone=True)


def _use_result(draft: Draft, child: Child, result: pb.TurnResult, *, gone: bool = False) -> None:
    if child.cancelled:
        return
    if child.call_id:
        subagents.returned(draft, draft.state.turn.calls[child.call_id], result)
    else:
        workflows.answered(draft, draft.state.flow.runs[child.step_name], result, gone=gone)


def _show_waits(draft: Draft, child_id: str, child: Child, report: pb.Report) -> None:
    shown = {}
    for own in report.waits:
        wait = pb.Wait()
        wait.CopyFrom(own)
        wait.id, wait.turn, wait.step = (
            f"{child_id}/{own.id}",
            draft.state.turn.number,
            child.step_name,
        )
        wait.child_session_id = own.child_session_id or child_id
        shown[wait.id] = wait
    for wait_id in [wait_id for wait_id in child.waits if wait_id not in shown]:
        outcome = report.ended_waits.get(wait_id.partition("/")[2], pb.WAIT_OUTCOME_SATISFIED)
        turns.end_wait(draft, wait_id, outcome)
    for wait_id, wait in shown.items():
        if wait_id not in child.waits:
            draft.emit(pb.WaitStarted(wait=wait))
        elif wait != child.waits[wait_id]:
            draft.emit(pb.WaitUpdated(wait=wait))
