"""Decisions that no command makes: a session's birth, its copies, its recovery and a shutdown."""

from dataclasses import dataclass

from sojourn import v1 as pb
from sojourn_server.core import billing, checks, effects, overrides, waits
from sojourn_server.core.calls import background, results, workers
from sojourn_server.core.delegation import ties
from sojourn_server.core.draft import Draft
from sojourn_server.core.loops import commands as loop_commands
from sojourn_server.core.loops import iterations
from sojourn_server.core.restrictions import narrow
from sojourn_server.core.session import budgets, following, owner, remarks, room, spec
from sojourn_server.core.state import State
from sojourn_server.core.subjects import is_message, is_model_call, subject_of
from sojourn_server.core.turn import limits, turns
from sojourn_server.core.units import copied, digest, journal_mark
from sojourn_server.core.workflows import imports
from sojourn_server.errors import invalid


@dataclass(frozen=True, slots=True)
class Original:
    """The session that is being forked, as it is now and not as it was at the fork's position."""

    state: State
    stored_sum: pb.Usage | None = None
    """The store's sum for its budget."""
    may_configure: bool = False
    """Whether the caller could have made a session with any spec and a new budget anyway."""


def create(draft: Draft, wanted: pb.CreateSessionRequest, origin: bytes) -> None:
    checks.check_metadata(wanted.metadata)
    checks.check_name("owner", wanted.owner, required=False)
    checks.check_times(wanted.agent, "agent.")
    agent, restrictions = spec.created(draft.policy, wanted.agent)
    created = pb.SessionCreated(
        agent=agent, restrictions=restrictions, metadata=wanted.metadata, owner=wanted.owner
    )
    created.journal_mark = journal_mark(draft.session_id)
    created.for_message = wanted.for_message and bool(wanted.owner)
    if wanted.annotations:
        remarks.check_annotations(wanted.annotations)
        created.annotations.update(wanted.annotations)
    _originate(draft, created, origin)


def _originate(draft: Draft, body: pb.SessionCreated | pb.SessionForked, origin: bytes) -> None:
    draft.cause = {"command_digest": origin}
    draft.emit(body, turn=0)
    draft.cause = {}


def fork(draft: Draft, request: pb.ForkSessionRequest, original: Original) -> None:
    """Makes a copied state a fork's, by ending everything that the original began."""
    state, present = draft.state, original.state
    checks.check_metadata(metadata := {**present.metadata, **request.metadata})
    pinned, restrictions = _pinned_for_fork(draft, original)
    forked = pb.SessionForked(
        parent=pb.Lineage(session_id=request.session_id, seq=state.last_seq),
        metadata=metadata,
        restrictions=restrictions,
        inherited_usage=state.usage if state.usage.ByteSize() else None,
        spent=budgets.spent(present, original.stored_sum),
        budget_id="" if original.may_configure else budgets.own_id(request.session_id, present),
    )
    _originate(draft, forked, digest(request))
    # A fork from before its parent had an owner is that owner's too.
    owner.give(draft, present.owner or request.owner)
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
    if pinned != state.agent:
        draft.emit(pb.AgentUpdated(agent=pinned, restrictions=restrictions))


def _pinned_for_fork(draft: Draft, original: Original) -> spec.Pinned:
    """Going back undoes no restriction. Only `configure` gets the spec of that time at all."""
    present = spec.restrictions_of(original.state, draft.policy)
    if not original.may_configure:
        return spec.Pinned(original.state.agent, present)
    # The output schema is no restriction, and is that of the fork's position.
    (later := copied(present)).overrides.ClearField("output_schema_json")
    earlier = spec.restrictions_of(draft.state, draft.policy)
    then = spec.within(draft.policy, draft.state.agent, narrow(earlier, later))
    is_pinned, name = overrides.is_pinned(original.state.agent), then.agent.name
    if is_pinned != overrides.is_pinned(then.agent) and name in draft.policy.config.agents:
        overrides.infer(then.agent, spec.present(draft.policy, name))
        then.agent.pin = is_pinned
    return then


def adopt(draft: Draft, source: ties.Source) -> None:
    """Makes an exported state this server's, or refuses it for holding more than it grants."""
    state, policy = draft.state, draft.policy
    checks.check_metadata(state.metadata)
    checks.check_name("owner", state.owner, required=False)
    if spec.is_too_large(state.restrictions):
        raise invalid("the session's restrictions", "are larger than any that a server writes")
    if source.importer:
        imports.check_importer(source.importer, policy.config, state)
    agent, imported = state.agent, ties.imported(draft, source)
    if source.with_parent and agent.name not in policy.config.agents and ties.is_at_rest(state):
        # The record of an agent that has been retired since must not keep its parent from moving.
        imported.agent.CopyFrom(agent)
        draft.emit(imported, turn=0)
        return
    if not state.active and following.is_behind(policy, agent):
        # What an earlier revision gave it is no reason to refuse it, since it never runs with that.
        agent = following.revised(policy, agent, state.restrictions)
    pinned = spec.for_import(policy, agent)
    for turn in state.open_turns:
        checks.check_options(f"turn {turn.number}'s options", turn.options, policy, pinned.name)
    calls = [*state.background.values(), *(state.ended_call or ())[:1]]
    for origin in (call.origin for call in calls if call.origin):
        name = spec.for_import(policy, origin.agent or pinned).name
        checks.check_options("a background call's options", origin.options, policy, name)
    background.check_imported(draft)
    for loop in state.loops.values():
        loop_commands.check_spec(draft, loop.spec)
    unfinished = state.workflow is not None and state.workflow.result is None
    for participant in state.flow.definition.participants.values() if unfinished else ():
        spec.for_import(policy, participant)
    imported.agent.CopyFrom(pinned)
    draft.emit(imported, turn=0)
    ties.check_orders(draft)
    room.check_open_work(state, policy)
    results.queue_outcome(draft)
    # A call is offered to clients again once this server's guards and reviews have passed it.
    offered = [wait for wait in state.waits.values() if wait.HasField("client_tool")]
    unclaimed = [wait for wait in offered if not wait.client_tool.claimed]
    # A worker that holds one of these calls answers to the original, so here the call is cut.
    # Only this server can say which command a step's review is about, so it asks anew.
    of_steps = [wait for wait in state.waits.values() if wait.step and wait.review.call.id]
    sections = ((wait, policy.step_section(state, wait.step)) for wait in of_steps)
    commands = [wait for wait, section in sections if section is None or section.command]
    for wait_id in [*(wait.id for wait in (*unclaimed, *commands)), *state.worker_calls]:
        waits.withdraw(draft, wait_id)
    suspend(draft)


def recover(draft: Draft) -> None:
    """Deals with the effects in a state that has just been loaded, since none of them runs."""
    state, turn = draft.state, draft.state.active
    billing.assume_cut_calls(draft)
    # A message must arrive, and whatever harm it does is the work of the session that takes it.
    culprits = {subject for subject in draft.facts.culprits if not is_message(subject)}
    guilty = [
        began for began in state.effects.values() if culprits and subject_of(began) in culprits
    ]
    # This comes first, since any other event would count the downtime as the turn's active time.
    if turn and (turn.suspended or state.turn_is_working):
        own, second_time = [began for began in guilty if began.turn], bool(turn.fatal_calls)
        calls = [began.tool_started.call.id for began in own if began.HasField("tool_started")]
        draft.emit(pb.TurnRecovered(fatal_call_ids=calls, usage=billing.take_turn(draft)))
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
    billing.note_recovered(draft)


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
    own = billing.suspended(draft, of_turn=True)
    if own.counted_seqs or (draft.state.turn_is_working and not draft.state.turn.suspended):
        draft.emit(own)
    if (others := billing.suspended(draft, of_turn=False)).counted_seqs:
        draft.emit(others, turn=0)
    background.suspend(draft)
