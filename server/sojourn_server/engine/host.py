"""The sessions that are in memory: wakes them on demand, routes to them, and lets idle ones go."""

import asyncio
import contextlib
import logging
import time
import uuid
from collections import OrderedDict
from collections.abc import Awaitable, Callable

from sojourn import v1 as pb
from sojourn_server.background import finished
from sojourn_server.config import Config
from sojourn_server.core import checks, inputs
from sojourn_server.core.input import Input
from sojourn_server.core.machine import Machine
from sojourn_server.core.state import State
from sojourn_server.core.views import Listing
from sojourn_server.effects.runners import Runners
from sojourn_server.engine.crashes.inquest import Inquest
from sojourn_server.engine.deletion import Eraser, Expiry
from sojourn_server.engine.facts import FactFinder
from sojourn_server.engine.observers import Observers
from sojourn_server.engine.redaction import Redactor
from sojourn_server.engine.session import LiveSession
from sojourn_server.engine.tasks import Admit, Launcher
from sojourn_server.errors import Fault, moved, shutting_down
from sojourn_server.memory import Pool
from sojourn_server.providers.builtin.own_folders import OwnFolders
from sojourn_server.slices import sliced
from sojourn_server.store import Commit, SessionRef, Store
from sojourn_server.store.leases import Elsewhere
from sojourn_server.turnstile import Turnstile

_FAREWELL_TIMEOUT = 5
_SHED_FOR_NEW_WORK = 16
log = logging.getLogger(__name__)


class Host:
    def __init__(
        self,
        config: Callable[[], Config],
        store: Store,
        fact_finder: FactFinder,
        runners: Runners,
        observers: Observers,
        admit: Admit,
        send_to_peer: Callable[[Elsewhere, pb.DeliverRequest], Awaitable[pb.DeliverResponse]],
        inquest: Inquest,
        pool: Pool,
        turnstile: Turnstile,
    ) -> None:
        self.draining = False
        self.pool = pool
        pool.shed = self._shed
        self.folders = OwnFolders(config)
        self.eraser = Eraser(store, self.session, self.deliver, self.rouse, self.folders)
        self.redactor = Redactor(store, self.session, self.exchange)
        self._config = config
        self._store = store
        self._fact_finder = fact_finder
        self._launcher = Launcher(
            runners,
            self.deliver,
            store.leases,
            observers,
            inquest,
            admit,
            store,
            pool,
            turnstile,
        )
        self._observers = observers
        self._send_to_peer = send_to_peer
        self._sessions: dict[tuple[str, str], LiveSession] = {}
        # The idle sessions are kept with the times since which they are idle, earliest first.
        self._idle: OrderedDict[LiveSession, float] = OrderedDict()
        # By tenant, the sessions that may have something to shed, longest unused first.
        self._warm: OrderedDict[str, OrderedDict[LiveSession, None]] = OrderedDict()
        self._timer: asyncio.TimerHandle | None = None
        self._rested = asyncio.Event()
        self._closed = False

    def session(self, tenant: str, session_id: str, *, internal: bool = False) -> LiveSession:
        """The session's one writer. Post to it or watch it before the next await.

        While the server drains, only one session's messages to another get through.
        """
        if self._closed or (self.draining and not internal):
            raise shutting_down()
        if (session := self._sessions.get((tenant, session_id))) is None:
            checks.check_name("session_id", session_id)
            ref = SessionRef(0, tenant, session_id)
            session = self._sessions[ref.name] = LiveSession(
                ref, self._store, self._fact_finder, self._launcher, self._observers, self
            )
            self._evict()
        self._idle.pop(session, None)
        return session

    def session_or_new(self, tenant: str, session_id: str) -> LiveSession:
        session = self.session(tenant, session_id or str(uuid.uuid4()))
        if not session_id:
            session.assume_new()
        return session

    def in_memory(self, ref: SessionRef) -> LiveSession | None:
        return self._sessions.get(ref.name)

    def at_work(self) -> list[SessionRef]:
        """These may yet commit what they have decided on older facts."""
        return [each.ref for each in self._sessions.values() if each.busy or each.holders]

    async def deliver(self, request: pb.DeliverRequest) -> pb.Ack:
        return (await self.exchange(request)).ack

    async def exchange(self, request: pb.DeliverRequest) -> pb.DeliverResponse:
        """Takes a message to its session, on whichever node holds that."""
        try:
            return await self.receive(request)
        except Elsewhere as holder:
            return await self._send_to_peer(holder, request)

    async def receive(self, request: pb.DeliverRequest) -> pb.DeliverResponse:
        """Hands a message to a session that this node holds, or can take."""
        name = request.tenant, request.session_id
        # A node that hangs up must not leave a session half erased.
        if request.delete:
            expiry = Expiry() if request.expired else None
            await finished(self.eraser.delete(*name, by_parent=True, expiry=expiry))
            return pb.DeliverResponse()
        if request.redact:
            redacting = self.redactor.redact_one(*name, request.redact, request.relayed)
            return pb.DeliverResponse(redacted=await finished(redacting))
        # To cancel a workflow that never began would create it, once for each failed try to pin.
        if request.order.overtaken.HasField("workflow") and await finished(self._forestall(*name)):
            return pb.DeliverResponse()
        session = self.session(*name, internal=True)
        match await session.ask(session.vault.delivery(request)):
            case pb.Ack() as ack:
                return pb.DeliverResponse(ack=ack)
            case pb.ToolProgress() as progress:
                session.effects.progress.post(progress.call_id, progress)
            case list() as calls:
                return pb.DeliverResponse(calls=calls)
        return pb.DeliverResponse()

    async def _forestall(self, tenant: str, session_id: str) -> bool:
        return await self.eraser.forestall(self.session(tenant, session_id, internal=True))

    def rouse(self, tenant: str, child_ids: list[str]) -> None:
        # With `recover`, no session that has work was left asleep.
        if not self._config().recover:
            self.wake(tenant, child_ids)

    def wake(self, tenant: str, session_ids: list[str]) -> None:
        for session_id in session_ids:
            with contextlib.suppress(Fault):
                self.session(tenant, session_id).post(inputs.Wake())

    async def adopt_unseen(self, ref: SessionRef, state: State, item: Input[None]) -> Listing:
        """Commits the first round of a journal that stays staged, and so has no other writer.

        It is decided as during a shutdown, so it starts nothing that a later waking could repeat.
        """
        (machine := Machine(*ref.name)).load(state)
        with self._fact_finder.generations.current as generation:
            facts = await self._fact_finder.find(ref, machine.lookup([item]), generation)
            facts.draining = True
            decided = await sliced(machine.decide, [item], facts)
        for bug in decided.bugs:
            log.error("session %r: a fault in Sojourn was contained", ref.id, exc_info=bug)
        commit = Commit.of(ref, decided, None, facts.now_ms)
        await self._store.journal.append(commit, self._store.spending(ref, decided.bill))
        return decided.listing

    def rested(self, session: LiveSession) -> None:
        self._rested.set()
        if self._sessions.get(session.ref.name) is not session:
            return
        self.grew(session)
        if self.draining and not (session.busy or session.holders):
            self._hibernate(session, shutting_down)
        elif session.idle and (session.machine.deleted or not session.last_seq):
            self._hibernate(session)
        elif session.idle:
            self._idle.pop(session, None)
            self._idle[session] = time.monotonic()
            self._evict()

    def grew(self, session: LiveSession) -> None:
        """The session has been used, and may hold more than before."""
        if (warm := self._warm.get(tenant := session.ref.tenant)) is None:
            warm = self._warm[tenant] = OrderedDict()
        warm[session] = None
        warm.move_to_end(session)
        self.pool.relieve(tenant)

    def is_out_of_room(self, tenant: str) -> bool:
        """Whether the tenant's sessions fill its room even after shedding."""
        for _ in range(_SHED_FOR_NEW_WORK):
            if not self.pool.is_overrun(tenant):
                return False
            if not self._shed(tenant, self.pool.is_within_limit(tenant)):
                return True
        return False

    def _shed(self, tenant: str, from_others: bool) -> bool:
        """Tenants take turns to lose a session. One that holds more loses its own first."""
        other = next(iter(self._warm), None)
        if from_others and other is not None:
            self._warm.move_to_end(other)
            if tenant not in self._warm or self.pool.held(other) > self.pool.held(tenant):
                tenant = other
        if tenant not in self._warm:
            return False
        self._cool(session := next(iter(self._warm[tenant])))
        if session.idle:
            self._hibernate(session)
        else:
            if session.resting:
                self._save(session)
            session.slim()
        return True

    def _cool(self, session: LiveSession) -> None:
        if warm := self._warm.get(session.ref.tenant):
            warm.pop(session, None)
            if not warm:
                del self._warm[session.ref.tenant]

    def _save(self, session: LiveSession) -> None:
        if saved := session.machine.parting_snapshot():
            # Nobody waits for this write. If it fails, the next waking folds more events.
            written = self._store.journal.append(Commit(session.ref, snapshot=saved))
            written.add_done_callback(lambda done: done.exception())

    def _evict(self) -> None:
        """Hibernates what has been idle for long enough, and more while above the cap."""
        config = self._config()
        too_old, most = time.monotonic() - config.hibernate_after, config.max_resident_sessions
        while self._idle:
            session, since = next(iter(self._idle.items()))
            if since > too_old and len(self._sessions) <= most:
                break
            del self._idle[session]
            if session.idle:
                self._hibernate(session)
        if self._idle and self._timer is None:
            delay = next(iter(self._idle.values())) - too_old
            self._timer = asyncio.get_running_loop().call_later(max(delay, 0.01), self._on_timer)

    def follow_limits(self) -> None:
        """The timer was set by the last config."""
        if self._timer is not None:
            self._timer.cancel()
            self._timer = asyncio.get_running_loop().call_later(0, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        self._evict()

    def _hibernate(self, session: LiveSession, why: Callable[[], Fault] | None = None) -> None:
        """`why` is for a session that still has callers, who are then told."""
        del self._sessions[session.ref.name]
        self._idle.pop(session, None)
        self._cool(session)
        self._save(session)
        if session.leased:
            unfinished = session.listing is not None and session.listing.needs_server
            self._store.leases.release(*session.ref.name, unfinished=unfinished and self.draining)
        self._observers.tell("released", session.ref)
        session.retire()
        if why:
            session.dismiss(why())

    async def drop_all(self) -> None:
        """For a node that has lost its leases. Its writes must fail before it joins again."""
        for session in list(self._sessions.values()):
            self._hibernate(session, moved)
        await self._store.flush()

    async def drain(self) -> None:
        """Takes no more work, gives running effects their grace, and leaves the rest on disk."""
        self.draining = True
        for session in list(self._sessions.values()):
            # This hands over each session that has nothing running.
            self.rested(session)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._config().shutdown_grace):
                while any(session.busy for session in self._sessions.values()):
                    self._rested.clear()
                    await self._rested.wait()
        self._closed = True
        cut = [each.ask(inputs.Suspend()) for each in self._sessions.values() if each.busy]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FAREWELL_TIMEOUT):
                await asyncio.gather(*cut, return_exceptions=True)
        for session in list(self._sessions.values()):
            self._hibernate(session, shutting_down)
        if self._timer is not None:
            self._timer.cancel()
