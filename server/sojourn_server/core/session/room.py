"""How much open work a session may hold. An import is held to it as commands are."""

from sojourn import v1 as pb
from sojourn_server.core.bounds import bound
from sojourn_server.core.policy import Policy
from sojourn_server.core.state import State
from sojourn_server.core.turn.replies import MAX_CALLS_PER_REPLY
from sojourn_server.errors import Code, Fault

MAX_WAITING_MESSAGES = 10_000
"""No config lets more turns queue, or more steers wait, in one session."""
_MAX_BACKGROUND_CALLS = 1000
# A turn's own model call, summary, wait or message, a report to its parent, and some to spare.
_SINGLES = 8


def _hold_to(count: int, most: int, what: str) -> None:
    if count > most:
        message = f"the session would have {count} {what}, and the limit is {most}"
        raise Fault(Code.RESOURCE_EXHAUSTED, "QUEUE_FULL", message)


@bound
def turn_queued(state: State, body: pb.TurnQueued) -> None:
    _hold_to(len(state.queue), MAX_WAITING_MESSAGES, "queued turns")
    # The outcome of a background call stays there if its turn is cancelled.
    _hold_to(len(state.inbox), 2 * MAX_WAITING_MESSAGES, "messages that the model has not seen")


@bound
def turn_steered(state: State, body: pb.TurnSteered) -> None:
    _hold_to(len(state.inbox), MAX_WAITING_MESSAGES, "steers")


@bound
def assistant_message(state: State, body: pb.AssistantMessage) -> None:
    _hold_to(len(body.tool_calls), MAX_CALLS_PER_REPLY, "calls in one reply")


@bound
def reply_held(state: State, body: pb.ReplyHeld) -> None:
    assistant_message(state, body.reply)


@bound
def call_deferred(state: State, body: pb.CallDeferred) -> None:
    _hold_to(len(state.background), _MAX_BACKGROUND_CALLS, "background calls")


@bound
def wait_started(state: State, body: pb.WaitStarted) -> None:
    # A call that runs elsewhere can also have a question open.
    _hold_to(len(state.waits), 2 * _subjects(state) + _SINGLES, "waits")


def _subjects(state: State) -> int:
    """How many things are open that can each have a wait or an effect."""
    calls = len(state.background) + (len(state.active.calls) if state.active else 0)
    steps = len(state.workflow.steps) if state.workflow else 0
    return calls + steps + len(state.inbox) + len(state.loops)


def check_open_work(state: State, policy: Policy) -> None:
    """Refuses a state with more work than commands could have left under this config."""
    most, most_calls = policy.config.max_queued_turns, policy.agent(state).max_background_calls
    iterations = {loop.turn for loop in state.loops.values()}
    sent = sum(not turn.outcome and turn.number not in iterations for turn in state.queue)
    _hold_to(sent, most, "queued turns (max_queued_turns)")
    own = state.active.seq if state.active else 0
    steers = sum(not each.outcome and each.seq != own for each in state.inbox)
    _hold_to(steers, most, "steers (max_queued_turns)")
    _hold_to(len(state.background), most_calls, "background calls (max_background_calls)")
    # Calls that were pending at the last send, and as many again, may end behind a full queue.
    outcomes = sum(turn.outcome is not None for turn in state.queue)
    outcomes += sum(each.outcome is not None for each in state.inbox)
    _hold_to(outcomes, most + 2 * most_calls, "outcomes of background calls to tell")
    at_work = len(state.own_effects) + sum(not c.cancelled for c in state.children.values())
    _hold_to(at_work, _subjects(state) + _SINGLES, "effects at work")
