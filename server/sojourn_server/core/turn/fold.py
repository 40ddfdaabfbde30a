"""Events of a turn's life and of the model's replies."""

import zlib

from sojourn import v1 as pb
from sojourn_server.core.calls import doubt
from sojourn_server.core.calls.fold import take_outcome
from sojourn_server.core.calls.state import OpenCall
from sojourn_server.core.calls.user_secrets import note_turn
from sojourn_server.core.calls.written import asks_to_see_one
from sojourn_server.core.context.fold import append, append_reply, bring_back
from sojourn_server.core.context.messages import estimate
from sojourn_server.core.fold import begin_effect, end_effect, transition
from sojourn_server.core.loops.fold import begin_iteration, end_iteration
from sojourn_server.core.restrictions import narrow
from sojourn_server.core.schemas import fingerprint
from sojourn_server.core.state import State
from sojourn_server.core.turn.state import POLICY_REASON, Incoming, Turn
from sojourn_server.core.workflows.fold import kept_result, reopen


@transition
def turn_queued(state: State, event: pb.Event, body: pb.TurnQueued) -> None:
    assert event.turn == state.turn_count + 1, "turns out of order"
    state.turn_count = event.turn
    # The options are copied, since a reference would keep the whole message in memory.
    (options := pb.TurnOptions()).CopyFrom(body.options)
    turn = Turn(event.turn, event.seq, estimate(body.input), options, body.loop)
    turn.may_show_call = asks_to_see_one(body.input.text)
    if body.brought_in:
        # A history that begins with the assistant has a first turn with no message.
        turn.brought_in, turn.newest_message = True, 0 if body.input.ByteSize() else event.seq
    state.queue.append(turn)
    if body.by_user or state.user_turns:
        note_turn(state, event.turn, body)
    _offer_reader(state, body.input)
    if body.call_id:
        turn.outcome, turn.may_show_call = take_outcome(state, event.seq, body.call_id), False
    elif not body.loop:
        state.unprompted_calls = 0
    if state.workflow and body.retry_of == state.workflow.turn:
        reopen(state.workflow, event.turn)
    elif body.retry_of:
        failed = state.retryable
        assert failed and failed.number == body.retry_of, "no turn to retry"
        turn.seq, turn.input_tokens = failed.seq, failed.input_tokens
        turn.newest_message, turn.in_doubt = failed.newest_message, list(failed.in_doubt)
        turn.messages, turn.may_show_call = list(failed.messages), failed.may_show_call
        turn.outcome = failed.outcome
    if state.link is not None and state.link.turn == event.turn:
        state.link.options = options
        if event.turn == 1 and not state.restrictions_stored:
            # Release 0.1.0 told a child of its parent's restrictions only in this list.
            denied = pb.Restrictions(removed_tools=options.deny_tools)
            state.restrictions = narrow(state.restrictions, denied)
    if body.loop:
        begin_iteration(state, event, body)


def _offer_reader(state: State, message: pb.Input) -> None:
    for file in message.attachments:
        state.context.has_large_result |= file.shown_in_part


@transition
def turn_started(state: State, event: pb.Event, body: pb.TurnStarted) -> None:
    assert state.active is None, "two active turns"
    turn = state.active = state.queue.pop(0)
    turn.started, state.last_started = True, (turn.number, turn.options)
    state.is_earlier_kept = False
    if state.outset is None and state.agent.revision and not turn.brought_in:
        # Most agents have no such settings, so the event names an outset only where it has some.
        state.outset = pb.Outset(agent=state.agent.name)
    turn.in_doubt += state.context.in_doubt
    if state.link and state.link.turn == turn.number:
        turn.in_doubt += state.link.in_doubt
    # A retry's message is in the context already, if the turn that failed got as far as the model.
    if turn.newest_message:
        return
    if turn.brought_in:
        append(state, turn.seq, turn.input_tokens)
    else:
        _put_in_inbox(state, turn)


def _put_in_inbox(state: State, turn: Turn) -> None:
    if all(incoming.seq != turn.seq for incoming in state.inbox):
        state.inbox.append(Incoming(turn.seq, turn.input_tokens, turn.outcome))


@transition
def turn_steered(state: State, event: pb.Event, body: pb.TurnSteered) -> None:
    state.inbox.append(Incoming(event.seq, estimate(body.input)))
    _offer_reader(state, body.input)
    state.turn.may_show_call |= asks_to_see_one(body.input.text)
    state.turn.asked_again = False
    if not body.after_step:
        state.turn.reply_effect = end_effect(state, state.turn.reply_effect)


@transition
def reply_started(state: State, event: pb.Event, body: pb.ReplyStarted) -> None:
    turn = state.turn
    assert not turn.calls, "a model call before every result is in"
    for incoming in state.inbox:
        append(state, incoming.seq, incoming.tokens)
        turn.newest_message = incoming.seq
        turn.messages.insert(0 if incoming.seq == turn.seq else len(turn.messages), incoming.seq)
        if incoming.outcome:
            turn.in_doubt += incoming.outcome.in_doubt
    state.inbox.clear()
    turn.reply_effect, turn.stand_in = begin_effect(state, event), body.stand_in
    turn.model_calls += 1
    turn.answered, turn.passed_checkpoint = False, None


@transition
def reply_held(state: State, event: pb.Event, body: pb.ReplyHeld) -> None:
    state.turn.reply_effect = end_effect(state, state.turn.reply_effect)
    state.turn.held = body.reply


@transition
def assistant_message(state: State, event: pb.Event, body: pb.AssistantMessage) -> None:
    turn = state.turn
    assert not turn.calls, "a reply before every result is in"
    turn.reply_effect, turn.held = end_effect(state, turn.reply_effect), None
    turn.text, turn.finish_reason = body.text or turn.text, body.finish_reason
    append_reply(state, event.seq, body)
    if body.finish_reason == pb.FINISH_REASON_INTERRUPTED:
        assert not body.tool_calls, "calls in a reply that was cut"
        return
    turn.replies += 1
    turn.answered = not body.tool_calls
    turn.overflows = turn.outages = turn.outage_since_ms = 0
    if turn.answered:
        turn.text, turn.repeats, turn.failing_replies = body.text, 0, 0
    else:
        turn.asked_again = False
        _open_calls(state, event.seq, body)


def _open_calls(state: State, seq: int, reply: pb.AssistantMessage) -> None:
    turn, checksum = state.turn, 0
    for index, call in enumerate(reply.tool_calls):
        assert call.id == f"call_{seq}_{index}", "a call's id is not its own"
        turn.tool_calls += 1
        if call.read_arguments_json:
            call = pb.ToolCall(
                id=call.id,
                name=call.name,
                arguments_json=call.read_arguments_json,
                left_out_json=call.left_out_json,
            )
        turn.calls[call.id] = OpenCall(call, turn.tool_calls)
        state.ready_calls[call.id] = turn.tool_calls
        checksum = zlib.crc32((call.name + call.arguments_json).encode(), checksum)
    # Polling is progress while its results change, so the count then starts from the last reply.
    if turn.results_checksum != turn.earlier_results_checksum:
        turn.repeats = min(turn.repeats, 1)
    turn.repeats = turn.repeats + 1 if checksum == turn.calls_checksum else 1
    turn.earlier_results_checksum, turn.results_checksum = turn.results_checksum, 0
    turn.calls_checksum = checksum
    # The reply counts as failing until one of its calls does anything but fail.
    turn.failing_replies += 1


@transition
def answer_rejected(state: State, event: pb.Event, body: pb.AnswerRejected) -> None:
    assert state.turn.answered, "no answer to reject"
    state.turn.answered = False
    state.turn.asked_again = body.no_answer
    state.turn.repairs += not body.no_answer
    append(state, event.seq, len(body.reason) // 3)


@transition
def usage_noted(state: State, event: pb.Event, body: pb.UsageNoted) -> None:
    """Its cost is counted like that of any other event."""
    if body.begun_again:
        state.counted = []


@transition
def work_suspended(state: State, event: pb.Event, body: pb.WorkSuspended) -> None:
    if event.turn:
        state.turn.suspended = True
    state.counted = [seq for seq in (*state.counted, *body.counted_seqs) if seq in state.effects]


@transition
def turn_recovered(state: State, event: pb.Event, body: pb.TurnRecovered) -> None:
    turn = state.turn
    for call in (turn.calls[call_id] for call_id in body.fatal_call_ids):
        call.fatal = True
        turn.fatal_calls.append(fingerprint(call.call))
    turn.suspended = False
    # The model call that replaces a cut one does not count as one more.
    turn.model_calls -= bool(turn.reply_effect)
    _drop_effects(state, turn)


@transition
def turn_finished(state: State, event: pb.Event, body: pb.TurnFinished) -> None:
    if state.active and state.active.number == event.turn:
        turn = state.active
        waiting = state.waits and any(wait.turn for wait in state.waits.values())
        assert not turn.calls and not waiting, "a turn ended with calls or waits open"
        _drop_effects(state, turn)
        # Steers stay for the next turn. The turn's own message goes, as a queued turn's would.
        state.inbox = [incoming for incoming in state.inbox if incoming.seq != turn.seq]
        state.active = None
        if state.pause is not None and state.pause.checkpoint:
            state.pause = None
    else:
        turn = state.queue.pop([queued.number for queued in state.queue].index(event.turn))
    if state.set_aside and not state.active:
        bring_back(state, may_pass=bool(turn.loop) and set(turn.messages) <= {turn.seq})
    if turn.outcome and turn.seq not in turn.messages:
        # Whatever became of its turn, the model must learn what the call did.
        _put_in_inbox(state, turn)
    result = body.result
    if state.workflow and state.workflow.turn == event.turn:
        result = kept_result(state.workflow, result)
    state.last_result, state.last_ended = result, event.turn
    if turn.in_doubt and state.link is not None and state.link.turn == event.turn:
        # What came from the parent is not sent back, since the parent may know it more exactly.
        state.link.add_doubts(doubt.tools_of({*turn.in_doubt} - {*state.context.in_doubt}))
    if state.context.in_doubt and body.result.status == pb.TURN_STATUS_COMPLETED:
        state.context.in_doubt = []
    own = not turn.loop and not (state.workflow and state.workflow.turn == event.turn)
    refused = body.result.failure.reason == POLICY_REASON or turn.seq in state.context.shortened
    failed = body.result.status == pb.TURN_STATUS_FAILED
    state.retryable = turn if own and failed and not refused else None
    if state.link and state.link.turn == event.turn and turn.started:
        completed = body.result.status == pb.TURN_STATUS_COMPLETED
        state.link.in_doubt = [] if completed else list(dict.fromkeys(turn.in_doubt))
    for waiter in (state.link, state.workflow):
        if waiter is not None and waiter.turn == event.turn:
            waiter.result = result
    if state.accounts or state.background:
        _close_account(state, turn)
    if turn.loop in state.loops:
        end_iteration(state, turn, body.result)


def _close_account(state: State, turn: Turn) -> None:
    """The budget of a turn that has ended lasts for as long as a call of that turn is open."""
    needed = {call.origin.turn for call in state.background.values() if call.origin}
    if turn.number in needed:
        state.accounts[turn.number] = state.spent_by(turn)
    if state.active:
        needed.add(state.active.number)
    state.accounts = {number: spent for number, spent in state.accounts.items() if number in needed}


def _drop_effects(state: State, turn: Turn) -> None:
    state.effects = {seq: began for seq, began in state.effects.items() if not began.turn}
    if state.compaction_effect not in state.effects:
        state.compaction_effect = 0
    turn.reply_effect = 0
    for call in turn.calls.values():
        call.guard_effect = call.tool_effect = 0
        state.track(call)
    for incoming in state.inbox:
        incoming.guard_effect = 0
    for step in state.workflow.steps.values() if state.workflow else ():
        step.provider_effect = 0
