"""The one machine. It turns a session's inputs into events, answers and effects.

The machine does no I/O. Whoever drives it, the engine or the simulation, repeats one round:

    if machine.state is None:
        machine.load(the state on disk)
    facts = look up what machine.lookup(inputs) asks for
    decided = machine.decide(inputs, facts)
    commit decided.events
    machine.confirm(decided)
    give out decided.answers and decided.events, stop decided.stop, and start decided.start

An effect's outcome comes back as one more input. If the commit fails, the driver calls `unload`
in place of `confirm`, so that the next round reads what the disk really holds.

A bug in a decision does not leave the machine: `faults.py` has the boundary.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from sojourn import v1 as pb
from sojourn_server.core import (
    billing,
    commands,  # noqa: F401
    effects,
    faults,
    features,  # noqa: F401
    snapshot,
    views,
)
from sojourn_server.core.authority import Actor
from sojourn_server.core.calls import dispatch, lost_tools
from sojourn_server.core.calls.state import WorkerCall
from sojourn_server.core.delegation import exchange, grants, pauses
from sojourn_server.core.draft import Baseline, Draft
from sojourn_server.core.facts import Facts, Lookup, Parcel, Record
from sojourn_server.core.input import Input, Later
from sojourn_server.core.inputs import Settle
from sojourn_server.core.loops import iterations
from sojourn_server.core.loops.workflows import advance_iteration
from sojourn_server.core.policy import Policy
from sojourn_server.core.session import budgets, lifecycle
from sojourn_server.core.state import State
from sojourn_server.core.subjects import DECIDING
from sojourn_server.core.turn import limits, progress, turns
from sojourn_server.core.workflows import steps
from sojourn_server.errors import Fault, internal_fault, not_found
from sojourn_server.slices import paced

SNAPSHOT_EVERY = 500
"""How many events lie between stored snapshots, and so the most to fold after a crash."""
_REMEMBERED_IDS = 256
_SHORT_JOURNAL = 32


@dataclass(slots=True)
class Round:
    """What the machine has decided. None of it holds until `events` are on disk."""

    state: State
    events: list[pb.Event]
    blobs: dict[str, tuple[int, bytes]]
    """By id, each blob to store: the first event that names it, and its data."""
    listing: views.Listing
    answers: list[tuple[Input[Any], Any]]
    """A Fault is a refusal. An answer that needs a child or the user comes in a later round."""
    start: dict[int, effects.Effect]
    stop: list[int]
    costs: list[pb.Usage]
    """What the session's own model calls cost. A child's are in the child's rounds."""
    accepted: list[tuple[Actor, pb.Ack]]
    """The commands that took effect for the first time."""
    bugs: list[Exception] = field(default_factory=list)
    """The exceptions that the fault boundary caught, for the log."""
    time_left_ms: int | None = None
    """When to give the machine a `CheckDeadline`."""
    snapshot: bytes | None = None
    worker_calls: dict[str, tuple[WorkerCall | None, WorkerCall | None]] = field(
        default_factory=dict
    )
    """By wait, each call for workers that has come, gone or been taken, as it was and as it is."""

    @property
    def unwanted_worker_calls(self) -> dict[str, WorkerCall]:
        """By wait, the calls that a worker held and that have ended without its result."""
        satisfied = pb.WAIT_OUTCOME_SATISFIED
        answered = {e.wait_ended.wait_id for e in self.events if e.wait_ended.outcome == satisfied}
        return {
            wait_id: before
            for wait_id, (before, after) in self.worker_calls.items()
            if before and before.worker_id and not after and wait_id not in answered
        }

    secrets: dict[int, Parcel] = field(default_factory=dict)
    """By turn, the secrets for the next round's facts. Those of work that has ended can go."""
    relayed_secrets: dict[int, tuple[int, Parcel]] = field(default_factory=dict)
    records: Sequence[Record] = ()
    """The model calls that make up `costs`, for the ledger."""
    kept_tabs: Sequence[int] = ()
    """The effects among them of which the store may hold calls in case of a crash."""
    needs_prices: bool = False
    """Whether the effects that start may ask only models with a known price."""
    charges: Sequence[budgets.Charge] = ()
    within_quota_ms: int = 0
    """When the quotas were found to have room, if they were read and the round spends nothing."""

    @property
    def bill(self) -> billing.Bill:
        return billing.Bill(self.state.owner, self.records, self.charges)


class Machine:
    def __init__(self, tenant: str, session_id: str) -> None:
        self.state: State | None = None
        """As it is on disk. It is None before `load`, and between `decide` and `confirm`."""
        self.deleted = False
        self.awake = False
        """Whether it has recovered from whatever stopped the session last."""
        self._tenant = tenant
        self._session_id = session_id
        self._running: set[int] = set()
        self._owed: dict[Input[Any], Later] = {}
        self._snapshot_seq = 0
        self._baseline: Baseline
        self.size = 0
        """About how many bytes it holds."""
        # While all of the session's command ids are known and few, a new one needs no lookup.
        self._all_ids: set[str] | None = None
        self._worker_calls: dict[str, WorkerCall] = {}
        self._policy: Policy | None = None

    def load(self, state: State, snapshot_seq: int = 0) -> None:
        """Takes the state on disk. `snapshot_seq` is where the stored snapshot stands."""
        self.state, self._snapshot_seq, self._baseline = state, snapshot_seq, Baseline(state)
        self._all_ids = None if state.last_seq else set()
        self._worker_calls, self._policy = views.worker_calls_of(state), None
        self.size = self._baseline.size

    def unload(self) -> None:
        """Drops the state after a round that failed. The driver refuses every input that waits."""
        self.state = None
        self._owed.clear()

    def lookup(self, inputs: Sequence[Input[Any]]) -> Lookup:
        """Says what the driver must find out before these inputs can be decided."""
        assert self.state is not None
        lookup = Lookup(self.state, owner=self.state.owner, waking=not self.awake)
        for item in inputs:
            item.look_up(lookup)
        if self._all_ids is not None:
            lookup.command_ids &= self._all_ids
        # A retry takes up a workflow that has failed, and does so within its round.
        if (workflow := self.state.workflow) and workflow.may_go_on:
            lookup.pins += workflow.pins.values()
        return lookup

    def decide(self, inputs: Sequence[Input[Any]], facts: Facts) -> Round:
        draft = self._open_draft(facts)
        answers: list[tuple[Input[Any], Any]] = []
        # A copied journal must become this session's own before any of its work is taken up.
        if not self.awake and not (inputs and inputs[0].adopts):
            _wake(draft)
        if draft.state.waits and not (inputs and inputs[0].adopts):
            self._meet_config(draft)
        if facts.late_calls and draft.state.last_seq:
            faults.attempt(draft, billing.note_late)
        for item in inputs:
            answer = self._answer(draft, item)
            if isinstance(answer, Later):
                self._owed[item] = answer
                continue
            answers.append((item, answer))
            if item.adopts and isinstance(answer, Fault):
                raise draft.bugs[0] if draft.bugs else answer
            if item.adopts:
                _wake(draft)
                self._meet_config(draft)
            elif item.refusable and item is not inputs[-1]:
                # The next command must find the state that this one leads to.
                faults.repeat(draft, _advance)
        faults.repeat(draft, self._advance_and_plan)
        for item, later in list(self._owed.items()):
            if (answer := faults.attempt(draft, later.answer)) is not None:
                answers.append((item, internal_fault() if answer is faults.FAILED else answer))
                del self._owed[item]
        draft.add_planned_requests()
        return self._close_draft(draft, answers)

    def confirm(self, decided: Round) -> None:
        """Tells the machine that the round is on disk, and that its effects start and stop now."""
        self.state, self.awake = decided.state, True
        self._running = set(decided.state.effects)

    def rehearse(self, item: Input[Any], facts: Facts) -> Round:
        """Decides one input and nothing that follows, for a round that is never committed."""
        draft = self._open_draft(facts)
        return self._close_draft(draft, [(item, item.decide(draft))])

    def parting_snapshot(self) -> bytes | None:
        """The snapshot to store as the session hibernates, unless the stored one is as new."""
        if self.state is None or self.state.last_seq <= self._snapshot_seq:
            return None
        # Few children are woken again, and a short journal is as quick to fold.
        if self.state.link and self.state.link.result and self.state.last_seq <= _SHORT_JOURNAL:
            return None
        return snapshot.encode(self.state)

    def _open_draft(self, facts: Facts) -> Draft:
        state, self.state = self.state, None
        assert state is not None, "the machine has no state"
        return Draft(self._tenant, self._session_id, state, self._baseline, facts)

    def _close_draft(self, draft: Draft, answers: list[tuple[Input[Any], Any]]) -> Round:
        state = draft.state
        decided = Round(
            state,
            draft.events,
            draft.blobs,
            views.listing_of(state),
            answers,
            {seq: effect for seq, effect in draft.planned.items() if seq in state.effects},
            [seq for seq in self._running if seq not in state.effects],
            [cost for _, cost in draft.costs],
            draft.accepted,
            draft.bugs,
            limits.time_left_ms(state, draft.policy, draft.now_ms),
            secrets=draft.secrets,
            relayed_secrets=draft.relayed_secrets,
            charges=budgets.charges(draft),
        )
        decided.needs_prices = bool(decided.start) and budgets.limit_money(state, draft.policy)
        if draft.taken:
            decided.records = [record for taken in draft.taken for record in taken.records]
            decided.kept_tabs = [t.began for t in draft.taken if t.began in draft.facts.kept_calls]
        elif draft.facts.within_quota:
            decided.within_quota_ms = draft.now_ms
        if draft.events and (state.worker_calls or self._worker_calls):
            before, after = self._worker_calls, views.worker_calls_of(state)
            changed = sorted({wait_id for wait_id, _ in before.items() ^ after.items()})
            decided.worker_calls = {each: (before.get(each), after.get(each)) for each in changed}
            self._worker_calls = after
        # The state of a long map is large, and each item must not pay more for it than the last.
        gap = max(SNAPSHOT_EVERY, 2 * len(state.flow.steps)) if state.workflow else SNAPSHOT_EVERY
        snapshot_due = bool(draft.events) and state.last_seq >= self._snapshot_seq + gap
        self._baseline.extend(paced(draft.events))
        if snapshot_due or self._baseline.is_stale:
            self._baseline = Baseline(state)
        self.size = self._baseline.size
        if snapshot_due:
            decided.snapshot, self._snapshot_seq = self._baseline.snapshot, state.last_seq
        if self._all_ids is not None:
            self._all_ids.update(draft.receipts)
            if len(self._all_ids) > _REMEMBERED_IDS:
                self._all_ids = None
        return decided

    def _meet_config(self, draft: Draft) -> None:
        """Looks at what waits once for each config, before anyone can answer it."""
        if (policy := draft.facts.policy) is not self._policy:
            # A newer config on another node may yet be rolled back.
            before, self._policy = draft.next_seq, None if draft.facts.is_ahead else policy
            if faults.attempt(draft, lost_tools.end_their_reviews) is faults.FAILED:
                faults.contain(draft, lost_tools.end_their_reviews)
            if draft.next_seq != before:
                faults.repeat(draft, _advance)

    def _answer(self, draft: Draft, item: Input[Any]) -> Any:
        if self.deleted or not (draft.state.last_seq or item.creates):
            return not_found(self._session_id, deleted=self.deleted)
        answer = faults.attempt(draft, item.decide, refusable=item.refusable)
        if answer is not faults.FAILED:
            return answer
        if isinstance(item, Settle) and not isinstance(item.outcome, effects.Failed):
            return self._answer(draft, Settle(item.began, effects.Failed(faults.INTERNAL)))
        if item.vital and (answer := faults.contain(draft, item.decide)) is not faults.FAILED:
            return answer
        return internal_fault()

    def _advance_and_plan(self, draft: Draft) -> None:
        """Effects are planned last, so that each starts from the state that is committed."""
        before = draft.next_seq
        _advance(draft)
        if draft.next_seq == before:
            effects.plan_new(draft, self._running)


def _wake(draft: Draft) -> None:
    if draft.state.unsound or DECIDING in draft.facts.culprits:
        # The recovery will no longer find the effects that are dropped here.
        faults.attempt(draft, billing.assume_cut_calls)
    if draft.state.unsound:
        draft.bugs.append(RuntimeError(f"event {draft.state.unsound} could not be folded"))
        faults.drop_work(draft)
    elif DECIDING in draft.facts.culprits:
        faults.drop_work(draft, limits.CRASH_LOOP)
    if faults.attempt(draft, lifecycle.recover) is faults.FAILED:
        faults.contain(draft, lifecycle.recover)
    faults.repeat(draft, _advance)


def _advance(draft: Draft) -> None:
    """Emits the next of what follows from the state alone.

    It is repeated until it emits nothing. Running, waking and recovering all go through it.
    """
    state, before = draft.state, draft.next_seq
    if draft.tabs:
        billing.note_ended(draft)
    if state.children or state.pause is not None:
        pauses.pass_on(draft)
    if state.children:
        grants.answer_requests(draft)
    if state.loops:
        iterations.advance_loops(draft)
    if state.background:
        dispatch.advance_calls(draft, state.background)
    if state.runs_workflow:
        steps.advance_workflow(draft)
    elif state.loops and (loop := state.workflow_loop):
        advance_iteration(draft, loop)
    elif state.active:
        progress.advance_turn(draft)
    elif state.queue and state.pause is None and not state.compaction_effect:
        turns.start_turn(draft)
    if state.link is not None and draft.next_seq == before:
        exchange.report_if_changed(draft, state.link)
