"""Runs a session's effects, each in a task, and posts their outcomes back to it."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Awaitable, Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field, replace

from sojourn import v1 as pb
from sojourn_server.clock import Stagger, after_copying
from sojourn_server.core.calls.dispatch import RunTool
from sojourn_server.core.effects import Effect, Failed
from sojourn_server.core.inputs import Settle, Wake
from sojourn_server.core.machine import Round
from sojourn_server.core.subjects import is_users_code, subject_of
from sojourn_server.core.turn.replies import ModelCall
from sojourn_server.core.units import utf8_size
from sojourn_server.effects.generation import Generation
from sojourn_server.effects.history import History
from sojourn_server.effects.runners import Runners
from sojourn_server.effects.scene import Deliverer, Scene
from sojourn_server.engine.crashes.inquest import Inquest
from sojourn_server.engine.crashes.probation import Probation
from sojourn_server.engine.lines import Mailbox, ProgressBoard, ToolLine
from sojourn_server.engine.observers import Observers
from sojourn_server.engine.parcels import hide_in_result
from sojourn_server.engine.preview import Crowd, Preview
from sojourn_server.engine.tabs import Tabs
from sojourn_server.engine.vault import Vault
from sojourn_server.errors import Fault, forget_frames, internal_fault
from sojourn_server.memory import Claim, Pool
from sojourn_server.models import Sink, Unseen
from sojourn_server.models.tabs import TAB, Tab
from sojourn_server.recorder import Stint
from sojourn_server.shares import TENANT
from sojourn_server.store import SessionRef, Store, StoreError
from sojourn_server.store.leases import Leases
from sojourn_server.tools.results import MAX_RESULT_BYTES
from sojourn_server.turnstile import Turnstile

STORE_RETRY = 0.5
_CLEANUP_TIMEOUT = 6
_RESULT_COPIES = 4
log = logging.getLogger(__name__)

Admit = Callable[[SessionRef, Effect, Tab], Awaitable[None]]
"""Returns once the limits let an effect with a tab run, or raises a Fault to end it.

After a StoreError it is called again.
"""


@dataclass(frozen=True, slots=True)
class Launcher:
    """Runs the effects of every session."""

    runners: Runners
    deliver: Deliverer
    leases: Leases
    observers: Observers
    inquest: Inquest
    admit: Admit
    store: Store
    pool: Pool
    turnstile: Turnstile
    crowd: Crowd = field(default_factory=Crowd)

    async def outcome(self, ref: SessionRef, effect: Effect, scene: Scene) -> object:
        if scene.generation.many_tenants:
            TENANT.set(ref.tenant)
        if (tab := TAB.get()) and (refusal := await self._refusal(ref, effect, tab)):
            return refusal
        await self.leases.confirm()
        while True:
            try:
                return await self.runners[type(effect)](effect, scene)
            except StoreError:
                # Only work that is safe to repeat uses the store, so it can wait for the store.
                await asyncio.sleep(STORE_RETRY)
            except Fault as fault:
                forget_frames(fault)
                return Failed.of(fault)
            except Exception:
                log.exception("session %r: the effect %s failed", ref.id, type(effect).__name__)
                return Failed(internal_fault().failure)

    async def _refusal(self, ref: SessionRef, effect: Effect, tab: Tab) -> Failed | None:
        while True:
            try:
                await self.admit(ref, effect, tab)
            except StoreError:
                await asyncio.sleep(STORE_RETRY)
            except Fault as refusal:
                return Failed.of(refusal)
            else:
                return None


class EffectTasks:
    def __init__(
        self,
        launcher: Launcher,
        vault: Vault,
        session: Mailbox,
        previewed: Callable[[], None],
    ) -> None:
        self.preview: Preview | None = None
        self.progress = ProgressBoard(previewed)
        self.tabs = Tabs(launcher.store, launcher.inquest.recorder, lambda: session.post(Wake()))
        self.user = ""
        """The end user whose share the work uses: the last to send a command since it woke."""
        self.probation: Probation | None = None
        """Set while work that a crash has cut is being watched."""
        self.holds: set[asyncio.Event] = set()
        self._lines: dict[int, ToolLine] = {}
        self._launcher = launcher
        self._vault = vault
        self._session: Mailbox | None = session
        self._previewed = previewed
        # A task stays here until its effect's end is on disk, also after it has returned.
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._results: dict[int, Claim] = {}
        self._result_stored: asyncio.Event | None = None
        self._aborted: set[asyncio.Task[None]] = set()

    def __len__(self) -> int:
        return len(self._tasks)

    def partial_replies(self) -> dict[int, Preview]:
        return {self.preview.began: self.preview} if self.preview else {}

    def silence(self, stopping: Container[int]) -> None:
        """Hides a reply as soon as it is cut, so that nobody sees text that was not kept."""
        if self.preview:
            self.preview.hidden = self.preview.began in stopping
        self.tabs.hold(stopping)

    @contextlib.contextmanager
    def held_back(self) -> Iterator[None]:
        """The effects that begin meanwhile do nothing until the end of this."""
        self.holds.add(over := asyncio.Event())
        try:
            yield
        finally:
            self.holds.remove(over)
            over.set()

    def follow(
        self, ref: SessionRef, decided: Round, history: History, generation: Generation
    ) -> None:
        assert self._session is not None
        for began in decided.stop:
            self.tabs.end(began, decided.records)
            self._stop(began)
        self.progress.drop_ended(decided.state)
        if self.probation is not None:
            self.probation.committed(decided)
            self.probation = self.probation or None
        stagger = Stagger() if generation.many_tenants and len(decided.start) > 1 else None
        for began, effect in decided.start.items():
            sink: Sink = Unseen()
            hidden = self._vault.equip(effect)
            if isinstance(effect, ModelCall):
                crowd, tell = self._launcher.crowd, self._launcher.observers.tell
                on_first = functools.partial(tell, "first_token", ref)
                claim = self._launcher.pool.claim(ref.tenant)
                sink = self.preview = Preview(
                    began, effect.turn, crowd, self._previewed, on_first, claim
                )
                self.preview.reasoning_shown = effect.reasoning_shown
            elif isinstance(effect, RunTool):
                line = self._lines[began] = ToolLine(
                    began,
                    effect.call.id,
                    self.progress,
                    self._session,
                    hidden,
                    can_ask=effect.can_ask,
                    shown=effect.shown,
                )
                effect.context = replace(effect.context, line=line)
            subject = subject_of(decided.state.effects[began])
            tab = self.tabs.begin(ref, decided, began, generation.models.prices)
            job = ref, began, subject, effect, history, sink, hidden, tab, stagger, generation
            run = self._launcher.turnstile.run(ref.tenant, self._run, *job)
            self._tasks[began] = task = asyncio.create_task(run)
            generation.keep_for(task)

    async def _run(
        self,
        ref: SessionRef,
        began: int,
        subject: str,
        effect: Effect,
        history: History,
        sink: Sink,
        hidden: Sequence[str],
        tab: Tab | None,
        stagger: Stagger | None,
        generation: Generation,
    ) -> None:
        def run(*, watched: bool) -> Awaitable[object]:
            stint = Stint(
                launcher.inquest.recorder, ref.key, subject, is_users_code(subject), watched
            )
            scene = Scene(history, sink, launcher.deliver, claim, generation)
            return stint.run(launcher.outcome(ref, effect, scene))

        launcher = self._launcher
        TAB.set(tab)
        with launcher.pool.claim(ref.tenant, self.user) as claim:
            try:
                for hold in tuple(self.holds):
                    await hold.wait()
                if stagger and isinstance(effect, RunTool):
                    async with stagger.turn():
                        await self._store_results_first(ref.tenant)
                elif self._results:
                    await self._store_results_first(ref.tenant)
                if self.probation and self.probation.watches(subject):
                    async with self.probation.trial(subject):
                        outcome = await run(watched=True)
                else:
                    outcome = await run(watched=False)
            except asyncio.CancelledError as error:
                # A task keeps its cancellation, whose frames hold the task and its whole request.
                forget_frames(error)
                return
        if self._results and launcher.pool.is_overrun(ref.tenant):
            # Measuring a result copies it, and those before this one were large.
            await after_copying(MAX_RESULT_BYTES)
        if hidden and isinstance(outcome, pb.ToolResult):
            hide_in_result(outcome, hidden)
        if isinstance(outcome, pb.ToolResult) and began in self._tasks:
            self._results[began] = claim
            # `ByteSize` would copy it all twice.
            size = utf8_size(outcome.content) + sum(len(file.data) for file in outcome.attachments)
            claim.set(_RESULT_COPIES * size)
            await after_copying(size)
        if self._session is not None:
            self._session.post(Settle(began, outcome))

    async def _store_results_first(self, tenant: str) -> None:
        """A result's size is not known ahead, so no work begins while those at hand overrun."""
        while self._results and self._launcher.pool.is_overrun(tenant):
            self._result_stored = self._result_stored or asyncio.Event()
            await self._result_stored.wait()

    def _stop(self, began: int) -> None:
        if self.preview and self.preview.began == began:
            self.preview.close()
            self.preview = None
        if claim := self._results.pop(began, None):
            claim.set(0)
            if stored := self._result_stored:
                self._result_stored = None
                stored.set()
        if line := self._lines.pop(began, None):
            line.close()
        if (task := self._tasks.pop(began, None)) and task.cancel():
            self._aborted.add(task)
            task.add_done_callback(self._aborted.discard)

    def stop_all(self) -> None:
        self.tabs.abandon()
        for began in list(self._tasks):
            self._stop(began)
        if self.probation is not None:
            self.probation.release()
            self.probation = None

    def detach(self) -> None:
        """Lets go of the session, for good."""
        self._session, self._previewed = None, _nothing
        self.tabs.wake = None
        self.progress = ProgressBoard(_nothing)

    async def cleaned_up(self) -> None:
        """Waits a bounded time for the effects that were stopped to finish cleaning up."""
        if self._aborted:
            await asyncio.wait(self._aborted, timeout=_CLEANUP_TIMEOUT)


def _nothing() -> None:
    pass
