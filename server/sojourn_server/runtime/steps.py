"""Keeps a session's running tasks equal to the steps that its state shows."""

import asyncio
import functools
import logging
from collections.abc import Callable

from sojourn_server.core.outcomes import Failed, Outcome
from sojourn_server.core.state import State
from sojourn_server.errors import Fault, internal_fault
from sojourn_server.runtime import effects
from sojourn_server.runtime.effects.scene import Scene
from sojourn_server.runtime.history import History
from sojourn_server.runtime.preview import Preview
from sojourn_server.runtime.services import Services
from sojourn_server.store import SessionRef, StoreError

STORE_RETRY = 0.5
_SETTLE_TIMEOUT = 6
log = logging.getLogger(__name__)


class Steps:
    def __init__(
        self,
        services: Services,
        settle: Callable[[int, Outcome], None],
        previewed: Callable[[], None],
    ) -> None:
        self.preview: Preview | None = None
        self._services = services
        self._settle = settle
        self._previewed = previewed
        # A task stays here until its step's end is on disk. Otherwise a failed commit would
        # leave the step looking unstarted, and a tool would run twice.
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._aborted: set[asyncio.Task[None]] = set()

    def __len__(self) -> int:
        return len(self._tasks)

    def partials(self) -> dict[int, Preview]:
        return {self.preview.step: self.preview} if self.preview else {}

    def silence(self, state: State) -> None:
        """Hides a reply as soon as it is cut, so that nobody sees text that was not kept."""
        if self.preview:
            self.preview.hidden = self.preview.step not in state.steps

    def follow(self, ref: SessionRef, state: State, history: History) -> None:
        for step in [step for step in self._tasks if step not in state.steps]:
            self._abort(self._tasks.pop(step))
        if self.preview and self.preview.step not in state.steps:
            self.preview = None
        for step, began in state.steps.items():
            if step not in self._tasks:
                scene = Scene(self._services, ref, history, began)
                if began.HasField("reply_started"):
                    self.preview = Preview(step, began.turn, self._services.pacer, self._previewed)
                    self.preview.on_first = functools.partial(self._first_token, ref)
                    scene.preview = self.preview
                self._tasks[step] = asyncio.create_task(
                    self._run(ref, step, _prepared(scene, state))
                )

    def _first_token(self, ref: SessionRef) -> None:
        for observer in self._services.observers:
            observer.first_token(ref)

    def _abort(self, task: asyncio.Task[None]) -> None:
        if task.cancel():
            self._aborted.add(task)
            task.add_done_callback(self._aborted.discard)

    async def cleaned_up(self) -> None:
        """Waits a bounded time for the steps that were stopped to finish cleaning up."""
        if self._aborted:
            await asyncio.wait(self._aborted, timeout=_SETTLE_TIMEOUT)

    def stop(self) -> None:
        for task in self._tasks.values():
            self._abort(task)
        self._tasks.clear()
        self.preview = None

    async def _run(self, ref: SessionRef, step: int, effect: effects.Effect) -> None:
        try:
            await self._services.store.leases.confirm()
            outcome = await _patiently(effect)
        except Fault as fault:
            outcome = Failed(fault.failure)
        except Exception:
            log.exception("session %r: step %d failed", ref.id, step)
            outcome = Failed(internal_fault().failure)
        self._settle(step, outcome)


async def _patiently(effect: effects.Effect) -> Outcome:
    """Only work that is safe to repeat uses the store, so it can wait for the store."""
    while True:
        try:
            return await effect()
        except StoreError:
            await asyncio.sleep(STORE_RETRY)


def _prepared(scene: Scene, state: State) -> effects.Effect:
    """A step that cannot even be prepared fails like any other."""
    try:
        return effects.prepare(scene, state)
    except Exception as error:
        problem = error

    async def fail() -> Outcome:
        raise problem

    return fail
