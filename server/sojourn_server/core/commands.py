"""Decides commands. A handler checks first and emits last, so a refusal changes nothing."""

from collections.abc import Callable
from typing import Any

from sojourn import v1 as pb
from sojourn_server.core import checks, limits, loop_commands, spec, turns, waits, workflow_commands
from sojourn_server.core.draft import Draft, digest
from sojourn_server.errors import Code, Fault, invalid


def decide(draft: Draft, command: pb.Command, actor: str, earlier: pb.Event | None) -> pb.Ack:
    """`earlier` is the first event that a command with this id wrote, if one has."""
    written = len(draft.events)
    try:
        if earlier is not None:
            return _repeat(command, earlier)
        _carry_out(draft, command, actor)
    except Fault as refusal:
        assert len(draft.events) == written, "a refused command wrote an event"
        return refused(command, refusal)
    finally:
        draft.cause = {}
    if len(draft.events) == written:
        return pb.Ack()
    if command.id:
        draft.events[written].command_digest = digest(command)
    return _ack(draft.events[written])


def refused(command: pb.Command, refusal: Fault) -> pb.Ack:
    return pb.Ack(command_id=command.id[: checks.MAX_NAME_CHARS * 4], failure=refusal.failure)


def _carry_out(draft: Draft, command: pb.Command, actor: str) -> None:
    checks.check_name("command.id", command.id, required=False)
    if (kind := command.WhichOneof("kind")) is None:
        raise invalid("command", "is empty, or of a kind that this server does not know")
    command.DiscardUnknownFields()
    draft.cause = {"command_id": command.id, "actor": actor}
    before = draft.next_seq
    _HANDLERS[kind](draft, getattr(command, kind))
    if command.id and draft.next_seq == before:
        draft.emit(pb.CommandNoted(), turn=0)


def _repeat(command: pb.Command, first: pb.Event) -> pb.Ack:
    command.DiscardUnknownFields()
    if digest(command) != first.command_digest:
        message = f"the id {checks.quoted(command.id)} was used for a different command"
        raise Fault(Code.ALREADY_EXISTS, "COMMAND_ID_REUSED", message)
    ack = _ack(first)
    ack.duplicate = True
    return ack


def _ack(first: pb.Event) -> pb.Ack:
    """An ack follows from the command's first event alone, so a repeat gets the same one."""
    body = getattr(first, first.WhichOneof("kind") or "")
    loop = getattr(body, "loop", 0)  # every event about a loop has this field
    return pb.Ack(command_id=first.command_id, turn=first.turn, seq=first.seq, loop=loop)


def _check_room(draft: Draft, waiting: int, what: str) -> None:
    if waiting >= (most := draft.policy.config.max_queued_turns):
        message = f"{most} {what} are waiting already: try again later, or cancel some"
        raise Fault(Code.RESOURCE_EXHAUSTED, "QUEUE_FULL", message)


def _check_idle(draft: Draft, what: str) -> None:
    state = draft.state
    if state.active or state.queue or state.compaction_step:
        message = f"cannot {what} while the session is busy: wait for the turn, or cancel it"
        raise Fault(Code.FAILED_PRECONDITION, "SESSION_BUSY", message)


def send(draft: Draft, command: pb.SendCommand) -> None:
    checks.check_input("input", command.input)
    checks.check_options("options", command.options, draft.policy, draft.state.agent.name)
    if command.only_if_idle:
        _check_idle(draft, "send with only_if_idle")
    _check_room(draft, len(draft.state.queue), "turns")
    options = command.options if command.HasField("options") else None
    turns.queue_turn(draft, pb.TurnQueued(input=draft.stored_input(command.input), options=options))


def steer(draft: Draft, command: pb.SteerCommand) -> None:
    turn = draft.state.active
    if command.turn and (turn is None or turn.number != command.turn):
        message = f"turn {command.turn} is not the active one"
        raise Fault(Code.FAILED_PRECONDITION, "TURN_NOT_ACTIVE", message)
    if turn is None:
        send(draft, pb.SendCommand(input=command.input))
        return
    if draft.state.runs_workflow:
        message = "this turn is a workflow: name a step with steer_participant"
        raise Fault(Code.FAILED_PRECONDITION, "TURN_IS_WORKFLOW", message)
    checks.check_input("input", command.input)
    _check_room(draft, len(draft.state.inbox), "steers")
    turns.steer_turn(draft, command.input, after_step=command.after_step)


def cancel(draft: Draft, command: pb.CancelCommand) -> None:
    state = draft.state
    active = [state.active] if state.active else []
    if command.turn:
        doomed = [turn for turn in state.open_turns if turn.number == command.turn]
    else:
        doomed = active
        if not active:
            turns.cancel_compaction(draft)
    if command.clear_queue:
        doomed += [turn for turn in state.queue if turn.number != command.turn]
    for turn in doomed:
        turns.cancel_turn(draft, turn)


def reset(draft: Draft, command: pb.ResetCommand) -> None:
    checks.check_name("reset.label", command.label, required=False)
    _check_idle(draft, "reset")
    if command.summarize and draft.state.context.seqs:
        _summarise(
            draft, pb.CompactionStarted(cause=pb.COMPACTION_CAUSE_RESET, label=command.label)
        )
    else:
        draft.emit(pb.ContextReset(label=command.label))


def compact(draft: Draft, command: pb.CompactCommand) -> None:
    _check_idle(draft, "compact")
    _summarise(draft, pb.CompactionStarted(cause=pb.COMPACTION_CAUSE_COMMAND))


def _summarise(draft: Draft, started: pb.CompactionStarted) -> None:
    checks.check_configured(draft.policy, draft.state)
    if failure := limits.over_budget(draft.state, draft.policy):
        raise Fault.of(failure)
    draft.emit(started)


def anchor(draft: Draft, command: pb.AnchorCommand) -> None:
    checks.check_name("anchor.label", command.label)
    draft.emit(pb.AnchorSet(label=command.label), turn=0)


def pause(draft: Draft, command: pb.PauseCommand) -> None:
    if draft.state.pause is None or draft.state.pause.checkpoint:
        draft.emit(pb.SessionPaused())


def resume(draft: Draft, command: pb.ResumeCommand) -> None:
    if draft.state.pause is not None:
        draft.emit(pb.SessionResumed())


def set_client_tools(draft: Draft, command: pb.SetClientToolsCommand) -> None:
    agent = checks.configured_agent(draft.policy, draft.state.agent.name)
    checks.check_client_tools("tools", command.tools, spec.server_names(draft.policy, agent))
    before = list(draft.state.agent.client_tools)
    draft.emit(pb.ClientToolsSet(tools=command.tools))
    _recheck_client_calls(draft, before)


def update_agent(draft: Draft, command: pb.UpdateAgentCommand) -> None:
    state = draft.state
    pinned = spec.pin(draft.policy, command.agent, None if command.agent.name else state.agent)
    if pinned.name != state.agent.name and state.steps:
        # A running step is judged by the guards of the agent that began it.
        _check_idle(draft, "change to another agent")
    before = list(state.agent.client_tools)
    draft.emit(pb.AgentUpdated(agent=pinned))
    _recheck_client_calls(draft, before)


def _recheck_client_calls(draft: Draft, before: list[pb.ClientTool]) -> None:
    """Withdraws the unclaimed calls of tools that changed, so that they are checked again."""
    changed = {tool.name for tool in before if tool not in draft.state.agent.client_tools}
    for wait in list(draft.state.waits.values()):
        if wait.client_tool.call.name in changed and not wait.client_tool.claimed:
            turns.end_wait(draft, wait.id, pb.WAIT_OUTCOME_WITHDRAWN)


_HANDLERS: dict[str, Callable[[Draft, Any], None]] = {
    handler.__name__: handler
    for handler in (
        *(send, steer, cancel, reset, compact, anchor, pause, resume),
        *(set_client_tools, update_agent),
        *(waits.review, waits.claim_tool, waits.tool_result, waits.retry_tool),
        *loop_commands.HANDLERS,
        *workflow_commands.HANDLERS,
    )
}
