"""Lets the forks that share a budget ask a model one at a time, on whichever nodes they are.

What a call costs is known only when it ends. If a thousand forks all asked at once, each would
find the budget unspent.
"""

import asyncio
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

from sojourn import v1 as pb
from sojourn_server.core.context.compaction import Summarise
from sojourn_server.core.effects import Effect
from sojourn_server.core.loops.planners import AskModelPlanner
from sojourn_server.core.machine import Round
from sojourn_server.core.session import budgets
from sojourn_server.core.turn.replies import ModelCall
from sojourn_server.engine.observers import Observer
from sojourn_server.engine.tasks import Admit
from sojourn_server.errors import Fault
from sojourn_server.models.tabs import Tab
from sojourn_server.store import SessionRef, Store
from sojourn_server.store.reserves import Release


@dataclass(slots=True)
class _Place:
    """An effect's place in line. It keeps the lock until its cost is on disk."""

    effect: Effect
    charges: Sequence[budgets.Charge]
    budget_id: str
    lock: asyncio.Lock
    held: bool = False
    release: Release | None = None
    """Set once the forks on other nodes wait for it too."""


class Spending(Observer):
    def __init__(self, store: Store, first: Admit) -> None:
        self._sums, self._reserves = store.budgets, store.reserves
        self._first = first
        self._locks = weakref.WeakValueDictionary[tuple[str, str], asyncio.Lock]()
        self._places: dict[tuple[str, str], dict[int, _Place]] = {}

    async def admit(self, ref: SessionRef, effect: Effect, tab: Tab) -> None:
        # The quotas come first, or a fork could hold the lock and want another's running place.
        await self._first(ref, effect, tab)
        for place in list(places.values()) if (places := self._places.get(ref.name)) else ():
            if place.effect is effect:
                tab.wait_in_line()
                place.held = place.held or await place.lock.acquire()
                if self._reserves and not place.release:
                    name = "budget", ref.tenant, place.budget_id
                    place.release = await self._reserves.take(name, 1, _room_for_one)
                for charge in place.charges:
                    spent = await self._sums.spent(ref.tenant, charge.budget_id)
                    if failure := budgets.reached(charge.ceilings, spent or pb.Usage()):
                        raise Fault.of(failure)

    def committed(self, ref: SessionRef, decided: Round, seconds: float) -> None:
        state = decided.state
        if not state.budget_id:
            return
        for began in list(self._places.get(ref.name, ())):
            if began not in state.effects or began in decided.start:
                self._leave(ref, began)
        for began, effect in decided.start.items() if decided.charges else ():
            if isinstance(effect, ModelCall | Summarise | AskModelPlanner):
                lock = self._locks.setdefault((ref.tenant, state.budget_id), asyncio.Lock())
                place = _Place(effect, decided.charges, state.budget_id, lock)
                self._places.setdefault(ref.name, {})[began] = place

    def released(self, ref: SessionRef) -> None:
        for began in list(self._places.get(ref.name, ())):
            self._leave(ref, began)

    def _leave(self, ref: SessionRef, began: int) -> None:
        places = self._places[ref.name]
        if (place := places.pop(began)).held:
            place.lock.release()
        if place.release:
            place.release()
        if not places:
            del self._places[ref.name]


async def _room_for_one() -> int:
    return 1
