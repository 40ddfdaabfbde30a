"""A session in memory: it drives the session's machine, and is the one writer of its journal.

Inputs that arrive together share one round:

    load, if need be -> look up -> decide -> commit -> answer -> start and stop effects -> publish
"""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any, TypeVar, cast

from sojourn_server.background import contained
from sojourn_server.core import views
from sojourn_server.core.facts import Facts
from sojourn_server.core.input import Input
from sojourn_server.core.inputs import CheckDeadline, GiveUp, Wake
from sojourn_server.core.machine import Machine, Round
from sojourn_server.core.state import State
from sojourn_server.effects.generation import Generation
from sojourn_server.effects.history import History
from sojourn_server.engine.commits import writes_beside
from sojourn_server.engine.crashes.probation import first_round
from sojourn_server.engine.deadline import Deadline
from sojourn_server.engine.facts import FactFinder
from sojourn_server.engine.keeper import Keeper
from sojourn_server.engine.observers import Observers
from sojourn_server.engine.tasks import STORE_RETRY, EffectTasks, Launcher
from sojourn_server.engine.vault import Vault
from sojourn_server.engine.watcher import Watcher
from sojourn_server.errors import Fault, already_exists, internal_fault, moved
from sojourn_server.memory import overloaded
from sojourn_server.slices import sliced
from sojourn_server.store import Commit, Conflict, SessionRef, Store, StoreError
from sojourn_server.store.database import Write

_INPUTS_PER_ROUND = 256
_EMPTY_SESSION_BYTES = 8 * 1024
_T = TypeVar("_T")
log = logging.getLogger(__name__)

Append = Callable[[Commit, list[Write]], Awaitable[None]]


class LiveSession:
    def __init__(
        self,
        ref: SessionRef,
        store: Store,
        fact_finder: FactFinder,
        launcher: Launcher,
        observers: Observers,
        owner: "Keeper[LiveSession]",
    ) -> None:
        self.ref = ref
        self.machine = Machine(ref.tenant, ref.id)
        self.watchers: set[Watcher] = set()
        previewed = functools.partial(self._tell_watchers, "previewed")
        self.vault = Vault(launcher.deliver)
        self.effects = EffectTasks(launcher, self.vault, self, previewed)
        self.on_share = functools.partial(launcher.turnstile.run, ref.tenant)
        self.last_seq = 0
        self.listing: views.Listing | None = None
        self.leased = self.retired = False
        self.holders = 0
        """How many callers keep it in memory through `exclusive`."""
        self._store, self._inquest = store, launcher.inquest
        self._fact_finder, self._observers = fact_finder, observers
        self._owner = owner
        self._history: History | None = None
        self._claim = owner.pool.claim(ref.tenant)
        self._lock = asyncio.Lock()
        self._inputs: list[Input[Any]] = []
        self._callers: dict[Input[Any], Callable[[Any], None]] = {}
        self._task: asyncio.Task[None] | None = None
        self._giving_up = False
        self._deadline = Deadline()

    @property
    def busy(self) -> bool:
        return self._task is not None or bool(self.effects)

    @property
    def idle(self) -> bool:
        return not (
            self.busy or self.watchers or self.holders or self._callers or self.vault.in_use
        )

    @property
    def resting(self) -> bool:
        """Whether the store has all that it holds, so that only watchers need it."""
        return not (self.busy or self.holders or self._callers or self.vault.has_secrets)

    def post(self, item: Input[Any], caller: Callable[[Any], None] | None = None) -> None:
        """`caller` is given the answer or a Fault, once that is on disk and before events go out.

        An input with no caller is tried again for as long as the store fails.
        """
        if self.retired:
            if caller:
                caller(moved())
            return
        self._inputs.append(item)
        if caller:
            self._callers[item] = caller
        if self._task is None:
            self._task = asyncio.create_task(self.on_share(self._drain))

    def ask(self, item: Input[_T]) -> asyncio.Future[_T]:
        """Posts an input for its answer. Cancelling the wait does not take the input back."""
        future: asyncio.Future[_T] = asyncio.get_running_loop().create_future()

        def answered(answer: Any) -> None:
            if not future.done():
                (future.set_exception if isinstance(answer, Fault) else future.set_result)(answer)

        self.post(item, answered)
        return future

    def unwatch(self, watcher: Watcher) -> None:
        self.watchers.discard(watcher)
        self._owner.rested(self)

    @contextlib.asynccontextmanager
    async def exclusive(self) -> AsyncIterator[None]:
        """Holds off the rounds, for work that makes or removes the journal."""
        self.holders += 1
        try:
            async with self._lock:
                yield
        finally:
            self.holders -= 1
            self._owner.rested(self)

    async def adopt(self, ref: SessionRef, state: State, item: Input[None], unveil: Append) -> None:
        """Takes over a staged journal. `unveil` commits the first round and makes it visible."""
        async with self.exclusive():
            await self._prepare([])
            if self.last_seq or self.machine.deleted:
                raise already_exists(ref.id)
            self.forget()
            self._load(ref, state, 0)
            try:
                await self._round([item], unveil)
            except BaseException:
                # The commit may land all the same, and then its work must go on.
                self.reload()
                await self._store.flush()
                raise

    async def state(self) -> State:
        """The state on disk, for work under `exclusive`."""
        await self._prepare([])
        return cast(State, self.machine.state)

    async def go_on_from(self, state: State, item: Input[None], append: Append) -> None:
        """Runs a round under `exclusive`, on the state of a journal that `append` rewrites."""
        cast(History, self._history).clear()
        self.machine.load(state)
        await self._round([item], append)

    async def _drain(self) -> None:
        while self._inputs:
            async with self._lock:
                inputs = self._take_inputs([])
                try:
                    await self._prepare(inputs)
                    await self._round(inputs, self._store.journal.append)
                    self._giving_up = False
                    continue
                except Exception as error:
                    self._recover_from(error, inputs)
                    # After a bug the retry goes at once, so that no new caller joins it.
                    if not isinstance(error, Fault):
                        continue
            if self._inputs:
                await asyncio.sleep(STORE_RETRY)
        self._task = None
        self._owner.rested(self)

    def _take_inputs(self, inputs: list[Input[Any]]) -> list[Input[Any]]:
        room = _INPUTS_PER_ROUND - len(inputs)
        inputs += self._inputs[:room]
        del self._inputs[:room]
        return inputs

    async def lease(self) -> None:
        await self._store.leases.claim(*self.ref.name)
        self.leased = True

    async def _prepare(self, inputs: list[Input[Any]]) -> None:
        """Makes sure of the lease, and that the machine has its state."""
        store = self._store
        if not self.leased:
            await self.lease()
        # Without the lease it might answer from a state that another node has moved on from.
        store.leases.check()
        if self.machine.state is not None:
            return
        stored, self.machine.deleted = await store.directory.find(*self.ref.name)
        if stored is None:
            self.assume_new()
        else:
            if not self.machine.awake:
                self.effects.probation = await self._inquest.probation(stored.ref)
            state, snapshot_seq = await self._inquest.load(stored, self.effects.probation)
            self._load(stored.ref, state, snapshot_seq)
            self.last_seq, self.listing = state.last_seq, views.listing_of(state)
        if inputs and not self.machine.awake:
            self._take_inputs(inputs)

    def assume_new(self) -> None:
        self._load(self.ref._replace(key=self._store.directory.new_key()), State(), 0)

    def _load(self, ref: SessionRef, state: State, snapshot_seq: int) -> None:
        self.ref, self.last_seq, self.listing = ref, 0, None
        self._history = History(self._store.journal, ref.key)
        self._history.on_growth = self._grew
        self.machine.load(state, snapshot_seq)

    async def _round(self, inputs: list[Input[Any]], append: Append) -> None:
        with self._fact_finder.generations.current as generation:
            await self._round_in(generation, inputs, append)

    async def _round_in(
        self, generation: Generation, inputs: list[Input[Any]], append: Append
    ) -> None:
        """A reload reaches neither a round that has begun nor the effects that it starts."""
        machine, ref, waking = self.machine, self.ref, not self.machine.awake
        async with first_round(self.effects.probation if waking else None) as culprits:
            facts = await self._fact_finder.find(ref, lookup := machine.lookup(inputs), generation)
            if lookup.starts_work and self._owner.is_out_of_room(ref.tenant):
                facts.no_place = facts.no_place or overloaded("more sessions at work")
            elif lookup.starts_work and not facts.no_place:
                self._observers.tell("deciding", ref, lookup.owner)
            if lookup.user or lookup.backend_takes_over:
                self.effects.user = lookup.user
            facts.draining, facts.culprits = self._owner.draining, culprits
            facts.partial_replies = self.effects.partial_replies()
            self.effects.tabs.show(facts)
            facts.secrets, facts.relayed_secrets = self.vault.for_decisions, self.vault.relayed
            # Other tasks run during a long decision, which may cut the reply where it stands now.
            self.effects.silence(facts.partial_replies)
            stint = self._inquest.deciding(ref.key, machine, inputs)
            decided, published = await stint.run(sliced(self._decide, machine, inputs, facts))
        for bug in decided.bugs:
            log.error("session %r: a fault in Sojourn was contained", ref.id, exc_info=bug)
        for actor, ack in decided.accepted:
            self._observers.tell("accepted", ref, actor, ack)
        self.effects.silence(decided.stop)
        began = time.monotonic()
        if decided.events:
            await self._commit(decided, facts.now_ms, append)
        if self.watchers and len(published) < len(decided.events):
            published = await sliced(views.publish_all, decided.events)
        if self.retired:
            # Retiring cancels every round but an adoption's, whose work is now a successor's.
            return
        machine.confirm(decided)
        inputs.clear()
        self._observers.tell("committed", ref, decided, time.monotonic() - began)
        self._carry_out(decided, published, generation)
        if waking and decided.state.children and not self.effects.holds:
            self._owner.rouse(ref.tenant, list(decided.state.children))

    def _weigh(self) -> None:
        history = self._history.size if self._history else 0
        self._claim.set(0 if self.retired else _EMPTY_SESSION_BYTES + self.machine.size + history)

    def _grew(self) -> None:
        if not self.retired:
            self._weigh()
            self._owner.grew(self)

    def slim(self) -> None:
        """Lets go of what can be read again. The next round loads the state, if that goes too."""
        if self.resting:
            self.forget()
        if self._history:
            self._history.clear()
        self._weigh()

    def _decide(
        self, machine: Machine, inputs: list[Input[Any]], facts: Facts
    ) -> tuple[Round, list[views.Published]]:
        decided = machine.decide(inputs, facts)
        return decided, views.publish_all(decided.events) if self.watchers else []

    def _commit(self, decided: Round, time_ms: int, append: Append) -> Awaitable[None]:
        before = self.listing if self.last_seq else None
        commit = Commit.of(self.ref, decided, before, time_ms, self.effects.user)
        return append(commit, writes_beside(self._store, self.ref, decided))

    def _carry_out(self, decided: Round, shown: list[views.Published], within: Generation) -> None:
        state = decided.state
        self.last_seq, self.listing = state.last_seq, decided.listing
        self.vault.follow(self.ref, decided)
        for item, answer in decided.answers:
            if caller := self._callers.pop(item, None):
                caller(answer)
        assert self._history is not None
        self._history.note(decided.events, state)
        self._weigh()
        self.effects.follow(self.ref, decided, self._history, within)
        self._deadline.set(decided.time_left_ms, self._check_deadline)
        self._tell_watchers("published", shown, state)

    def _tell_watchers(self, hook: str, *details: object) -> None:
        for watcher in list(self.watchers):
            if not contained(getattr(watcher, hook), *details):
                watcher.close(internal_fault())

    def _check_deadline(self) -> None:
        self._deadline.clear()
        if self.busy:
            self.post(CheckDeadline())

    def _recover_from(self, error: Exception, inputs: list[Input[Any]]) -> None:
        """After a failed round every caller is told, and the session's own inputs are kept.

        If the store works and the round still fails with no caller's input in it, the session
        gives up its work. If even that fails, it rests until it is next asked for something.
        """
        self._release_relays(inputs)
        own = self._without_callers(inputs)
        retry: list[Input[Any]] = own or ([Wake()] if self.ref.key else [])
        # A commit that reports failure may have landed, so the journal must be read again.
        self.machine.unload()
        if isinstance(error, StoreError):
            log.warning("session %r: %s", self.ref.id, error)
            if isinstance(error, Conflict):
                # The effects may be another writer's by now.
                self.forget()
        elif isinstance(error, Fault):
            retry = []
        else:
            log.error("session %r: a round failed", self.ref.id, exc_info=error)
            if len(own) == len(inputs):
                # Outcomes are lost here, so their effects must be recovered as after a crash.
                self.forget()
                self._giving_up = bool(self.ref.key) and not self._giving_up
                retry = [GiveUp()] if self._giving_up else []
                if not retry:
                    self.dismiss(internal_fault())
        # Commands that wait behind these are refused too, or they would overtake the retries.
        self._inputs = retry + self._without_callers(self._inputs)
        self._refuse_callers(error if isinstance(error, Fault) else internal_fault())

    def _without_callers(self, inputs: list[Input[Any]]) -> list[Input[Any]]:
        return [item for item in inputs if item not in self._callers]

    def _refuse_callers(self, fault: Fault) -> None:
        callers, self._callers = self._callers, {}
        for caller in callers.values():
            caller(fault)

    def _release_relays(self, in_round: Sequence[Input[Any]] = ()) -> None:
        """An answer that is on its way to a child will still arrive, so it must not seem refused.

        The machine forgets such answers with its state. Their senders are told to try again.
        """
        for item in self._callers.keys() - {*in_round, *self._inputs}:
            self._callers.pop(item)(StoreError("it is not known yet what became of the answer"))

    def reload(self) -> None:
        """Goes on from whatever the store holds, after work under `exclusive` that failed."""
        self.forget()
        self._release_relays()
        self.post(Wake())

    def forget(self) -> None:
        """Stops all work and drops the state, because the store has changed under it."""
        self.effects.stop_all()
        self.vault.clear()
        self._deadline.clear()
        self.machine = Machine(*self.ref.name)

    def retire(self) -> None:
        """Leaves the journal to a successor."""
        self.retired = True
        self.forget()
        self._claim.set(0)
        # Nothing of its own may point back at it, or it would stay until a collection.
        self.effects.detach()
        if self._history:
            self._history.clear()
            self._history.on_growth = None
        if self._task is not None:
            self._task.cancel()
            self._task = None

    def dismiss(self, fault: Fault) -> None:
        """Ends every call that waits on the session."""
        self._inputs = self._without_callers(self._inputs)
        self._refuse_callers(fault)
        for watcher in list(self.watchers):
            watcher.close(fault)
