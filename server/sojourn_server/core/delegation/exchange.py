"""Both ends of the talk between sessions: a child takes orders, and a parent takes reports.

Each side writes a message to its own journal first and then delivers it, again if need be, so
both must know a repeat when they see one. Neither keeps a task open while the other works.
"""

from dataclasses import dataclass

from sojourn import v1 as pb
from sojourn_server.core import waits
from sojourn_server.core.calls import results, secrets, user_secrets
from sojourn_server.core.delegation import grants, narrowing, orders, pauses, subagents
from sojourn_server.core.delegation.amounts import allowance_of, amounts_of
from sojourn_server.core.delegation.state import Child, ChildPhase, Link, LinkPhase
from sojourn_server.core.draft import Draft
from sojourn_server.core.effects import EFFECTS, Effect, EffectKind, Failed
from sojourn_server.core.state import State
from sojourn_server.core.turn import turns
from sojourn_server.core.units import copied, journal_mark, subtract_usage
from sojourn_server.core.workflows import steps
from sojourn_server.errors import Code, Fault
from sojourn_server.slices import paced

_GONE = (Code.NOT_FOUND, Code.FAILED_PRECONDITION)
_LONGEST_DELAY_SECONDS = 3600
_BEGUN = pb.Failure(
    code=Code.ABORTED,
    reason="OUTCOME_UNKNOWN",
    message="its workflow may have begun before it was cancelled, and may have taken effect",
)


@dataclass(slots=True)
class Deliver(Effect):
    """Hands a message to another session. Its outcome is that session's Ack."""

    request: pb.DeliverRequest

    def is_final(self, refusal: Fault) -> bool:
        """Whether this refusal ends the delivery. After any other, it is tried again."""
        order = self.request.order
        # A cancel that creates its child could fail for as long as the assignment would.
        if self.request.HasField("report") or (order.cancel and not order.HasField("overtaken")):
            # Nothing could take the place of these, so only a session that is gone ends them.
            return refusal.code in _GONE
        return refusal.code != Code.UNAVAILABLE


def take_order(draft: Draft, parent_id: str, order: pb.Order) -> None:
    state, task = draft.state, order.assignment
    if not state.last_seq and order.HasField("overtaken"):
        take_order(draft, parent_id, pb.Order(number=order.number - 1, assignment=order.overtaken))
    elif not state.last_seq and order.HasField("assignment"):
        created = pb.SessionCreated(
            agent=task.agent, metadata=task.metadata, parent=task.parent, owner=task.owner
        )
        created.journal_mark = journal_mark(draft.session_id)
        if task.HasField("restrictions"):
            created.restrictions.CopyFrom(task.restrictions)
        draft.emit(created)
    if (link := state.link) is None or state.parent_id != parent_id:
        raise Fault(Code.FAILED_PRECONDITION, "NOT_A_CHILD", "the child's id is another session's")
    if order.number <= link.order:
        return
    taken = pb.OrderTaken(number=order.number, assignment=order.HasField("assignment"))
    if order.cancel:
        draft.emit(taken, turn=link.turn)
        for turn in state.open_turns:
            turns.cancel_turn(draft, turn)
    elif order.HasField("grant"):
        taken.grant.CopyFrom(order.grant)
        draft.emit(taken, turn=link.turn)
    elif order.HasField("pause"):
        draft.emit(taken, turn=link.turn)
        (pauses.begin if order.pause else pauses.end)(draft)
    elif order.HasField("restrictions"):
        draft.emit(taken, turn=link.turn)
        narrowing.take(draft, order.restrictions)
    elif taken.assignment:
        if link.order:
            # A participant may have been between two attempts when its parent was updated.
            narrowing.take(draft, task.restrictions)
        if task.HasField("allowance"):
            taken.allowance.CopyFrom(task.allowance)
        taken.in_doubt.extend(task.in_doubt)
        if task.owner and not state.owner:
            draft.emit(pb.OwnerSet(owner=task.owner), turn=0)
        draft.emit(taken, turn=state.turn_count + 1)
        queued = pb.TurnQueued(input=task.input, options=task.options, by_user=task.by_user)
        turns.queue_turn(draft, queued)
        if task.HasField("workflow"):
            input_json = task.input.text
            opened = pb.WorkflowOpened(
                definition=task.workflow, input_json=input_json, pins=task.pins
            )
            draft.emit(opened, turn=state.turn_count)
    elif state.active and state.active.number == link.turn:
        draft.emit(taken)
        turns.steer_turn(draft, order.steer, after_step=False)
    else:
        queued = pb.TurnQueued(input=order.steer, options=link.options)
        queued.by_user = link.turn in state.user_turns
        draft.emit(taken, turn=state.turn_count + 1)
        turns.queue_turn(draft, queued)


def work_begun(state: State) -> pb.Ack | None:
    """What an instance answers to its dismissal, where a late order had set it to work."""
    steps = state.workflow.steps.values() if state.workflow else ()
    return pb.Ack(failure=_BEGUN) if any(step.attempts for step in steps) else None


def report_if_changed(draft: Draft, link: Link) -> None:
    state = draft.state
    if link.phase is not LinkPhase.OWING:
        return
    # All that the assignment cost is known only once its own children have stopped.
    stopping = any(child.phase is ChildPhase.STOPPING for child in state.children.values())
    result = None if stopping else link.result
    shown = [] if link.result else state.all_waits
    wanted, returned = grants.request(state, draft.policy, link)
    is_held_up = shown or (state.pause is not None and state.pause.with_children)
    waiting = state.status != pb.SESSION_STATUS_RUNNING if is_held_up else False
    if wanted and not shown:
        waiting = not state.is_at_work
    # An order makes the parent take this child for working, until it hears otherwise.
    last, current = link.reported, link.reported.order == link.order
    known = last.waiting and current, amounts_of(last.wanted) if current else {}
    is_news = result is not None or (waiting, wanted) != known or shown != list(last.waits)
    if not (is_news or wanted):
        return
    usage = subtract_usage(state.usage, link.usage_before)
    # The parent of a child that asks must know how much that child still holds.
    holding = usage, link.subagents, returned
    if not is_news and holding == (last.usage, last.subagents, link.share.returned):
        return
    report = pb.Report(
        child_session_id=draft.session_id,
        number=draft.next_seq,
        order=link.order,
        waiting=waiting,
        waits=shown,
        usage=usage,
        result=state.whole(result, link.turn),
        in_doubt=link.tools_in_doubt,
        subagents=link.subagents,
        ended_waits=link.ended_waits,
        wanted=allowance_of(wanted),
        returned=allowance_of(returned),
    )
    draft.emit(pb.ReportMade(report=report), turn=0)


def check_released(state: State) -> None:
    """A child that is erased before it has reported would leave its parent waiting for ever."""
    if state.link and state.link.phase is not LinkPhase.RELEASED:
        message = f"it is at work for {state.parent_id!r}: cancel it, or delete that"
        raise Fault(Code.FAILED_PRECONDITION, "SESSION_BUSY", message)


def take_report(draft: Draft, report: pb.Report) -> None:
    child_id = report.child_session_id
    child = draft.state.children.get(child_id)
    if child is None or report.order < child.first_order or report.number <= child.last_report:
        return
    # A result from before the latest order, such as a steer, is not the last word.
    current = report.order == child.last_order
    done = current and report.HasField("result")
    if not child.cancelled:
        _show_waits(draft, child_id, child, report)
    brief = pb.Report(
        child_session_id=child_id,
        number=report.number,
        order=report.order,
        waiting=current and report.waiting,
        usage=report.usage,
        subagents=report.subagents,
        in_doubt=report.in_doubt,
        wanted=allowance_of(amounts_of(report.wanted)) if current else None,
        returned=allowance_of(amounts_of(report.returned)),
    )
    turn = 0 if child.cancelled else draft.state.turn_of(child.call_id)
    draft.emit(pb.ChildReported(report=brief, done=done), turn=turn)
    if done:
        _use_result(draft, child, report.result)


def _use_result(draft: Draft, child: Child, result: pb.TurnResult, *, gone: bool = False) -> None:
    if child.phase is ChildPhase.STOPPING:
        return
    if child.is_iteration:
        # A failed or cancelled workflow ends the iteration in the same way.
        failure = result.failure if result.HasField("failure") else None
        turns.end_turn(draft, draft.state.turn, result.status, failure, result.output_json)
    elif child.call_id:
        returned = subagents.workflow_returned if child.is_workflow else subagents.returned
        returned(draft, draft.state.call(child.call_id), result)
    else:
        steps.answered(draft, draft.state.flow.steps[child.step], result, gone=gone)


def _show_waits(draft: Draft, child_id: str, child: Child, report: pb.Report) -> None:
    shown, turn = {}, draft.state.turn_of(child.call_id)
    for wait in map(copied, report.waits):
        wait.id, wait.turn, wait.step = f"{child_id}/{wait.id}", turn, child.step
        wait.child_session_id = wait.child_session_id or child_id
        if wait.secret.for_user:
            origin = draft.state.origin_of(child.call_id)
            wait.secret.for_user = user_secrets.may_give(draft.state, origin, wait.secret.names)
        shown[wait.id] = wait
    for wait_id in [wait_id for wait_id in child.waits if wait_id not in shown]:
        outcome = report.ended_waits.get(wait_id.partition("/")[2], pb.WAIT_OUTCOME_SATISFIED)
        waits.end(draft, wait_id, outcome)
    for wait_id, wait in shown.items():
        if wait_id not in child.waits:
            draft.emit(pb.WaitStarted(wait=wait), turn=turn)
        elif wait != child.waits[wait_id]:
            draft.emit(pb.WaitUpdated(wait=wait), turn=turn)


def _plan_order(draft: Draft, began: pb.Event) -> Deliver:
    order = began.order_given.order
    request = pb.DeliverRequest(
        tenant=draft.tenant, session_id=order.child_session_id, sender=draft.session_id
    )
    if order.HasField("answer"):
        request.answer.MergeFromString(order.answer)
        request.actor, request.number = began.actor, began.seq
    else:
        request.order.CopyFrom(order)
    return Deliver(request)


def _order_delivered(draft: Draft, began: pb.Event, ack: pb.Ack) -> None:
    order = began.order_given.order
    delivered = pb.OrderDelivered(child_session_id=order.child_session_id)
    if order.HasField("answer"):
        # The ack's turn and position are the child's, and would mislead in this session.
        delivered.number = began.seq
        delivered.ack.CopyFrom(ack)
        delivered.ack.turn = delivered.ack.seq = 0
    draft.emit(delivered, turn=0)
    secrets.relay_ended(draft, began.seq, ack)
    turn = draft.state.active
    if turn and turn.last_unpinned == order.child_session_id and ack.HasField("failure"):
        turns.fail_turn(draft, _BEGUN)
    if order.cancel and not draft.state.runs_workflow:
        _dismissed(draft, order, ack)


def _dismissed(draft: Draft, order: pb.Order, ack: pb.Ack) -> None:
    """A model repeats a call that failed, so it is told of a failure only where nothing ran."""
    for call in paced(draft.state.open_calls):
        if call.refusal is None or call.child != order.child_session_id:
            continue
        if order.HasField("overtaken") and not ack.HasField("failure"):
            results.close(draft, call, pb.TOOL_OUTCOME_FAILED, f"Not run: {call.refusal.message}.")
        else:
            results.abandon(draft, call, f"the workflow was given up ({call.refusal.message})")


def _order_failed(draft: Draft, began: pb.Event, failed: Failed) -> None:
    order, failure = began.order_given.order, failed.failure
    if order.HasField("answer"):
        if failure.reason in ("SESSION_NOT_FOUND", "SESSION_DELETED"):
            failure = waits.not_pending(order.child_session_id).failure
        _order_delivered(draft, began, pb.Ack(failure=failure))
        return
    if (child := draft.state.children.get(order.child_session_id)) is None:
        # A dismissal that fails proves nothing about what its child has done.
        _order_delivered(draft, began, pb.Ack(failure=failure))
        return
    for wait_id in list(child.waits):
        waits.withdraw(draft, wait_id)
    draft.emit(pb.OrderDelivered(child_session_id=order.child_session_id, failure=failure), turn=0)
    if failure.code not in _GONE and not order.cancel:
        # The child may be at work, or a late copy of the order may yet set it to work.
        orders.give(draft, orders.dismissal(order))
        if child.is_workflow and child.call_id:
            return
    if child.starts_again_after(failure):
        seconds = min(_LONGEST_DELAY_SECONDS, 4 ** min(draft.state.turn.unpinned, 10))
        provider = pb.ProviderWait(name=f"workflows.{order.assignment.workflow.name}")
        due = waits.expiry(draft, seconds)
        waits.start(draft, pb.Wait(reason=failure.message, provider=provider, expire_time=due))
    else:
        result = pb.TurnResult(status=pb.TURN_STATUS_FAILED, failure=failure)
        _use_result(draft, child, result, gone=True)


def _plan_report(draft: Draft, began: pb.Event) -> Deliver:
    to, report = draft.state.parent_id or "", began.report_made.report
    return Deliver(pb.DeliverRequest(tenant=draft.tenant, session_id=to, report=report))


def _report_ended(draft: Draft, began: pb.Event, outcome: object) -> None:
    """A report only fails where the parent is gone, and then needs none."""
    draft.emit(pb.ReportDelivered(), turn=0)


EFFECTS["order_given"] = EffectKind(_plan_order, _order_delivered, _order_failed)
EFFECTS["report_made"] = EffectKind(_plan_report, _report_ended, _report_ended)
