"""A session in memory: the one writer of its journal.

Everything that touches a session is a `Job`. Jobs that arrive together share one round:

    load, if need be -> decide -> commit -> answer -> start and stop steps -> publish

Between `decide` and the end of `commit`, the state is ahead of the disk. So a reader posts
a job, watches what is published, or takes `committed`.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Protocol, TypeVar

from sojourn import v1 as pb
from sojourn_server.clock import now_ms
from sojourn_server.core import lifecycle, limits, snapshot
from sojourn_server.core.advance import advance
from sojourn_server.core.draft import Draft
from sojourn_server.core.outcomes import Failed, Outcome, settle
from sojourn_server.core.state import State
from sojourn_server.errors import Fault, internal_fault, moved
from sojourn_server.runtime.actor import Actor
from sojourn_server.runtime.faults import not_found
from sojourn_server.runtime.history import History
from sojourn_server.runtime.jobs import Job, Watcher
from sojourn_server.runtime.loading import fold_rest, is_notable, listing_of
from sojourn_server.runtime.receipts import Receipts
from sojourn_server.runtime.services import Services
from sojourn_server.runtime.steps import STORE_RETRY, Steps
from sojourn_server.store import Commit, Conflict, Listing, SessionRef, StoreError
from sojourn_server.store.leases import Elsewhere

SNAPSHOT_EVERY = 500  # events; bounds what is folded after a crash
_ROUND_JOBS = 256
_T = TypeVar("_T")
log = logging.getLogger(__name__)


class Owner(Protocol):
    def rested(self, session: "LiveSession") -> None:
        """The session has no job left."""

    def expect_due(self, due_ms: int) -> None: ...

    def rouse(self, tenant: str, child_ids: list[str]) -> None:
        """The session has woken, and has these children at work."""


class LiveSession:
    def __init__(self, services: Services, owner: Owner, tenant: str, session_id: str) -> None:
        self.services = services
        self.ref = SessionRef(0, tenant, session_id)
        self.lock = asyncio.Lock()  # held for a round, and by what must exclude one
        self.holders = 0  # who else holds the lock, or waits for it
        self.watchers: set[Watcher] = set()
        self.steps = Steps(services, self._settle, self._previewed)
        self.receipts = Receipts(services.store.journal)
        self.history: History
        # As committed.
        self.last_seq = 0
        self.listing: Listing | None = None
        self.deleted = False
        self.leased = False

        self._owner = owner
        self._state: State | None = None
        self._recovered = False
        self.retired = False
        self._snapshot_seq = 0
        self._jobs: list[Job] = []
        self._task: asyncio.Task[None] | None = None
        self._deadline: asyncio.TimerHandle | None = None

    @property
    def busy(self) -> bool:
        return self._task is not None or bool(self.steps)

    @property
    def running(self) -> bool:
        return self.listing is not None and self.listing.status == pb.SESSION_STATUS_RUNNING

    @property
    def idle(self) -> bool:
        return not (self.busy or self.watchers or self.holders)

    @property
    def committed(self) -> State | None:
        """For a look that ends before the next await. None while a commit is under way."""
        return self._state

    def post(self, job: Job) -> None:
        if self.retired:  # its successor is the one writer now
            job.answer(moved())
            return
        self._jobs.append(job)
        if self._task is None:
            self._task = asyncio.create_task(self._drain())

    def ask(
        self,
        decide: Callable[[Draft], _T],
        *,
        command: pb.Command | None = None,
        creates: bool = False,
    ) -> asyncio.Future[_T]:
        """Posts a job for its answer. Cancelling the wait does not take the job back."""
        answer: asyncio.Future[_T] = asyncio.get_running_loop().create_future()

        def done(result: _T) -> None:
            if not answer.done():
                answer.set_result(result)

        def failed(fault: Fault) -> None:
            if not answer.done():
                answer.set_exception(fault)

        self.post(Job(decide, done, failed, command, creates))
        return answer

    def decide_command(self, draft: Draft, command: pb.Command, actor: Actor) -> pb.Ack:
        """For a job that was posted with this command."""
        ack = self.receipts.decide(draft, command, actor)
        if ack.seq and not ack.duplicate:
            for observer in self.services.observers:
                observer.accepted(self.ref, actor, ack)
        return ack

    def unwatch(self, watcher: Watcher) -> None:
        self.watchers.discard(watcher)
        self._owner.rested(self)

    async def _drain(self) -> None:
        while self._jobs:
            async with self.lock:
                went_well = await self._try_round(self._take_jobs(_ROUND_JOBS))
            if not went_well and self._jobs and all(job.is_own for job in self._jobs):
                await asyncio.sleep(STORE_RETRY)
        self._task = None
        self._owner.rested(self)

    def _take_jobs(self, most: int) -> list[Job]:
        taken, self._jobs = self._jobs[:most], self._jobs[most:]
        return taken

    async def _try_round(self, jobs: list[Job]) -> bool:
        try:
            await self._round(jobs)
        except asyncio.CancelledError:
            self._jobs[:0] = jobs  # for `close` to answer
            raise
        except Exception as error:
            self._abandon(jobs, error)
            return False
        return True

    async def _round(self, jobs: list[Job]) -> None:
        state = await self._ready(jobs)
        self._state = None  # until it matches the disk again
        draft = Draft(state, self.services.policy(), now_ms(), self.steps.partials(), self.ref.id)
        if waking := not self._recovered:
            lifecycle.recover(draft)
            advance(draft)
        results = [self._decide(draft, job) for job in jobs]
        advance(draft)
        self.steps.silence(state)
        listing = listing_of(state)
        await self._commit(draft, listing)
        self._state, self._recovered = state, True
        for job, result in zip(jobs, results, strict=True):
            job.answer(result)
        jobs.clear()  # answered, whatever fails below
        self._publish(state, listing, draft.events)
        if waking and state.children:
            self._owner.rouse(self.ref.tenant, list(state.children))

    async def _ready(self, jobs: list[Job]) -> State:
        """Does all the waiting that deciding these jobs needs."""
        leases = self.services.store.leases
        if not self.leased:
            await leases.claim(self.ref.tenant, self.ref.id)
            self.leased = True
        leases.check()  # or it might answer from a state that has moved on
        if (state := self._state) is None:
            state = await self._load()
            jobs += self._take_jobs(_ROUND_JOBS - len(jobs))  # those that came meanwhile
        await self.receipts.fetch(self.ref.key, [job.command for job in jobs if job.command])
        return state

    def _decide(self, draft: Draft, job: Job) -> object:
        if self.deleted or not (draft.state.last_seq or job.creates):
            return not_found(self.ref.id, deleted=self.deleted)
        try:
            result = job.decide(draft)
        except Fault as refusal:
            return refusal
        if job.command:  # the next command must find the state that this one leads to
            advance(draft)
        return result

    async def _commit(self, draft: Draft, listing: Listing) -> None:
        began = time.monotonic()
        if draft.events:
            await self._append(draft, listing)
        for observer in self.services.observers:
            observer.committed(self.ref, draft.events, draft.state, time.monotonic() - began)

    def _append(self, draft: Draft, listing: Listing) -> asyncio.Future[None]:
        state = draft.state
        commit = Commit(self.ref, draft.events, draft.blobs, time_ms=draft.now_ms)
        if listing != self.listing:
            commit.listing = listing
        if not self.last_seq:
            commit.labels = state.metadata
        if state.last_seq >= self._snapshot_seq + SNAPSHOT_EVERY:
            commit.snapshot, self._snapshot_seq = snapshot.encode(state), state.last_seq
        store = self.services.store
        notice = [store.notices.write(self.ref)] if is_notable(draft.events, draft.state) else []
        return store.journal.append(commit, *notice)

    def _publish(self, state: State, listing: Listing, events: list[pb.Event]) -> None:
        self.last_seq, self.listing = state.last_seq, listing
        self.history.note(events, state)
        self.steps.follow(self.ref, state, self.history)
        for watcher in list(self.watchers):
            watcher.published(events, state)
        if listing.due_ms is not None:
            self._owner.expect_due(listing.due_ms)
        self._set_deadline(limits.time_left_ms(state, self.services.policy(), now_ms()))

    def _set_deadline(self, left_ms: int | None) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
            self._deadline = None
        if left_ms is not None:
            job = Job(lifecycle.check_deadline)
            self._deadline = asyncio.get_running_loop().call_later(left_ms / 1000, self.post, job)

    def _abandon(self, jobs: list[Job], error: Exception) -> None:
        """After a failed round: clients are told, and the outcomes of steps are kept."""
        self._state = None
        own = [job for job in jobs if job.is_own]
        if isinstance(error, Conflict):
            self.steps.stop()  # they may be another writer's by now
            self._recovered = False
        if isinstance(error, Elsewhere):
            pass  # nothing was begun here
        elif isinstance(error, StoreError):
            log.warning("session %r: %s", self.ref.id, error)
            # Commands that wait behind these must not overtake their retries.
            jobs += [job for job in self._jobs if job.command]
            self._jobs = [job for job in self._jobs if not job.command]
            # A commit that reports failure may have landed, so the journal must be read again.
            self._jobs[:0] = own or ([Job(advance)] if self.ref.key else [])
        else:
            log.error("session %r: a round failed", self.ref.id, exc_info=error)
            failed = Failed(internal_fault().failure)
            for job in own:
                if job.step:  # once, and with no `step`, so that a second fault ends it
                    self.post(Job(_settling(job.step, failed)))
        for job in jobs:
            job.answer(error if isinstance(error, Fault) else internal_fault())

    async def _load(self) -> State:
        store = self.services.store
        stored, self.deleted = await store.directory.find(self.ref.tenant, self.ref.id)
        if stored is None:
            return self.assume_new()
        state = snapshot.decode(stored.snapshot)
        self._snapshot_seq = state.last_seq
        await fold_rest(store.journal, stored, state, stored.last_seq)
        self._adopt(stored.ref, state)
        self.listing = listing_of(state)
        return state

    def assume_new(self) -> State:
        self._state = State()
        self._adopt(self.ref._replace(key=self.services.store.directory.new_key()), self._state)
        return self._state

    def _adopt(self, ref: SessionRef, state: State) -> None:
        self.ref, self.last_seq, self.listing = ref, state.last_seq, None
        self.history = History(self.services.store.journal, ref.key)
        self.receipts.reset(complete=not state.last_seq)

    def _settle(self, step: int, outcome: Outcome) -> None:
        self.post(Job(_settling(step, outcome), step=step))

    def _previewed(self) -> None:
        for watcher in self.watchers:
            watcher.previewed()

    def forget(self) -> None:
        """Stops all work and drops the state, because the store has changed under it."""
        self.steps.stop()
        self._set_deadline(None)
        self._state, self._recovered = None, False

    def retire(self) -> None:
        self.retired = True
        self.forget()
        if self._task is not None:
            self._task.cancel()

    def dismiss(self, fault: Fault) -> None:
        for watcher in list(self.watchers):
            watcher.close(fault)

    def parting_snapshot(self) -> Commit | None:
        if self._state is None or self._state.last_seq <= self._snapshot_seq:
            return None
        return Commit(self.ref, snapshot=snapshot.encode(self._state))

    async def close(self, fault: Fault) -> None:
        """Answers everyone who still waits on a retired session."""
        if self._task is not None:
            await asyncio.wait([self._task])
        for job in self._jobs:
            job.answer(fault)
        self.dismiss(fault)


def _settling(step: int, outcome: Outcome) -> Callable[[Draft], None]:
    return lambda draft: settle(draft, step, outcome)
