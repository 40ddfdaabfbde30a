"""The commands of a conversation: send, steer and cancel."""

from sojourn import v1 as pb
from sojourn_server.core import checks
from sojourn_server.core.calls import user_secrets
from sojourn_server.core.commands import Starts, command
from sojourn_server.core.draft import Draft
from sojourn_server.core.turn import turns
from sojourn_server.errors import Code, Fault
from sojourn_server.slices import pause


@command("chat", "user", starts=Starts.AGENT)
def send(draft: Draft, body: pb.SendCommand) -> None:
    checks.check_input("input", body.input)
    checks.check_options("options", body.options, draft.policy, draft.state.agent.name)
    if body.only_if_idle:
        checks.check_idle(draft.state, "send with only_if_idle")
    check_queue(draft)
    options = body.options if body.HasField("options") else None
    pause()
    # A constructor would encode the message and parse it again.
    (queued := pb.TurnQueued(options=options)).input.CopyFrom(draft.stored_input(body.input))
    queued.by_user = draft.actor.is_end_user
    turns.queue_turn(draft, queued)


@command("chat", "user", starts=Starts.AGENT)
def steer(draft: Draft, body: pb.SteerCommand) -> None:
    turn = draft.state.active
    if body.turn and (turn is None or turn.number != body.turn):
        message = f"turn {body.turn} is not the active one"
        raise Fault(Code.FAILED_PRECONDITION, "TURN_NOT_ACTIVE", message)
    # A workflow's iteration has no model to steer, so a user's words become the next turn.
    if turn is None or (draft.state.workflow_loop and not body.turn):
        _steer_late(draft, body.input)
        return
    if draft.state.runs_workflow or draft.state.workflow_loop:
        message = "this turn is a workflow: name a step of its instance with steer_participant"
        raise Fault(Code.FAILED_PRECONDITION, "TURN_IS_WORKFLOW", message)
    checks.check_input("input", body.input)
    _check_room(draft, len(draft.state.inbox), "steers")
    turns.steer_turn(draft, body.input, after_step=body.after_step)


def _steer_late(draft: Draft, message: pb.Input) -> None:
    """Begins a turn that is bound as the one was which the steer has missed."""
    state = draft.state
    number, options = state.newest_options
    kept = pb.TurnOptions(
        allow_tools=options.allow_tools if options.HasField("allow_tools") else None,
        deny_tools=options.deny_tools,
        context_json=options.context_json,
        extra_instructions=options.extra_instructions,
    )
    if options.checkpoints.ByteSize():
        kept.checkpoints.MergeFrom(state.agent.checkpoints)
        kept.checkpoints.MergeFrom(options.checkpoints)
    reserved = state.user_turns.get(number)
    send(draft, pb.SendCommand(input=message, options=kept if kept.ByteSize() else None))
    if parcel := draft.secrets.get(number):
        draft.secrets[state.turn_count] = parcel
        user_secrets.reserve(
            draft, state.turn_count, parcel.names if reserved is None else reserved
        )


@command("chat", "configure", "user", starts=Starts.NOTHING)
def cancel(draft: Draft, body: pb.CancelCommand) -> None:
    state = draft.state
    if not body.turn and not state.active:
        turns.cancel_compaction(draft)
    named = body.turn or (state.active and state.active.number)
    doomed = [turn for turn in state.open_turns if turn.number == named]
    if body.clear_queue:
        doomed += [turn for turn in state.queue if turn.number != named]
    for turn in doomed:
        turns.cancel_turn(draft, turn)


def check_queue(draft: Draft) -> None:
    _check_room(draft, len(draft.state.queue), "turns")


def _check_room(draft: Draft, waiting: int, what: str) -> None:
    if waiting >= (most := draft.policy.config.max_queued_turns):
        message = f"{most} {what} are waiting already: try again later, or cancel some"
        raise Fault(Code.RESOURCE_EXHAUSTED, "QUEUE_FULL", message)
