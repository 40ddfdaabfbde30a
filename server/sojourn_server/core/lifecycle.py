"""Decisions that no command makes: birth, recovery, shutdown and the passing of time."""

from collections.abc import Mapping

from sojourn import v1 as pb
from sojourn_server.core import checks, limits, loop_commands, loops, spec, turns
from sojourn_server.core.draft import Draft
from sojourn_server.core.waits import expire_waits
from sojourn_server.errors import Code, Fault


def create(draft: Draft, wanted: pb.AgentSpec, metadata: Mapping[str, str], origin: bytes) -> None:
    """`origin` is a digest of the request, by which its repeat is known."""
    checks.check_metadata(metadata)
    created = pb.SessionCreated(agent=spec.pin(draft.policy, wanted), metadata=metadata)
    _originate(draft, created, origin)


def _originate(draft: Draft, body: pb.SessionCreated | pb.SessionForked, origin: bytes) -> None:
    draft.cause = {"command_digest": origin}
    draft.emit(body, turn=0)
    draft.cause = {}


def fork(draft: Draft, parent_id: str, labels: Mapping[str, str], origin: bytes) -> None:
    """Makes a parent's state a fork's, by ending everything that the parent began."""
    state = draft.state
    metadata = {**state.metadata, **labels}
    checks.check_metadata(metadata)
    parent = pb.Lineage(session_id=parent_id, seq=state.last_seq)
    _originate(draft, pb.SessionForked(parent=parent, metadata=metadata), origin)
    for loop in list(state.loops.values()):
        loops.finish_loop(draft, loop, pb.LOOP_STATUS_STOPPED, "the session was forked")
    if state.active:
        for call in list(state.active.calls.values()):
            turns.abandon_call(draft, call, "the session was forked")
        turns.cancel_turn(draft, state.active)
    for turn in list(state.queue):
        turns.cancel_turn(draft, turn)
    turns.cancel_compaction(draft)
    if state.pause is not None:
        draft.emit(pb.SessionResumed())


def adopt(draft: Draft) -> None:
    """Makes an exported state this server's, or refuses it for naming more than it grants."""
    state, policy = draft.state, draft.policy
    checks.check_metadata(state.metadata)
    pinned = spec.for_import(policy, state.agent)
    for turn in state.open_turns:
        checks.check_options(f"turn {turn.number}'s options", turn.options, policy, pinned.name)
    for loop in state.loops.values():
        loop_commands.check_spec(draft, loop.spec)
    for participant in state.flow.definition.participants.values() if state.runs_workflow else ():
        spec.for_import(policy, participant)
    draft.emit(pb.SessionImported(agent=pinned), turn=0)
    waits = [wait for wait in state.waits.values() if wait.HasField("client_tool")]
    unclaimed = [wait for wait in waits if not wait.client_tool.claimed]
    for wait in unclaimed:  # to come back once this server's guards and reviews have passed it
        turns.end_wait(draft, wait.id, pb.WAIT_OUTCOME_WITHDRAWN)
    if state.active and not state.active.suspended and (unclaimed or state.turn_is_working):
        draft.emit(pb.WorkSuspended())


def recover(draft: Draft) -> None:
    """On waking: steps that the state shows are not running, since nothing of it is."""
    state, turn = draft.state, draft.state.active
    # First, since any other event would count the downtime as the turn's active time.
    if turn and (turn.suspended or state.turn_is_working):
        draft.emit(pb.TurnRecovered())
        if turn.crashes >= limits.MAX_CRASHES:
            turns.fail_turn(draft, limits.CRASH_LOOP)
    for loop in [loop for loop in state.loops.values() if loop.plan_step]:
        # As a failure, so that a planner which kills the server does not do so for ever.
        cut = Fault(Code.ABORTED, "PLANNER_FAILED", "the server stopped while it planned")
        loops.plan_failed(draft, loop, cut.failure, pb.Usage())


def suspend(draft: Draft) -> None:
    """Notes that steps are about to be cut on purpose, so that this counts as no crash."""
    if draft.state.turn_is_working and not draft.state.turn.suspended:
        draft.emit(pb.WorkSuspended())


def tick(draft: Draft) -> None:
    """Delivers every due time up to the draft's own."""
    expire_waits(draft)
    loops.deliver_due(draft)


def check_deadline(draft: Draft) -> None:
    left_ms = limits.time_left_ms(draft.state, draft.policy, draft.now_ms)
    if left_ms is not None and left_ms <= 0:
        turns.fail_turn(draft, limits.OUT_OF_TIME)
