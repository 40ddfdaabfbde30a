"""Events between a parent and its children: orders go down, and reports come up."""

from collections.abc import Container, Iterator

from sojourn import v1 as pb
from sojourn_server.core.calls.fold import keep_agent
from sojourn_server.core.delegation.amounts import SUBAGENTS, Amounts, amounts_of, cost_of, plus
from sojourn_server.core.delegation.state import Child, Link, Share
from sojourn_server.core.fold import begin_lasting_effect, end_effect, spend, transition
from sojourn_server.core.state import State
from sojourn_server.core.units import rebuilt, subtract_usage, utf8_size


def _link(state: State) -> Link:
    assert state.link is not None, "the session has no parent"
    return state.link


def _set_outbox(state: State, child_id: str, orders: list[pb.Event]) -> None:
    """Only the first order is on its way at any time, so that they arrive in order."""
    for earlier in state.outboxes.pop(child_id, [])[:1]:
        end_effect(state, earlier.seq)
    if orders:
        state.outboxes[child_id] = orders
        begin_lasting_effect(state, orders[0])


def _forget_child(state: State, child_id: str) -> None:
    """Clients' answers stay in the outbox, since their acks still depend on the child."""
    del state.children[child_id]
    given = state.outboxes.get(child_id, ())
    _set_outbox(state, child_id, [e for e in given if e.order_given.order.HasField("answer")])


def _charge(state: State, payer: int, cost: Amounts) -> None:
    if state.link is not None and state.link.turn == payer:
        state.link.subagents += cost[SUBAGENTS]
    if payer in state.accounts or (state.active and state.active.number == payer):
        state.accounts[payer] = plus(cost, state.accounts.get(payer, {}))


@transition
def order_given(state: State, event: pb.Event, body: pb.OrderGiven) -> None:
    order, child_id = body.order, body.order.child_session_id
    if order.HasField("assignment"):
        assert child_id not in state.children, "two assignments at once"
        payer, share = state.payer_of(order.call_id), Share(amounts_of(order.assignment.allowance))
        is_workflow = order.assignment.HasField("workflow")
        new = Child(order.call_id, order.step, event.seq, payer, share, is_workflow)
        state.children[child_id] = new
        if order.step and state.workflow:
            state.workflow.input_size += utf8_size(order.assignment.input.text)
        if new.is_iteration:
            state.turn.children += 1
        # A workflow counts as one subagent, however many steps it has.
        _charge(state, payer, cost_of(pb.Usage(), subagents=0 if order.step else 1))
    # A session that has dropped its work cancels children that it no longer knows.
    child = state.children.get(child_id) if order.cancel else state.children[child_id]
    if child and not order.HasField("answer"):
        child.last_order, child.waiting, child.wanted = event.seq, False, {}
        child.cancelled |= order.cancel
    if child and order.HasField("pause"):
        child.paused = order.pause
    if child and order.HasField("grant"):
        child.share.granted = amounts_of(order.grant.total)
    if child and order.HasField("steer"):
        state.flow.steps[child.step].steers.append(order.steer.text)
    _set_outbox(state, child_id, [*state.outboxes.get(child_id, ()), event])


@transition
def order_delivered(state: State, event: pb.Event, body: pb.OrderDelivered) -> None:
    _set_outbox(state, body.child_session_id, state.outboxes[body.child_session_id][1:])
    if body.HasField("failure"):
        if (child := state.children[body.child_session_id]).starts_again_after(body.failure):
            state.turn.unpinned += 1
            state.turn.last_unpinned = body.child_session_id
            _charge(state, child.payer, cost_of(pb.Usage(), subagents=-1))
        elif child.is_workflow and state.has_call(child.call_id):
            state.call(child.call_id).refusal = body.failure
        _forget_child(state, body.child_session_id)
    if (link := state.link) and body.number and body.number == link.answer.passed_on:
        refusal = body.ack.failure if body.ack.HasField("failure") else None
        link.answer = pb.AnswerDecided(number=link.answer.number, failure=refusal)


@transition
def child_reported(state: State, event: pb.Event, body: pb.ChildReported) -> None:
    report = body.report
    child = state.children[report.child_session_id]
    usage = subtract_usage(report.usage, child.usage)
    spend(state, event, usage)
    # An event with a turn has put the tokens into that turn's usage.
    unseen = pb.Usage() if event.turn else usage
    _charge(state, child.payer, cost_of(unseen, max(0, report.subagents - child.subagents)))
    child.subagents, child.wanted = report.subagents, amounts_of(report.wanted)
    child.share.returned = amounts_of(report.returned)
    child.usage, child.last_report, child.waiting = report.usage, report.number, report.waiting
    if body.done:
        assert not child.waits, "a child ended with its waits open"
        if report.in_doubt:
            _take_doubts(state, child, list(report.in_doubt))
        _forget_child(state, report.child_session_id)


def _take_doubts(state: State, child: Child, tools: list[str]) -> None:
    if state.has_call(child.call_id):
        state.call(child.call_id).doubts_below = tools
        return
    if state.link is not None:
        # Each step is an effect of its own, so a participant's doubts bind no other step.
        state.link.add_doubts(tools)
    # A cancelled child reports after its call has ended. Its doubts go wherever that call's went.
    for marks in _lists_of_doubts(state):
        if child.abandoned_as in marks:
            marks += [tool for tool in tools if tool not in marks]


def _lists_of_doubts(state: State) -> Iterator[list[str]]:
    turns = [*state.open_turns, *filter(None, [state.retryable])]
    outcomes = [turn.outcome for turn in turns] + [each.outcome for each in state.inbox]
    yield from (each.in_doubt for each in (*turns, *filter(None, [*outcomes, state.link])))
    yield from (call.origin.in_doubt for call in state.background.values() if call.origin)
    yield from (state.context.in_doubt, *state.unknown_outcomes.values())


@transition
def wait_updated(state: State, event: pb.Event, body: pb.WaitUpdated) -> None:
    child = state.child_showing(body.wait.id)
    assert child is not None and body.wait.id in child.waits, "no such wait"
    child.waits[body.wait.id] = body.wait


@transition
def order_taken(state: State, event: pb.Event, body: pb.OrderTaken) -> None:
    """The event's turn is the one whose result will answer the order."""
    link = _link(state)
    link.order = body.number
    if body.assignment:
        link.usage_before, link.subagents = state.usage, 0
        state.context.in_doubt = list(body.in_doubt)
        link.share, link.refused = Share(amounts_of(body.allowance)), []
    if body.HasField("grant"):
        link.share.granted = amounts_of(body.grant.total)
        link.refused = sorted({*link.refused, *body.grant.spent})
    if event.turn != link.turn:
        link.turn, link.result, link.tools_in_doubt = event.turn, None, []


@transition
def answer_decided(state: State, event: pb.Event, body: pb.AnswerDecided) -> None:
    _link(state).answer = body


@transition
def report_made(state: State, event: pb.Event, body: pb.ReportMade) -> None:
    link = _link(state)
    link.report_effect = begin_lasting_effect(state, event)
    link.reported, link.ended_waits = body.report, {}
    if body.report.result.output_json:
        # Only the delivery needs the result, and a workflow's can be large.
        link.reported = rebuilt(body.report, result=pb.TurnResult())
    link.share.returned = amounts_of(body.report.returned)


@transition
def report_delivered(state: State, event: pb.Event, body: pb.ReportDelivered) -> None:
    _link(state).report_effect = end_effect(state, _link(state).report_effect)


@transition
def handed_off(state: State, event: pb.Event, body: pb.HandedOff) -> None:
    state.keep_earlier(event.seq)
    keep_agent(state)
    state.agent, state.restrictions = body.agent, body.restrictions


def sever(state: State, kept: Container[str] = (), *, with_parent: bool = False) -> None:
    """Ends the ties of a copy to all relatives but those that were copied with it."""
    for child_id, given in list(state.outboxes.items()):
        # A client's answer may be an approval, which no file can vouch for. It had no ack yet.
        orders = [event for event in given if not event.order_given.order.HasField("answer")]
        _set_outbox(state, child_id, orders if child_id in kept else [])
    if state.link is not None and not with_parent:
        end_effect(state, state.link.report_effect)
        state.link = None
    state.children = {name: child for name, child in state.children.items() if name in kept}
    state.strays = {}
    for call in state.open_calls:
        call.child = call.child if call.child in kept else ""
        state.track(call)
    for step in state.workflow.steps.values() if state.workflow else ():
        step.passed, step.approved = [], []
        if step.unedited:
            step.unedited.approved = []
        if step.child and step.child not in kept:
            step.child, step.assigned, step.lost_participant = "", False, True
