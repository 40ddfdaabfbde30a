"""Every model call is in the ledger once, and in the usage of the commit that puts it there."""

from sojourn_server.core.context.compaction import Summarise
from sojourn_server.core.loops.planners import AskModelPlanner
from sojourn_server.core.turn.replies import ModelCall
from sojourn_server.core.units import tokens

_MAY_ASK = ("reply_started", "compaction_started", "loop_plan_started", "check_started")


class Ledger:
    def __init__(self, session):
        self._session = session
        self._recorded = set()  # the ids of calls
        self._uncounted = {}  # by effect, the work whose calls no commit has counted
        self._open = set()  # the effects on disk whose calls a crash may have cut
        self._begun = set()  # the effects that the session began itself, and that may ask a model
        self._summary = 0
        self._waking = False

    def started(self, work, state):
        self._uncounted[work.began.seq] = work

    def decided(self, before, inputs, facts, decided):
        self._waking = not before.awake

    def written(self, event):
        if event.WhichOneof("kind") in _MAY_ASK:
            self._begun.add(event.seq)
        if event.usage_noted.begun_again:
            self._begun.add(self._summary)
        self._begun -= set(event.work_suspended.counted_seqs)

    def compaction_started(self, event, body):
        self._summary = event.seq

    def committed(self, decided):
        known = [record.id for record in decided.records if record.id]
        assert len(self._recorded | set(known)) == len(self._recorded) + len(known), (
            "a call is in the ledger twice"
        )
        self._recorded.update(known)
        in_ledger = sum(tokens(record.usage) for record in decided.records)
        in_events = sum(map(tokens, decided.costs))
        assert in_events >= in_ledger, "a call in the ledger is missing from the usage"
        assert in_events <= in_ledger, "usage is counted twice, or is not in the ledger"
        self._check_estimates([record for record in decided.records if not record.id])

        suspended = {seq for e in decided.events for seq in e.work_suspended.counted_seqs}
        for began in self._uncounted.keys() - (decided.state.effects.keys() - suspended):
            calls = self._uncounted.pop(began).records()
            assert {call.id for call in calls} <= self._recorded, "a call is not in the ledger"
        self._begun &= decided.state.effects.keys()
        self._open = set(self._begun)

    def _check_estimates(self, estimates):
        """A session that wakes has lost its tabs, and owes one estimate for each."""
        lost = self._uncounted.values() if self._waking else ()
        asking = [w for w in lost if isinstance(w.effect, ModelCall | Summarise | AskModelPlanner)]
        assert len(estimates) >= len(asking), "a call that a crash cut is not in the ledger"
        assert len(estimates) <= (len(self._open) if self._waking else 0), (
            "a call is estimated that was counted before, or is another session's"
        )
        assert all(record.usage.estimated_tokens for record in estimates), "a guess is not flagged"
        if self._waking:
            self._uncounted = {}
