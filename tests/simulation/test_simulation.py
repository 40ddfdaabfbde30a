"""The core keeps its promises under random commands, outcomes and faults.

SIMULATION_SEEDS=20000 runs more seeds. SIMULATION_SEED=7 runs one again; a failure names its own.
"""

import os

import pytest

from sojourn import v1 as pb
from tests.simulation.checkers import phases
from tests.simulation.session import Fate
from tests.simulation.world import World

SEEDS = range(int(os.environ.get("SIMULATION_SEEDS", 250)))
_MOST_SEEDS = 3000
"""Any change moves the rarest states to other seeds, so the run goes on until it meets them."""

FAILURES = """GUARD_BLOCKED INVALID_OUTPUT MAX_STEPS MAX_TOKENS MAX_TOOL_CALLS MAX_ACTIVE_TIME
    SESSION_BUDGET REPEATED_CALL REPEATED_FAILURE CRASH_LOOP REJECTED
    OUTAGE REFUSED EMPTY_REPLY OUTPUT_LIMIT ATTEMPTS_SPENT INPUT_ABSENT PROVIDER_REFUSED
    OUTCOME_UNKNOWN CALL_DENIED NOT_A_LIST"""
REFUSALS = """COMMAND_ID_REUSED QUEUE_FULL SESSION_BUSY TURN_NOT_ACTIVE WAIT_NOT_PENDING
    SIGNAL_NOT_WANTED REVISION_MISMATCH STEP_NOT_ACTIVE TURN_IS_WORKFLOW TURN_NOT_RETRYABLE
    CALL_NOT_PENDING TURN_REWOUND TURN_NOT_REWINDABLE WORKFLOW_NOT_RETRYABLE"""
ENUMS = (
    pb.WaitOutcome,
    pb.ToolOutcome,
    pb.CompactionCause,
    pb.WakeCause,
    pb.Verdict,
    pb.Withdrawal,
)


def wanted():
    kinds = {field.name for field in pb.Event.DESCRIPTOR.oneofs_by_name["kind"].fields}
    return {
        *kinds,
        *(f"{kind} wait" for kind in ("review", "client_tool", "reconcile", "provider", "outage")),
        *(f"review at GUARD_STAGE_{stage}" for stage in ("INPUT", "TOOL", "OUTPUT", "CHECK")),
        *(name for enum in ENUMS for name, number in enum.items() if number),
        *FAILURES.split(),
        *REFUSALS.split(),
        *(fate.name for fate in Fate if fate is not Fate.COMMITTED),
        *("a late outcome", "a duplicate", "hibernation", "a shutdown", "the clock steps back"),
        *("an old message", "an answer to a child's wait", "a grandchild", "a grandchild's wait"),
        *("an order to steer", "an order to cancel", "an order to a deleted child"),
        *("absent evidence", "immutable evidence", "a replaced participant"),
        *("a relayed ack", "a relayed duplicate", "a relayed claim", "a refused first message"),
        "a late copy of a refused answer",
        *("a rewind of queued turns", "a rewind across a summary or a reset"),
        "a notice of a subagent's call",
        *("a deletion", "a deletion with the parent", "a cut call of an unlisted server"),
        *("a retry of a parked turn", "a retry of a failed turn", "a cut answer", "no summary"),
        *("an outage with a delay", "an outage with no delay", "an outage with no end"),
        *("a summary's outage", "a planner's outage", "a child's outage", "a refused reply"),
        *("patience runs out", "a provider never reached", "a retry during a try"),
        *("worker wait", "question wait", "a child's worker wait", "a child's question wait"),
        *("a missed call", "a worker's late result", "a worker's second result"),
        *("a result from another worker", "a worker's call runs again"),
        *(f"a background {kind} wait" for kind in ("review", "reconcile", "worker", "question")),
        *(f"in the background {name}" for name in pb.ToolOutcome.keys()[1:-1]),
        *(
            "a background subagent",
            "a background call runs again",
            "a planned cut",
            "a crash's cut",
        ),
        *(f"a tool hears WAIT_OUTCOME_{end}" for end in ("SATISFIED", "DENIED", "EXPIRED")),
        *("a tool repeats its question", "a tool gives up on its question, and asks another"),
        *("an order to grant", "no more tokens", "no more subagents"),
        *("a new config", "a new revision", "a new revision for a turn that was held"),
        "a review whose tool has gone",
        *("a moved tree", "an imported child", "an import of an unborn child", "an order to pause"),
        *("a retry of a step", "a retry of a map", "a step's call runs again", "an edited answer"),
        *("a workflow for a call", "a workflow for an iteration", "a fresh context"),
        *phases.LISTED,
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
            if "/" in body.wait.id:
                yield f"a child's {body.wait.WhichOneof('kind')} wait"
            elif not body.wait.turn:
                yield f"a background {body.wait.WhichOneof('kind')} wait"
            if body.wait.id.count("/") > 1:
                yield "a grandchild's wait"
            if body.wait.HasField("outage"):
                yield from _outage(body.wait)
        case "content_withdrawn":
            yield pb.Withdrawal.Name(body.extent)
        case "assistant_message" if body.finish_reason == pb.FINISH_REASON_REFUSED:
            yield "a refused reply"
        case "compaction_failed" if body.failure.reason == "NO_SUMMARY":
            yield "no summary"
        case "compaction_failed" if body.outage:
            yield "a summary's outage"
        case "loop_plan_failed" if body.outage:
            yield "a planner's outage"
        case "turn_queued" if body.retry_of:
            yield "a retry of a failed turn"
        case "wait_ended":
            yield pb.WaitOutcome.Name(body.outcome)
        case "call_cut":
            yield "a planned cut" if body.planned else "a crash's cut"
        case "tool_finished" | "call_deferred":
            yield pb.ToolOutcome.Name(body.result.outcome)
        case "compaction_started":
            yield pb.CompactionCause.Name(body.cause)
        case "turn_queued":
            yield pb.WakeCause.Name(body.wake.cause)
        case "guard_decided":
            yield pb.Verdict.Name(body.verdict)
        case "turn_finished":
            yield body.result.failure.reason
            if (
                body.result.finish_reason == pb.FINISH_REASON_LENGTH
                and not body.result.failure.code
            ):
                yield "a cut answer"
        case "context_reset" if body.for_iteration:
            yield "a fresh context"
        case "order_given" if body.order.assignment.HasField("workflow"):
            yield f"a workflow for {'a call' if body.order.call_id else 'an iteration'}"
        case "order_given":
            yield f"an order to {body.order.WhichOneof('kind')}"
            yield from (f"no more {part}" for part in body.order.grant.spent)
        case "order_delivered" if body.HasField("failure"):
            yield "an order to a deleted child"
        case "session_created" if len(body.parent.ancestors) > 1:
            yield "a grandchild"
        case "attempt_opened":
            citations = body.attempt.citations
            yield from ("absent evidence" for citation in citations if citation.absent)
            yield from ("immutable evidence" for citation in citations if citation.immutable)
        case "attempt_closed" if body.replaced and not body.failed:
            yield "a replaced participant"


def _outage(wait):
    yield f"an outage with {'a' if wait.outage.failure.HasField('retry_delay') else 'no'} delay"
    if not wait.outage.HasField("give_up_time"):
        yield "an outage with no end"
    if "/" in wait.id:
        yield "a child's outage"


def run(seed):
    world = World(seed)
    world.run()
    return [*world.trace, *sorted(world.phase_changes)]


@pytest.mark.timeout(max(len(SEEDS), _MOST_SEEDS) // 2)
def test_every_promise_holds():
    if seed := os.environ.get("SIMULATION_SEED"):
        run(int(seed))
        return
    never_reached = wanted()
    for seed in range(max(len(SEEDS), _MOST_SEEDS)):
        if seed not in SEEDS and not never_reached:
            break
        never_reached.difference_update(reached(run(seed)))
    assert not never_reached, "no seed reaches these: add an action in tests/simulation/clients.py"


def test_a_seed_always_gives_the_same_run():
    assert run(1) == run(1) != run(2)
