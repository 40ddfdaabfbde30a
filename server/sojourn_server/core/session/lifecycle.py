"""Decisions that no command makes: a session's birth, its copies, its recovery and a shutdown."""

from sojourn import v1 as pb
from sojourn_server.core import checks, effects, waits
from sojourn_server.core.calls import background, results, workers
from sojourn_server.core.draft import Draft
from sojourn_server.core.loops import commands as loop_commands
from sojourn_server.core.loops import iterations
from sojourn_server.core.session import remarks, room, spec
from sojourn_server.core.subjects import is_message, is_model_call, subject_of
from sojourn_server.core.turn import limits, turns
from sojourn_server.core.units import digest


def create(draft: Draft, wanted: pb.CreateSessionRequest, origin: bytes) -> None:
    checks.check_metadata(wanted.metadata)
    checks.check_name("owner", wanted.owner, required=False)
    checks.check_times(wanted.agent, "agent.")
    pinned = spec.pin(draft.policy, wanted.agent)
    created = pb.SessionCreated(agent=pinned, metadata=wanted.metadata, owner=wanted.owner)
    if wanted.annotations:
        remarks.check_annotations(wanted.annotations)
        created.annotations.update(wanted.annotations)
    _originate(draft, created, origin)


def _originate(draft: Draft, body: pb.SessionCreated | pb.SessionForked, origin: bytes) -> None:
    draft.cause = {"command_digest": origin}
    draft.emit(body, turn=0)
    draft.cause = {}


def fork(draft: Draft, request: pb.ForkSessionRequest, pinned: pb.AgentSpec | None) -> None:
    """Makes a copied state a fork's, by ending everything that the original began."""
    state = draft.state
    checks.check_metadata(metadata := {**state.metadata, **request.metadata})
    parent = pb.Lineage(session_id=request.session_id, seq=state.last_seq)
    _originate(draft, pb.SessionForked(parent=parent, metadata=metadata), digest(request))
    results.queue_outcome(draft)
    for loop in list(state.loops.values()):
        iterations.finish_loop(draft, loop, pb.LOOP_STATUS_STOPPED, "the session was forked")
    results.abandon_all(draft, "the session was forked")
    background.abandon_all(draft, "the session was forked")
    for turn in state.open_turns:
        turns.cancel_turn(draft, turn)
    turns.cancel_compaction(draft)
    if state.pause is not None:
        draft.emit(pb.SessionResumed())
    if pinned is not None and pinned != state.agent:
        draft.emit(pb.AgentUpdated(agent=pinned))


def adopt(draft: Draft) -> None:
    """Makes an exported state this server's, or refuses it for holding more than it grants."""
    state, policy = draft.state, draft.policy
    checks.check_metadata(state.metadata)
    checks.check_name("owner", state.owner, required=False)
    pinned = spec.for_import(policy, state.agent)
    for turn in state.open_turns:
        checks.check_options(f"turn {turn.number}'s options", turn.options, policy, pinned.name)
    calls = [*state.background.values(), *(state.ended_call or ())[:1]]
    for origin in (call.origin for call in calls if call.origin):
        name = spec.for_import(policy, origin.agent or state.agent).name
        checks.check_options("a background call's options", origin.options, policy, name)
    background.check_imported(draft)
    for loop in state.loops.values():
        loop_commands.check_spec(draft, loop.spec)
    unfinished = state.workflow is not None and state.workflow.result is None
    for participant in state.flow.definition.participants.values() if unfinished else ():
        spec.for_import(policy, participant)
    draft.emit(pb.SessionImported(agent=pinned), turn=0)
    room.check_open_work(state, policy)
    results.queue_outcome(draft)
    # A call is offered to clients again once this server's guards and reviews have passed it.
    offered = [wait for wait in state.waits.values() if wait.HasField("client_tool")]
    unclaimed = [wait for wait in offered if not wait.client_tool.claimed]
    # A worker that holds one of these calls answers to the original, so here the call is cut.
    for wait_id in [*(wait.id for wait in unclaimed), *state.worker_calls]:
        waits.withdraw(draft, wait_id)
    suspend(draft)


def recover(draft: Draft) -> None:
    """Deals with the effects in a state that has just been loaded, since none of them runs."""
    state, turn = draft.state, draft.state.active
    # A message must arrive, and whatever harm it does is the work of the session that takes it.
    culprits = {subject for subject in draft.facts.culprits if not is_message(subject)}
    guilty = [
        began for began in state.effects.values() if culprits and subject_of(began) in culprits
    ]
    # This comes first, since any other event would count the downtime as the turn's active time.
    if turn and (turn.suspended or state.turn_is_working):
        own, second_time = [began for began in guilty if began.turn], bool(turn.fatal_calls)
        calls = [began.tool_started.call.id for began in own if began.HasField("tool_started")]
        draft.emit(pb.TurnRecovered(fatal_call_ids=calls))
        # A turn can do without one call, but must not find ever new ways to crash the server.
        if len(own) > len(calls) or (calls and second_time):
            for began in own:
                _remove_cause(draft, began)
            turns.fail_turn(draft, limits.CRASH_LOOP)
    # The tools that asked these questions are no longer there to be told.
    for wait_id in list(state.asking.values()):
        waits.withdraw(draft, wait_id)
    workers.withdraw_stale(draft)
    for began in list(state.effects.values()):
        if after_crash := effects.kind_of(began).after_crash:
            after_crash(draft, began)
    for began in guilty:
        effects.settle(draft, began.seq, effects.Failed(limits.CRASH_LOOP))


def _remove_cause(draft: Draft, began: pb.Event) -> None:
    """Takes out what a fatal effect was given and the next turn would be given again."""
    state, context = draft.state, draft.state.context
    if began.HasField("compaction_started"):
        draft.emit(pb.CompactionFailed(failure=limits.CRASH_LOOP))
    if is_model_call(subject_of(began)):
        erased = set(context.erased)
        if seqs := [seq for seq in context.seqs[context.proven :] if seq not in erased]:
            draft.emit(pb.ContentWithdrawn(seqs=seqs, extent=pb.WITHDRAWAL_WHOLE))
    elif (seq := began.guard_started.subject_seq) not in (0, state.turn.seq):
        # The turn's own message goes with the turn, but a steer would stay for the next.
        blocked = pb.GuardDecided(
            stage=pb.GUARD_STAGE_INPUT,
            subject_seq=seq,
            verdict=pb.VERDICT_BLOCK,
            reason="its guards crashed the server",
        )
        draft.emit(blocked)


def suspend(draft: Draft) -> None:
    """Notes that effects are about to be cut on purpose, so that this counts as no crash."""
    if draft.state.turn_is_working and not draft.state.turn.suspended:
        draft.emit(pb.WorkSuspended())
    background.suspend(draft)
