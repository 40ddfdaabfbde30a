"""The tabs of a session's effects, and what becomes of a call that no round takes."""

import contextlib
import functools
from collections.abc import Awaitable, Callable, Container, Sequence

from sojourn_server.core.authority import user_name
from sojourn_server.core.billing import Bill
from sojourn_server.core.context.compaction import Summarise
from sojourn_server.core.effects import Effect
from sojourn_server.core.facts import Facts, Purpose, Record
from sojourn_server.core.loops.planners import AskModelPlanner, AskPlanner
from sojourn_server.core.machine import Round
from sojourn_server.core.session.budgets import Charge
from sojourn_server.core.turn.replies import ModelCall
from sojourn_server.core.units import total_usage
from sojourn_server.core.workflows.providers import CheckAnswer, EnterAttempt
from sojourn_server.models.prices import Prices
from sojourn_server.models.tabs import Tab
from sojourn_server.recorder import Recorder, Tally
from sojourn_server.store import SessionRef, Store

_PURPOSES: dict[type[Effect], Purpose] = {
    ModelCall: "reply",
    Summarise: "summary",
    AskModelPlanner: "planner",
    AskPlanner: "planner",
    CheckAnswer: "judge",
    EnterAttempt: "judge",
}


class Tabs:
    def __init__(self, store: Store, recorder: Recorder, wake: Callable[[], None]) -> None:
        self.open: dict[int, Tab] = {}
        self.wake: Callable[[], None] | None = wake
        """Has the session run a round, for as long as it is in memory."""
        self._store = store
        self._recorder = recorder
        self._late: list[Record] = []
        # These name the budgets that the open tabs draw on.
        self._charges: Sequence[Charge] = ()

    def begin(self, ref: SessionRef, decided: Round, began: int, prices: Prices) -> Tab | None:
        if (purpose := _PURPOSES.get(type(decided.start[began]))) is None:
            return None
        state, self._charges = decided.state, decided.charges
        save = functools.partial(self._save_late, ref, state.owner)
        tab = self.open[began] = Tab(state.owner, state.agent.name, purpose, prices, save)
        tab.needs_price, tab.within_quota_ms = decided.needs_prices, decided.within_quota_ms
        tab.keep = functools.partial(self._store.tabs.keep, ref.key, began)
        tab.say_unsent = functools.partial(self._store.tabs.say_unsent, ref.key, began)
        if state.user_turns and state.active and state.active.number in state.user_turns:
            tab.user = user_name(ref.tenant, state.owner, ref.id)
        tab.context_tokens = state.context.tokens
        tab.tally = Tally(self._recorder, ref.key, began)
        return tab

    def _save_late(
        self, ref: SessionRef, owner: str, records: Sequence[Record]
    ) -> Awaitable[object]:
        """The ledger gets them at once, since the session may never have another round."""
        if self.wake:
            self._late += records
            self.wake()
        return self._store.ledger.save(ref, owner, records)

    def show(self, facts: Facts) -> None:
        facts.tabs = self.open
        for began, tab in self.open.items():
            if tab.kept or (tab.unsent and tab.unsent.has_row):
                facts.kept_calls[began] = tab.kept
        if self._late:
            facts.late_calls, self._late = self._late, []

    def hold(self, ending: Container[int]) -> None:
        for began, tab in self.open.items():
            tab.hold(began in ending)

    def end(self, began: int, committed: Sequence[Record]) -> None:
        if tab := self.open.pop(began, None):
            tab.close(committed)

    def abandon(self) -> None:
        """The journal leaves these effects open, so whoever recovers them counts their calls."""
        while self.open:
            self.open.popitem()[1].abandon()

    def end_all(self, after_commit: contextlib.ExitStack) -> Bill:
        """For the commit that deletes a session. Without it, recovery counts these calls."""
        owner, records = "", list[Record]()
        self.wake, self._late = None, []
        while self.open:
            tab = self.open.popitem()[1]
            owner = tab.owner
            records += tab.records()
            after_commit.callback(tab.detach_reserves())
            tab.close(records)
        cost = total_usage(record.usage for record in records)
        charges = [charge._replace(cost=cost, opening=None) for charge in self._charges]
        return Bill(owner, records, charges)
