"""The fault boundary: a bug in the core costs as little as it can, and never the session.

| What goes wrong                 | What happens                                             |
|---------------------------------|----------------------------------------------------------|
| A client's input                | It is undone and refused. The rest of the round goes on. |
| An effect's outcome             | It is undone, and the effect counts as failed.           |
| A move that must be made        | `contain` ends the least work that lets the move be made.|
| The ending of that work         | `drop_work` ends everything, with no feature's help.     |
| A move that never stops         | It is undone, and `drop_work` follows.                   |
| The fold of a stored event      | `salvage` reads on, and `drop_work` follows on waking.   |
"""

import copy
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from sojourn import v1 as pb
from sojourn_server.core import fold
from sojourn_server.core.calls import background
from sojourn_server.core.context.fold import append
from sojourn_server.core.context.state import ModelContext
from sojourn_server.core.delegation import orders
from sojourn_server.core.draft import Draft
from sojourn_server.core.loops import iterations
from sojourn_server.core.state import State
from sojourn_server.core.turn import turns
from sojourn_server.core.turn.state import Turn
from sojourn_server.errors import Fault, internal_fault
from sojourn_server.slices import pause

Move = Callable[[Draft], Any]

FAILED = object()
"""Stands for the result of a move that raised."""
INTERNAL = internal_fault().failure
_NOTE_TOKENS = 40
# This is ten moves for each step of the largest workflow.
_MOST_MOVES = 20_000


def attempt(draft: Draft, move: Move, *, refusable: bool = False) -> Any:
    """Makes a move whole or not at all. Gives its result, the Fault that refused it, or FAILED."""
    pause()
    kept = len(draft.events)
    try:
        return move(draft)
    except Exception as error:
        refused = refusable and isinstance(error, Fault)
        draft.undo(kept, suspect=not refused)
        if refused:
            return error
        draft.bugs.append(error)
        return FAILED


def repeat(draft: Draft, move: Move) -> None:
    """Makes a move again and again, until it emits nothing."""
    # Dropping work leads to orders for the children and a report for the parent. Either may be
    # what is broken, so each has a pass of its own.
    for _ in range(3):
        kept = len(draft.events)
        for _ in range(_MOST_MOVES):
            seen = len(draft.events)
            dropped = attempt(draft, move) is FAILED and contain(draft, move) is FAILED
            if len(draft.events) == seen:
                return
            if dropped:
                break
        else:
            draft.undo(kept, suspect=True)
            draft.bugs.append(RuntimeError(f"a move still emitted after {_MOST_MOVES} times"))
            drop_work(draft)


def contain(draft: Draft, move: Move) -> Any:
    """Ends the least work that lets a failed move be made, and gives the move's result.

    It tries the foremost turn, then each loop, then each background call, then everything. If
    nothing helps, it drops all work and gives FAILED.
    """
    state, logged = draft.state, len(draft.bugs)
    if not state.last_seq:
        # The session does not exist, and the record of a fault must not create it.
        return FAILED
    all_turns, all_loops = [turn.number for turn in state.open_turns], list(state.loops)
    all_calls = list(state.background)
    choices = [
        (all_turns[:1], [], []),
        *(([], [loop], []) for loop in all_loops),
        *(([], [], [call_id]) for call_id in all_calls),
        (all_turns, all_loops, all_calls),
    ]

    def end_then_move(draft: Draft) -> Any:
        end_work(draft, *choice)
        return move(draft)

    for choice in choices:  # noqa: B007
        result = attempt(draft, end_then_move)
        # One traceback tells the cause, and each further try would repeat it.
        del draft.bugs[logged:]
        if result is not FAILED:
            return result
    drop_work(draft)
    return FAILED


def end_work(
    draft: Draft, turn_numbers: Iterable[int], loop_numbers: Iterable[int], call_ids: Iterable[str]
) -> None:
    """Records a fault, and ends these turns, loops and background calls as any failure would."""
    state, doomed = draft.state, set(turn_numbers)
    draft.emit(pb.SessionFaulted(), turn=0)
    for turn in state.open_turns:
        if turn.number in doomed:
            turns.end_turn(draft, turn, pb.TURN_STATUS_FAILED, INTERNAL)
    for number in loop_numbers:
        iterations.finish_loop(draft, state.loops[number], pb.LOOP_STATUS_FAILED, INTERNAL.message)
    for call_id in call_ids:
        background.abandon(draft, state.background[call_id], INTERNAL.message)
    if not state.active:
        turns.cancel_compaction(draft)


def drop_work(draft: Draft, failure: pb.Failure = INTERNAL) -> None:
    """The last resort. It relies on no feature's decisions, since any of them may be broken."""
    state, cancels = draft.state, orders.dismissals(draft.state)
    draft.emit(pb.SessionFaulted(dropped=True), turn=0)
    for number in list(state.loops):
        final = pb.Loop(number=number, status=pb.LOOP_STATUS_FAILED, reason=failure.message)
        draft.emit(pb.LoopFinished(loop=number, reason=final.reason, final=final), turn=0)
    for turn in state.open_turns:
        result = pb.TurnResult(status=pb.TURN_STATUS_FAILED, failure=failure, usage=turn.usage)
        draft.emit(pb.TurnFinished(result=result), turn=turn.number)
    # The children are forgotten, but would go on spending and running tools unless they were told.
    for cancel in cancels.values():
        attempt(draft, partial(orders.give, order=cancel))


@fold.transition
def session_faulted(state: State, event: pb.Event, body: pb.SessionFaulted) -> None:
    if body.dropped:
        _strip(state)
        state.unsound, state.strays = 0, {}
        append(state, event.seq, _NOTE_TOKENS)


def salvage(state: State, event: pb.Event) -> None:
    """Folds a stored event. If its transition raises, the events after it can still be folded.

    A gap, or an event that only a newer Sojourn knows, is no bug in the fold, and still raises.
    """
    try:
        fold.apply(state, event)
    except Exception:
        if state.last_seq != event.seq or event.WhichOneof("kind") is None:
            raise
        _keep_strays(state, event)
        _strip(state)
        _leave_out(state.context, event.seq)
        state.unsound = event.seq
        state.context.shortened += event.content_withdrawn.seqs
        _keep_turns_open(state, event)
        _keep_owing(state, event)
    if state.unsound and event.HasField("context_compacted"):
        # It counts positions in a context that has lost some, and could part a call and its result.
        state.context.seqs, state.context.carried, state.context.proven = [event.seq], [], 1


def _keep_strays(state: State, event: pb.Event) -> None:
    """Notes the children that the journal leaves at work, so that each is cancelled on waking."""
    strays = orders.dismissals(state)
    for given in (event, *(outbox[0] for outbox in state.outboxes.values())):
        if (order := given.order_given.order).HasField("assignment"):
            strays[order.child_session_id] = orders.dismissal(order)
        elif order.cancel:
            strays.setdefault(order.child_session_id, copy.deepcopy(order))
    if event.child_reported.done:
        strays.pop(event.child_reported.report.child_session_id, None)
    elif event.order_delivered.HasField("failure"):
        strays.pop(event.order_delivered.child_session_id, None)
    copied = event.HasField("session_forked") or event.HasField("session_imported")
    state.strays = {} if copied else strays


def _leave_out(context: ModelContext, seq: int) -> None:
    """An event that was folded in part may be a call that never gets its result."""
    if context.seqs[-1:] == [seq]:
        context.seqs.pop()
        context.proven = min(context.proven, len(context.seqs))


def _keep_turns_open(state: State, event: pb.Event) -> None:
    """Leaves exactly those turns open that the journal does, so that each ends once."""
    if event.HasField("turn_queued") and all(t.number != event.turn for t in state.queue):
        state.queue.append(Turn(event.turn, event.seq, 0, pb.TurnOptions(), 0))
    state.turn_count = max(state.turn_count, event.turn)
    if event.HasField("turn_finished"):
        state.queue = [turn for turn in state.queue if turn.number != event.turn]
        if state.active and state.active.number == event.turn:
            state.active = None


def _keep_owing(state: State, event: pb.Event) -> None:
    """A child that forgot an order would never report, and its parent would wait for ever."""
    if (link := state.link) and event.HasField("order_taken"):
        link.order = event.order_taken.number
        if event.turn != link.turn:
            link.turn, link.result = event.turn, None


def _strip(state: State) -> None:
    """Forgets every effect, wait, call and child, so that the turns and loops can simply end."""
    state.effects, state.waits, state.children, state.outboxes = {}, {}, {}, {}
    state.background, state.asking, state.ready_calls, state.working_calls = {}, {}, {}, {}
    state.worker_calls, state.expiries, state.server_waits = {}, {}, []
    state.compaction_effect, state.ended_call = 0, None
    if state.workflow and state.workflow.result is None:
        state.workflow.no_retry = "a fault made it forget the work that was under way"
    for incoming in state.inbox:
        incoming.guard_effect, incoming.wait_id = 0, ""
    if link := state.link:
        link.report_effect, link.reported = 0, pb.Report()
    if turn := state.active:
        turn.calls, turn.held, turn.reply_effect, turn.outage_wait = {}, None, 0, ""
        # Providers refuse a call that has no result, so the reply that asked for it goes too.
        context = state.context
        if turn.tool_calls and context.last_reply in context.seqs:
            del context.seqs[context.seqs.index(context.last_reply) :]
            context.proven = len(context.seqs)
