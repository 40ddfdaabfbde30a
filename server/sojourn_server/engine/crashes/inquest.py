"""Turns the evidence of crashes into records of suspects, and gives each session its own."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Sequence
from typing import Any

from sojourn_server.config import Config
from sojourn_server.core import snapshot
from sojourn_server.core.input import Input
from sojourn_server.core.inputs import Settle
from sojourn_server.core.machine import Machine
from sojourn_server.core.state import State
from sojourn_server.core.subjects import DECIDING, LOADING, subject_of
from sojourn_server.engine.crashes import verdict
from sojourn_server.engine.crashes.probation import Probation
from sojourn_server.engine.crashes.wreck import Recordings
from sojourn_server.recorder import Recorder, Stint
from sojourn_server.store import Damaged, SessionRef, Store, Stored, StoreError
from sojourn_server.store.suspects import Suspect

_MOST_NAMED = 10

log = logging.getLogger(__name__)


class Inquest:
    recorder: Recorder

    def __init__(self, config: Config, store: Store) -> None:
        self._config = config
        self._store = store
        self._suspects = store.suspects
        self._run = secrets.randbits(62) + 1
        self._hearing = asyncio.Lock()
        self._stands: dict[tuple[int, bool], asyncio.Semaphore] = {}
        # With a store of its own, the server knows every suspect, and need not ask for each one.
        self._known: set[int] = set()
        self._announces = store.leases.shared

    async def open(self, stack: contextlib.AsyncExitStack) -> None:
        """Call it before any session wakes."""
        self._recordings = Recordings(self._config, await self._store.leases.identity())
        file = stack.enter_context(self._recordings.own(self._run))
        self.recorder = Recorder(file, self._run)
        stack.enter_context(self.recorder.installed())
        self._announces |= file < 0
        # A server must start on a full or damaged disk. The wreck then stays for the next start.
        with contextlib.suppress(StoreError, Damaged):
            await self._hear_wrecks()
        with contextlib.suppress(Damaged):
            for record in await self._suspects.all():
                self._known.add(record.session)
                self._note_quarantine(record)

    async def probation(self, ref: SessionRef) -> Probation:
        """What is held against a stored session, which is about to be loaded."""
        if not self._announces and ref.key not in self._known:
            return self._probation(ref, [], announces=False)
        cut, records = await self._suspects.of(ref.key)
        if cut or records:
            await self._hear_wrecks()
            _, records = await self._suspects.of(ref.key)
        for run in {record.run for record in records} - {0, self._run}:
            await self._hear_marks(run)
            _, records = await self._suspects.of(ref.key)
        for record in records:
            self._note_quarantine(record)
        return self._probation(ref, records, announces=self._announces and (cut or bool(records)))

    async def load(self, stored: Stored, probation: Probation | None) -> tuple[State, int]:
        """Gives a session's state, and the position of the snapshot that it was folded from."""

        async def fold() -> tuple[State, int]:
            snapshot_seq = (state := snapshot.decode(stored.snapshot)).last_seq
            return await journal.fold_rest(stored, state, stored.last_seq), snapshot_seq

        journal = self._store.journal
        journal.check_not_quarantined(stored.ref)
        async with contextlib.nullcontext() if probation is None else probation.trial(LOADING):
            state, snapshot_seq = await Stint(self.recorder, stored.ref.key, LOADING).run(fold())
        if probation is not None:
            probation.loaded(state)
        return state, snapshot_seq

    def deciding(self, key: int, machine: Machine, inputs: Sequence[Input[Any]]) -> Stint:
        """What an outcome does to the machine is laid at the door of its effect."""
        for item in inputs:
            if type(item) is Settle and machine.state and item.began in machine.state.effects:
                return Stint(self.recorder, key, subject_of(machine.state.effects[item.began]))
        return Stint(self.recorder, key, DECIDING)

    def _probation(self, ref: SessionRef, records: list[Suspect], *, announces: bool) -> Probation:
        run = self._run if announces else 0
        return Probation(ref, self._suspects, records, run, self._stand)

    def _stand(self, width: int, waking: bool) -> asyncio.Semaphore:
        """Waking has its own, since an effect may hold a place until another session has woken."""
        return self._stands.setdefault((width, waking), asyncio.Semaphore(width))

    def _note_quarantine(self, record: Suspect) -> None:
        """Nothing can be done for a session that cannot be loaded, or cannot even give up."""
        if record.convictions > {LOADING: 0, DECIDING: 1}.get(record.subject, record.convictions):
            self._store.journal.quarantined.add(record.session)

    async def _hear_wrecks(self) -> None:
        async with self._hearing:
            with contextlib.closing(self._recordings.wrecks()) as wrecks:
                for wreck in wrecks:
                    if wreck.dump:
                        log.error("a server on this store crashed: %s", wreck.dump)
                    await self._store.tabs.keep_tallies(wreck.tallies)
                    await self._name_users_code(wreck.sightings)
                    known = await self._suspects.all()
                    await self._file(verdict.judge(wreck.sightings, known, wreck.run), wreck.run)

    async def _name_users_code(self, sightings: Sequence[verdict.Sighting]) -> None:
        """A tool that is not retried never crashes again, so this may be the only clue to it."""
        under_way = [seen for seen in sightings if seen.users]
        for seen in sorted(under_way, key=lambda seen: not seen.running)[:_MOST_NAMED]:
            if name := await self._suspects.name_of(seen.session):
                log.warning(
                    "session %r of the tenant %r was in its %s when a server died",
                    *reversed(name),
                    seen.subject,
                )

    async def _hear_marks(self, run: int) -> None:
        """The run announced this session's work, never finished it, and left no wreck here."""
        async with self._hearing:
            marked = [each for each in await self._suspects.all() if each.run == run]
            # A node that has only lost its lease still has its file, and has not crashed.
            sightings = [] if self._recordings.exists(run) else verdict.presumed(marked)
            await self._file(verdict.judge(sightings, marked, run), run)

    async def _file(self, records: list[Suspect], run: int) -> None:
        await self._suspects.file(records, run)
        for record in records:
            if record.convictions and (name := await self._suspects.name_of(record.session)):
                log.error(
                    "session %r of the tenant %r crashed the server, in its %s",
                    *reversed(name),
                    record.subject,
                )
