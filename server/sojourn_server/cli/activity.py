"""What only a live view shows of calls: their progress, and that one waits for a worker."""

import asyncio
import time
from collections.abc import Callable, Iterable

from sojourn import v1 as pb
from sojourn_server.cli.words import awaits_worker, progress_text, worker_text

_MOMENT = 2
_FIRST_GAP = 0.5
_LONGEST_GAP = 15


class WorkerNotes:
    """Says that calls wait for a worker, once for each section and only after a moment."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._told: set[str] = set()

    def add(self, wait: pb.Wait) -> None:
        if awaits_worker(wait) and (key := _key(wait)) not in self._timers:
            self._timers[key] = asyncio.get_running_loop().call_later(_MOMENT, self._tell, wait)

    def remove(self, key: str) -> None:
        if timer := self._timers.pop(key, None):
            timer.cancel()
        if not self._timers:
            self._told.clear()

    def replace(self, waits: Iterable[pb.Wait]) -> None:
        waiting = {_key(wait): wait for wait in waits if awaits_worker(wait)}
        for wait in waiting.values():
            self.add(wait)
        for key in self._timers.keys() - waiting.keys():
            self.remove(key)

    def take(self, event: pb.Event) -> None:
        match event.WhichOneof("kind"):
            case "wait_started":
                self.add(event.wait_started.wait)
            case "wait_updated" if not awaits_worker(wait := event.wait_updated.wait):
                self.remove(_key(wait))
            case "wait_ended":
                self.remove(event.wait_ended.wait_id)
            case "tool_started":
                self.remove(event.tool_started.call.id)
            case "tool_finished":
                self.remove(event.tool_finished.result.call_id)
            case "session_faulted" if event.session_faulted.dropped:
                self.replace(())

    def _tell(self, wait: pb.Wait) -> None:
        if wait.worker.name not in self._told:
            self._told.add(wait.worker.name)
            self._say(worker_text(wait.worker))


def _key(wait: pb.Wait) -> str:
    """The event that says that a worker took a call names the call, or else a child's wait."""
    return wait.id if wait.child_session_id else wait.worker.call.id


class Activity:
    """Follows a session's updates. `show` gets a call's id and its progress, or "" at its end."""

    def __init__(self, say: Callable[[str], None], show: Callable[[str, str], None]) -> None:
        self._workers = WorkerNotes(say)
        self._show = show
        self._names: dict[str, str] = {}
        self._shown: set[str] = set()
        self._attached_at = 0

    def take(self, update: pb.Update) -> None:
        match update.WhichOneof("kind"):
            case "attached":
                self._attached_at = update.attached.last_seq
                self._names |= {call.id: call.name for call in update.attached.background_calls}
                self._workers.replace(update.attached.waits)
            case "progress":
                call_id = update.progress.call_id
                self._shown.add(call_id)
                name = self._names.get(call_id, "A tool")
                self._show(call_id, f"{name}: {progress_text(update.progress)}")
            case "event":
                self._take(update.event)

    def _take(self, event: pb.Event) -> None:
        if event.seq > self._attached_at:
            self._workers.take(event)
        if event.HasField("tool_started"):
            self._names[event.tool_started.call.id] = event.tool_started.call.name
        elif call_id := event.tool_finished.result.call_id:
            self._names.pop(call_id, None)
            self._hide({call_id})
        elif event.session_faulted.dropped:
            self._hide(self._shown)

    def _hide(self, call_ids: set[str]) -> None:
        for call_id in call_ids & self._shown:
            self._shown.remove(call_id)
            self._show(call_id, "")

    def close(self) -> None:
        self._workers.replace(())
        self._hide(self._shown)


class ProgressLog:
    """Says one call's progress where lines cannot be redrawn: at once, then ever more rarely."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._said = self._latest = ""
        self._gap, self._next_at = _FIRST_GAP, 0.0
        self._timer: asyncio.TimerHandle | None = None

    def tell(self, text: str) -> None:
        self._latest = text
        if (delay := self._next_at - time.monotonic()) <= 0:
            self._flush()
        elif not self._timer:
            self._timer = asyncio.get_running_loop().call_later(delay, self._flush)

    def close(self) -> None:
        if timer := self._timer:
            self._timer = None
            timer.cancel()

    def _flush(self) -> None:
        self.close()
        if self._latest != self._said:
            self._said, self._next_at = self._latest, time.monotonic() + self._gap
            self._gap = min(2 * self._gap, _LONGEST_GAP)
            self._say(self._said)
