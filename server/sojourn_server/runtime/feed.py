"""One client's view of a session: acks, events and deltas, in order and at its own pace."""

import asyncio

from sojourn import v1 as pb
from sojourn_server.core import views
from sojourn_server.core.state import State
from sojourn_server.errors import Fault
from sojourn_server.runtime.preview import joined
from sojourn_server.runtime.session import LiveSession

# A client that falls further behind than this is served from the journal.
_BACKLOG_EVENTS = 512
_BACKLOG_BYTES = 1024 * 1024
_RESPONSE_BYTES = 2 * 1024 * 1024
_DELTA_CHARS = 100_000


class _Responses(list[pb.ConverseResponse]):
    """Updates, packed into as few responses as gRPC's size limit allows."""

    size = _RESPONSE_BYTES

    def add(self) -> pb.Update:
        if self.size >= _RESPONSE_BYTES:
            self.append(pb.ConverseResponse())
            self.size = 0
        self.size += 16
        return self[-1].updates.add()


class Feed:
    def __init__(self, session: LiveSession) -> None:
        self.session = session
        self.admitted = False  # whether its attach has been accepted, so that commands may follow
        self.unanswered = 0  # commands whose ack has not been taken
        self.half_closed = False
        self._attached: pb.Session | None = None
        self._live_after = self._cursor = 0
        self._begun = False
        self._taken: asyncio.Event | None = None
        self._acks: list[pb.Ack] = []
        self._backlog: list[pb.Event] = []
        self._backlog_bytes = 0
        self._fault: Fault | None = None
        self._ready = asyncio.Event()
        # How much of which preview the client has. It may have brought one from another stream.
        self._pieces: list[tuple[str, str]] = []
        self._shown = 0
        self._may_be_stale = False
        self._turn = 0
        session.watchers.add(self)

    def begin(self, attached: pb.Session, after_seq: int) -> None:
        self._attached, self._live_after, self._cursor = attached, attached.last_seq, after_seq
        self._may_be_stale = bool(attached.active_turn)
        self._begun = True
        self._ready.set()

    def refuse(self, fault: Fault) -> None:
        self.admitted, self._fault = False, fault
        self._ready.set()

    async def attached(self) -> None:
        """Waits until the attach is on disk, or raises why it was refused."""
        while not self._begun:
            if self._fault:
                raise self._fault
            self._ready.clear()
            await self._ready.wait()

    async def acks_taken(self) -> None:
        """Waits until the client is sent more acks."""
        self._taken = asyncio.Event()  # made on demand, since most streams never wait
        await self._taken.wait()

    def published(self, events: list[pb.Event], state: State) -> None:
        if events and len(self._backlog) < _BACKLOG_EVENTS and self._backlog_bytes < _BACKLOG_BYTES:
            self._backlog += events
            self._backlog_bytes += sum([event.ByteSize() for event in events])
        self._ready.set()

    def previewed(self) -> None:
        self._ready.set()

    def acknowledge(self, ack: pb.Ack) -> None:
        self._acks.append(ack)
        self._ready.set()

    def half_close(self) -> None:
        self.half_closed = True
        self._ready.set()

    def close(self, fault: Fault) -> None:
        self._fault = self._fault or fault
        self._ready.set()

    def release(self) -> None:
        self.session.unwatch(self)

    async def next(self) -> list[pb.ConverseResponse]:
        """Waits for something to write. Empty means that a half-closed stream is done."""
        await self.attached()
        while True:
            self._ready.clear()
            events = self._take_backlog()
            if not events and self._cursor < self.session.last_seq and not self._fault:
                journal, through = self.session.services.store.journal, self.session.last_seq
                events = await journal.page(self.session.ref.key, self._cursor, through)
            if responses := self._pack(events):
                return responses
            if self._fault:
                raise self._fault
            if self.half_closed and self._finished():
                return []
            await self._ready.wait()

    def _finished(self) -> bool:
        session = self.session
        return not (self.unanswered or session.running or self._cursor < session.last_seq)

    def _take_backlog(self) -> list[pb.Event]:
        """The kept events that follow the cursor with no gap."""
        backlog, self._backlog, self._backlog_bytes = self._backlog, [], 0
        events: list[pb.Event] = []
        for event in backlog:
            if event.seq == self._cursor + len(events) + 1:
                events.append(event)
        return events

    def _pack(self, events: list[pb.Event]) -> _Responses:
        out = _Responses()
        if self._attached is not None:
            out.add().attached.CopyFrom(self._attached)
            out.size += self._attached.ByteSize()
            self._attached = None
        for ack in self._acks:
            out.add().ack.CopyFrom(ack)
            out.size += ack.ByteSize()
        self.unanswered -= len(self._acks)
        self._acks.clear()
        if self._taken is not None:
            self._taken.set()
        for event in events:
            if event.seq > self._live_after and event.HasField("assistant_message"):
                self._complete_preview(out, event)
            target = out.add().event
            out.size += views.publish(event, target)
            self._cursor = event.seq
        if self._cursor >= self.session.last_seq:
            self._follow_preview(out)
        return out

    def _complete_preview(self, out: _Responses, event: pb.Event) -> None:
        """Sends the deltas that make the preview equal to the reply."""
        text, reasoning = event.assistant_message.text, event.assistant_message.reasoning
        shown_text, shown_reasoning = joined(self._pieces[: self._shown])
        self._turn, self._pieces, self._shown = event.turn, [], 0
        if text.startswith(shown_text) and reasoning.startswith(shown_reasoning):
            self._deltas(out, text[len(shown_text) :], reasoning[len(shown_reasoning) :])
        else:
            self._deltas(out, text, reasoning, restart=True)

    def _follow_preview(self, out: _Responses) -> None:
        preview = self.session.steps.preview
        if preview and preview.hidden:
            return
        pieces = preview.pieces if preview else []
        restart = False
        if pieces is not self._pieces:
            restart, self._pieces, self._shown = self._shown > 0, pieces, 0
        if preview:
            self._turn = preview.turn
        if restart or self._shown < len(pieces):
            self._deltas(out, *joined(pieces[self._shown :]), restart=restart)
            self._shown = len(pieces)

    def _deltas(self, out: _Responses, text: str, reasoning: str, *, restart: bool = False) -> None:
        restart, self._may_be_stale = restart or self._may_be_stale, False
        for start in range(0, max(len(text), len(reasoning), restart), _DELTA_CHARS):
            delta = out.add().delta
            delta.turn = self._turn
            delta.text = text[start : start + _DELTA_CHARS]
            delta.reasoning = reasoning[start : start + _DELTA_CHARS]
            delta.restart = restart and not start
            out.size += delta.ByteSize()
