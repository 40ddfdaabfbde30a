"""Watches the work that a session takes up again after a crash, until that work has ended."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AbstractAsyncContextManager

from sojourn_server.core.machine import Round
from sojourn_server.core.state import State
from sojourn_server.core.subjects import DECIDING, LOADING, described, is_model_call, subject_of
from sojourn_server.engine.crashes.verdict import is_near_verdict
from sojourn_server.store import SessionRef, StoreError
from sojourn_server.store.suspects import Suspect, Suspects

_STORE_RETRY = 0.5
# A head start is many short sleeps, so that one long hold of the loop cannot use it up.
_HEAD_START = (0.05,) * 10
log = logging.getLogger(__name__)


class Probation:
    def __init__(
        self,
        ref: SessionRef,
        suspects: Suspects,
        records: Iterable[Suspect],
        run: int,
        stand: Callable[[int, bool], asyncio.Semaphore],
    ) -> None:
        """With a `run`, work is announced in the store, since the recording may be out of reach."""
        self._ref = ref
        self._suspects = suspects
        self._records = {record.subject: record for record in records}
        self.culprits = frozenset(s for s, record in self._records.items() if record.convictions)
        """The subjects that must not run again."""
        self._run = run
        self._stand = stand
        self._watched = set(self._records)
        self._stored = set(self._records)
        self._running: dict[int, str] = {}
        self._announced: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._watched or self._announced)

    def watches(self, subject: str) -> bool:
        return subject in self._watched

    def loaded(self, state: State) -> None:
        """Takes note of the work that was cut."""
        for began in state.effects.values():
            self._watched.add(subject := subject_of(began))
            if subject in self.culprits:
                session, what = self._ref.id, described(state, began)
                log.error("session %r: %s crashed the server, and is not run again", session, what)

    @contextlib.asynccontextmanager
    async def trial(self, subject: str) -> AsyncIterator[None]:
        """Lets the work run once its group has room, and the store knows that it runs."""
        waking = subject in (LOADING, DECIDING)
        record = self._records.get(subject)
        if record and is_near_verdict(record) and not waking:
            # The other work that was cut goes first, and by then only waits for a model or a tool.
            for seconds in _HEAD_START:
                await asyncio.sleep(seconds)
        with contextlib.ExitStack() as place:
            if record and record.width:
                await (stand := self._stand(record.width, waking)).acquire()
                place.callback(stand.release)
                if record.hold_seconds:
                    timer = asyncio.get_running_loop().call_later(record.hold_seconds, place.close)
                    place.callback(timer.cancel)
            if self._run:
                await self._announce(subject)
            try:
                yield
            finally:
                if waking:
                    self._withdraw([subject])

    async def _announce(self, subject: str) -> None:
        # The crash that cut the work counts too, although nothing is known of it.
        strikes = int(not is_model_call(subject))
        self._announced.add(subject)
        self._stored.add(subject)
        while True:
            try:
                return await self._suspects.announce(self._ref.key, subject, strikes, self._run)
            except StoreError:
                if subject in (LOADING, DECIDING):
                    raise
                await asyncio.sleep(_STORE_RETRY)

    def committed(self, decided: Round) -> None:
        """Clears the work that has ended, or that a verdict has just put an end to."""
        cleared = {self._running.pop(seq) for seq in decided.stop if seq in self._running}
        cleared |= {LOADING, DECIDING, *self.culprits}
        if not (decided.listing.needs_server or decided.state.active):
            cleared |= self._watched
        if stored := cleared & self._stored:
            self._suspects.clear(self._ref.key, stored)
        self.culprits = frozenset()
        self._stored -= cleared
        self._watched -= cleared
        self._announced -= cleared
        self._records = {s: record for s, record in self._records.items() if s not in cleared}
        for seq in decided.start:
            if (subject := subject_of(decided.state.effects[seq])) in self._watched:
                self._running[seq] = subject

    def release(self) -> None:
        """The session's work stops in good order, which must not look like a crash."""
        self._withdraw(list(self._announced))

    def _withdraw(self, subjects: list[str]) -> None:
        if announced := self._announced.intersection(subjects):
            self._announced -= announced
            self._suspects.withdraw(self._ref.key, announced, self._run)


_INNOCENT = contextlib.nullcontext(frozenset[str]())


def first_round(probation: Probation | None) -> AbstractAsyncContextManager[frozenset[str]]:
    """Covers the decision with which a session wakes, and gives the culprits that it must end."""
    return _INNOCENT if probation is None else _deciding(probation)


@contextlib.asynccontextmanager
async def _deciding(probation: Probation) -> AsyncIterator[frozenset[str]]:
    async with probation.trial(DECIDING):
        yield probation.culprits
