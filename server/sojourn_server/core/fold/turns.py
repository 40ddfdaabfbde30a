"""Events of a turn's life and of the model's replies."""

import zlib

from sojourn import v1 as pb
from sojourn_server.core.context import estimate
from sojourn_server.core.fold import context, loops
from sojourn_server.core.fold.table import begin_step, end_step, spend, transition
from sojourn_server.core.state import Call, Incoming, State, Turn


@transition
def turn_queued(state: State, event: pb.Event, body: pb.TurnQueued) -> None:
    assert event.turn == state.turn_count + 1, "turns out of order"
    state.turn_count = event.turn
    options = pb.TurnOptions()  # a copy, since a reference would keep the whole input in memory
    options.CopyFrom(body.options)
    state.queue.append(Turn(event.turn, event.seq, estimate(body.input), options, body.loop))
    if state.link is not None and state.link.turn == event.turn:
        state.link.options = options
    if body.loop:
        loops.begin_iteration(state, event, body)


@transition
def turn_started(state: State, event: pb.Event, body: pb.TurnStarted) -> None:
    assert state.active is None, "two active turns"
    turn = state.active = state.queue.pop(0)
    state.inbox.append(Incoming(turn.seq, turn.input_tokens))


@transition
def turn_steered(state: State, event: pb.Event, body: pb.TurnSteered) -> None:
    state.inbox.append(Incoming(event.seq, estimate(body.input)))
    if not body.after_step:
        state.turn.reply_step = end_step(state, state.turn.reply_step)


@transition
def reply_started(state: State, event: pb.Event, body: pb.ReplyStarted) -> None:
    turn = state.turn
    assert not turn.calls, "a model call before every result is in"
    for incoming in state.inbox:
        context.append(state, incoming.seq, incoming.tokens)
        turn.newest_message = incoming.seq
    state.inbox.clear()
    turn.reply_step = begin_step(state, event)
    turn.model_calls += 1
    turn.answered = False
    turn.passed_checkpoint = None


@transition
def reply_held(state: State, event: pb.Event, body: pb.ReplyHeld) -> None:
    state.turn.reply_step = end_step(state, state.turn.reply_step)
    state.turn.held = body.reply
    spend(state, event, body.reply.usage)


@transition
def assistant_message(state: State, event: pb.Event, body: pb.AssistantMessage) -> None:
    turn = state.turn
    assert not turn.calls, "a reply before every result is in"
    turn.reply_step = end_step(state, turn.reply_step)
    if turn.held is None:
        spend(state, event, body.usage)
    turn.held = None
    turn.text = body.text or turn.text
    turn.finish_reason = body.finish_reason
    context.append_reply(state, event.seq, body)
    if body.finish_reason == pb.FINISH_REASON_INTERRUPTED:
        assert not body.tool_calls, "calls in a reply that was cut"
        return
    turn.replies += 1
    turn.answered = False
    turn.crashes = turn.overflows = 0
    if body.tool_calls:
        _open_calls(turn, event.seq, body)
    else:
        turn.answered, turn.text = True, body.text
        turn.repeats = turn.failing_replies = 0


def _open_calls(turn: Turn, seq: int, reply: pb.AssistantMessage) -> None:
    checksum = 0
    for index, call in enumerate(reply.tool_calls):
        assert call.id == f"call_{seq}_{index}", "a call's id is not its own"
        turn.tool_calls += 1
        turn.calls[call.id] = Call(call, turn.tool_calls)
        checksum = zlib.crc32((call.name + call.arguments_json).encode(), checksum)
    turn.repeats = turn.repeats + 1 if checksum == turn.last_calls else 1
    turn.last_calls = checksum
    turn.failing_replies += 1  # until one of the calls does anything but fail


@transition
def answer_rejected(state: State, event: pb.Event, body: pb.AnswerRejected) -> None:
    assert state.turn.answered, "no answer to reject"
    state.turn.answered = False
    state.turn.repairs += 1
    context.append(state, event.seq, len(body.reason) // 3)


@transition
def work_suspended(state: State, event: pb.Event, body: pb.WorkSuspended) -> None:
    state.turn.suspended = True


@transition
def turn_recovered(state: State, event: pb.Event, body: pb.TurnRecovered) -> None:
    turn = state.turn
    turn.crashes += not turn.suspended
    turn.suspended = False
    turn.model_calls -= bool(turn.reply_step)  # the call that replaces it is not one more
    _drop_steps(state, turn)


@transition
def turn_finished(state: State, event: pb.Event, body: pb.TurnFinished) -> None:
    if state.active and state.active.number == event.turn:
        turn = state.active
        assert not turn.calls and not state.waits, "a turn ended with calls or waits open"
        _drop_steps(state, turn)
        # Steers stay for the next turn. Its own message goes, as a queued turn's would.
        state.inbox = [incoming for incoming in state.inbox if incoming.seq != turn.seq]
        state.active = None
        if state.pause is not None and state.pause.checkpoint:
            state.pause = None
    else:
        turn = state.queue.pop([queued.number for queued in state.queue].index(event.turn))
    state.last_result = body.result
    for waiter in (state.link, state.workflow):
        if waiter is not None and waiter.turn == event.turn:
            waiter.result = body.result
    if turn.loop in state.loops:
        loops.end_iteration(state, turn, body.result)


def _drop_steps(state: State, turn: Turn) -> None:
    state.steps = {seq: step for seq, step in state.steps.items() if not step.turn}
    if state.compaction_step not in state.steps:
        state.compaction_step = 0
    turn.reply_step = 0
    for item in (*turn.calls.values(), *state.inbox):
        item.step = 0
    for run in state.workflow.runs.values() if state.workflow else ():
        run.provider_step = 0
