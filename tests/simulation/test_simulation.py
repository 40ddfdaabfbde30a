"""The core keeps its promises under random commands, outcomes and faults.

SIMULATION_SEEDS=20000 runs more seeds. SIMULATION_SEED=7 runs one again; a failure names its own.
"""

import os

import pytest

from sojourn import v1 as pb
from sojourn_server.core import calls, commands, snapshot, turns, views
from sojourn_server.core.state import Loop
from tests.simulation.session import Fate
from tests.simulation.world import World

SEEDS = range(int(os.environ.get("SIMULATION_SEEDS", 300)))

# No actor delegates or starts a workflow.
UNSIMULATED_EVENTS = """handed_off order_given order_delivered order_taken report_made
    report_delivered child_reported wait_updated workflow_opened attempt_entered attempt_opened
    answer_given check_started check_decided attempt_closed step_finished"""
FAILURES = """GUARD_BLOCKED INVALID_OUTPUT MAX_STEPS MAX_TOKENS MAX_TOOL_CALLS MAX_ACTIVE_TIME
    SESSION_BUDGET REPEATED_CALL REPEATED_FAILURE CRASH_LOOP REJECTED"""
REFUSALS = """COMMAND_ID_REUSED QUEUE_FULL SESSION_BUSY TURN_NOT_ACTIVE WAIT_NOT_PENDING
    SIGNAL_NOT_WANTED REVISION_MISMATCH"""
ENUMS = (pb.WaitOutcome, pb.ToolOutcome, pb.CompactionCause, pb.WakeCause, pb.Verdict)


def wanted():
    kinds = {field.name for field in pb.Event.DESCRIPTOR.oneofs_by_name["kind"].fields}
    return {
        *(kinds - set(UNSIMULATED_EVENTS.split())),
        *(f"{kind} wait" for kind in ("review", "client_tool", "reconcile", "provider")),
        *(f"review at GUARD_STAGE_{stage}" for stage in ("INPUT", "TOOL", "OUTPUT")),
        *(name for enum in ENUMS for name, number in enum.items() if number),
        *FAILURES.split(),
        *REFUSALS.split(),
        *(fate.name for fate in Fate if fate is not Fate.COMMITTED),
        *("a late outcome", "a duplicate", "hibernation", "a shutdown", "the clock steps back"),
    }


def reached(trace):
    for entry in trace:
        if isinstance(entry, str):
            yield entry
        elif isinstance(entry, pb.Ack):
            yield "a duplicate" if entry.duplicate else entry.failure.reason
        elif isinstance(entry, pb.Event):
            yield (kind := entry.WhichOneof("kind"))
            yield from details(kind, getattr(entry, kind))


def details(kind, body):
    match kind:
        case "wait_started":
            yield f"{body.wait.WhichOneof('kind')} wait"
            yield f"review at {pb.GuardStage.Name(body.wait.review.stage)}"
        case "wait_ended":
            yield pb.WaitOutcome.Name(body.outcome)
        case "tool_finished":
            yield pb.ToolOutcome.Name(body.result.outcome)
        case "compaction_started":
            yield pb.CompactionCause.Name(body.cause)
        case "turn_queued":
            yield pb.WakeCause.Name(body.wake.cause)
        case "guard_decided":
            yield pb.Verdict.Name(body.verdict)
        case "turn_finished":
            yield body.result.failure.reason


def run(seed):
    world = World(seed)
    world.run()
    return world.trace


@pytest.mark.timeout(max(120, len(SEEDS) // 2))
def test_every_promise_holds():
    if seed := os.environ.get("SIMULATION_SEED"):
        run(int(seed))
        return
    never_reached = wanted()
    for seed in SEEDS:
        never_reached.difference_update(reached(run(seed)))
    assert not never_reached


def test_a_seed_always_gives_the_same_run():
    assert run(1) == run(1) != run(2)


def _never_seen(draft, command, actor, earlier, decide=commands.decide):
    return decide(draft, command, actor, None)


def _without_pause(data, decode=snapshot.decode):
    state = decode(data)
    state.pause = None
    return state


@pytest.mark.parametrize(
    ("owner", "name", "broken", "complaint"),
    [
        (commands, "decide", _never_seen, "applied twice"),
        (calls, "_may_run_again", lambda *_: True, "ran twice"),
        (calls, "_review_reason", lambda *_: None, "unapproved"),
        (turns, "cut_reply", lambda _: None, "text that was seen is lost"),
        (turns, "cancel_turn", lambda *_: None, "a cancelled turn goes on|parent's turn"),
        (turns, "passes_checkpoint", lambda *_: True, "ran through a checkpoint"),
        (views, "withhold", lambda _: None, "unguarded text"),
        (snapshot, "decode", _without_pause, "not the journal's fold|during a pause"),
        (Loop, "due_ms", None, "sleeps through its time|gets no plan"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_checkers_notice_a_broken_core(monkeypatch, owner, name, broken, complaint):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(AssertionError, match=complaint) as failure:
        for seed in range(300):
            run(seed)
    assert f"SIMULATION_SEED={seed}" in failure.value.__notes__[-1]
