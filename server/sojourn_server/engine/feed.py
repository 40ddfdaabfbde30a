"""One client's view of a session: acks, events and deltas, in order and at its own pace."""

import asyncio
import itertools
import weakref

from sojourn import v1 as pb
from sojourn_server.core import views
from sojourn_server.core.authority import Actor
from sojourn_server.core.checks import MAX_NAME_CHARS
from sojourn_server.core.state import State
from sojourn_server.engine.preview import Written
from sojourn_server.engine.session import LiveSession
from sojourn_server.errors import Fault
from sojourn_server.memory import SMALL, Pool
from sojourn_server.slices import sliced
from sojourn_server.store.journal import PAGE_BYTES, Journal

# A client that falls further behind than this is served from the journal.
_BACKLOG_EVENTS = 512
_BACKLOG_BYTES = 1024 * 1024
_RESPONSE_BYTES = 2 * 1024 * 1024
_DELTA_CHARS = 100_000
# A delta's exact size would cost as much as encoding it.
_MOST_BYTES_A_CHAR = 4
_FEW_EVENTS = 32
# An event is held as it is, in its response and as the bytes of that.
_COPIES = 3
# An ack waits for at most this many seconds behind a page that has no room.
_PAGE_PATIENCE = 1.0
_NOTHING, _START = Written(), (0, 0)
_lookers = weakref.WeakValueDictionary[int, asyncio.Lock]()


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
    """Follows the session for the length of a `with` block."""

    def __init__(
        self,
        session: LiveSession,
        actor: Actor,
        journal: Journal,
        pool: Pool,
        after_seq: int | None,
    ) -> None:
        self.session = session
        self.unanswered = 0
        """How many commands have an ack that the client has not been sent."""
        self.fault: Fault | None = None
        self._actor = actor
        self._journal = journal
        self._pool = pool
        self._claim = pool.claim(session.ref.tenant)
        self._after_seq = after_seq
        self._attached = self._half_closed = False
        self._live_after = self._cursor = self._status_seq = 0
        self._large_after = -1
        self._answers: list[pb.Update] = []
        self._taken: asyncio.Event | None = None
        self._backlog: list[views.Published] = []
        self._backlog_bytes = 0
        self._loop = asyncio.get_running_loop()
        self._has_news = False
        self._waiter: asyncio.Future[None] | None = None
        # These say how much of which preview the client has. It may bring one from another stream.
        self._written, self._shown = _NOTHING, _START
        self._may_be_stale = self._reasoning_shown = False
        self._turn = 0
        self._progress_count = 0

    def __enter__(self) -> "Feed":
        self.session.watchers.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._claim.set(0)
        self.session.unwatch(self)

    def begin(self, attached: pb.Session | Fault) -> None:
        """Takes the answer to the attach."""
        if isinstance(attached, Fault):
            self.close(attached)
            return
        self._attached, self._live_after = True, attached.last_seq
        self._status_seq = attached.last_seq
        self._cursor = attached.last_seq if self._after_seq is None else self._after_seq
        self._may_be_stale = bool(attached.active_turn)
        self._answers.append(pb.Update(attached=attached))
        self._wake()

    async def attached(self) -> None:
        """Waits until the attach is on disk, or raises why it was refused."""
        while not self._attached:
            if self.fault:
                raise self.fault
            await self._news()

    async def acks_taken(self) -> None:
        """Waits until the client is sent more acks."""
        # The event is made on demand, since most streams never wait.
        self._taken = asyncio.Event()
        await self._taken.wait()

    def published(self, events: list[views.Published], state: State) -> None:
        if events and events[0].whole.HasField("message_redacted"):
            # What has not been sent yet may hold the message, so it is read again.
            self._take_backlog()
        if self._actor.agents and self._attached and (fault := self._actor.has_lost(state)):
            # Without these events, the cursor never comes to a later one or to a preview.
            self.close(fault)
            return
        if events and len(self._backlog) < _BACKLOG_EVENTS and self._backlog_bytes < _BACKLOG_BYTES:
            size = self._backlog_bytes + sum([event.whole_size for event in events])
            if self._claim.grow(size * _COPIES):
                self._backlog += events
                self._backlog_bytes = size
        self._wake()

    def _wake(self) -> None:
        self._has_news = True
        if (waiter := self._waiter) and not waiter.done():
            waiter.set_result(None)

    previewed = _wake

    def _news(self) -> asyncio.Future[None]:
        self._waiter = self._loop.create_future()
        return self._waiter

    def acknowledge(self, command_id: str, answer: pb.Ack | Fault) -> None:
        if isinstance(answer, Fault):
            answer = pb.Ack(command_id=command_id[: MAX_NAME_CHARS * 4], failure=answer.failure)
        self._answers.append(pb.Update(ack=answer))
        self._wake()

    def half_close(self) -> None:
        self._half_closed = True
        self._wake()

    def close(self, fault: Fault) -> None:
        self.fault = self.fault or fault
        self._wake()

    async def next(self) -> list[pb.ConverseResponse]:
        """Waits for something to write. An empty list means that a half-closed stream is done."""
        if not self._attached:
            await self.attached()
        while True:
            if not self._has_news:
                await self._news()
            self._has_news = False
            events = self._take_backlog() if self._backlog else []
            if not events and self._cursor < self.session.last_seq and not self.fault:
                if (page := await self._page()) is None:
                    self._has_news = True
                events = page or []
            if responses := self._pack(events):
                # Whatever else there may be to write comes with news of its own.
                if self._cursor < self.session.last_seq or self.fault or self._half_closed:
                    self._has_news = True
                return responses
            if self.fault:
                raise self.fault
            if self._half_closed and self._finished():
                return []

    async def _page(self) -> list[views.Published] | None:
        """The next events from the journal, or None if there is no room for them yet."""
        key, through = self.session.ref.key, self.session.last_seq
        with self._pool.claim(self._claim.tenant) as claim:
            must_wait = self._cursor == self._large_after
            patience = _PAGE_PATIENCE if must_wait and not self._answers else 0
            if not await claim.take(PAGE_BYTES * _COPIES, patience):
                if must_wait:
                    return None
                # These events may prove large, so a session's readers look at them one by one.
                async with _lookers.setdefault(key, asyncio.Lock()):
                    claim.set(SMALL)
                    return self._small(
                        await self._journal.page(key, self._cursor, through, _FEW_EVENTS)
                    )
            page = await self._journal.page(key, self._cursor, through)
            return await sliced(views.publish_all, page)

    def _small(self, page: list[pb.Event]) -> list[views.Published] | None:
        """The leading events that need no room, so that stalled readers hold up no plain chat."""
        sizes = itertools.accumulate(event.ByteSize() for event in page)
        count = sum(size * _COPIES <= SMALL for size in sizes)
        if count < len(page):
            self._large_after = self._cursor + count
        return views.publish_all(page[:count]) if count or not page else None

    def _finished(self) -> bool:
        session = self.session
        running = session.listing and session.listing.status == pb.SESSION_STATUS_RUNNING
        return not (self.unanswered or running or self._cursor < session.last_seq)

    def _take_backlog(self) -> list[views.Published]:
        """The kept events that follow the cursor with no gap."""
        backlog, self._backlog, self._backlog_bytes = self._backlog, [], 0
        self._claim.set(0)
        events: list[views.Published] = []
        for event in backlog:
            if event.whole.seq == self._cursor + len(events) + 1:
                events.append(event)
        return events

    def _pack(self, events: list[views.Published]) -> _Responses:
        out = _Responses()
        if self._answers:
            self._pack_answers(out)
        for event, sent, size, _ in events:
            if event.seq > self._live_after and event.HasField("assistant_message"):
                self._complete_preview(out, event)
            out.add().event.CopyFrom(sent)
            out.size += size
            self._cursor = event.seq
        if self._cursor >= self.session.last_seq:
            self._follow_preview(out)
            if self.session.effects.progress.count > self._progress_count:
                self._follow_progress(out)
            self._tell_rest(out)
        return out

    def _pack_answers(self, out: _Responses) -> None:
        for update in self._answers:
            out.add().CopyFrom(update)
            out.size += update.ByteSize()
            self.unanswered -= update.HasField("ack")
        self._answers.clear()
        if self._taken is not None:
            self._taken.set()

    def _follow_progress(self, out: _Responses) -> None:
        board = self.session.effects.progress
        for progress in board.since(self._progress_count):
            out.add().progress.CopyFrom(progress)
            out.size += progress.ByteSize()
        self._progress_count = board.count

    def _tell_rest(self, out: _Responses) -> None:
        """Says once that the session rests here, unless `attached` gave the status here."""
        listing = self.session.listing
        resting = listing and listing.status != pb.SESSION_STATUS_RUNNING
        if listing and resting and self._cursor > self._status_seq:
            rested = out.add().rested
            rested.status = listing.status
            rested.last_seq = self._status_seq = self._cursor

    def _complete_preview(self, out: _Responses, event: pb.Event) -> None:
        """Sends the deltas that make the preview equal to the reply."""
        text, reasoning = event.assistant_message.text, event.assistant_message.reasoning
        shown_text, shown_reasoning = self._written.between(_START, self._shown)
        self._turn, self._written, self._shown = event.turn, _NOTHING, _START
        self._reasoning_shown = event.assistant_message.reasoning_shown
        if text.startswith(shown_text) and reasoning.startswith(shown_reasoning):
            self._deltas(out, text[len(shown_text) :], reasoning[len(shown_reasoning) :])
        else:
            self._deltas(out, text, reasoning, restart=True)

    def _follow_preview(self, out: _Responses) -> None:
        preview = self.session.effects.preview
        if (preview and preview.hidden) or (not preview and self._written is _NOTHING):
            return
        written = preview.written if preview else _NOTHING
        start, end = (self._shown if written is self._written else _START), written.end
        size = end[0] + end[1] - start[0] - start[1]
        if size * _COPIES > SMALL and not self._pool.fits(self._claim.tenant):
            # The rest is sent when there is room, or else with the whole reply.
            return
        restart = start != self._shown
        self._written, self._shown = written, end
        if preview:
            self._turn, self._reasoning_shown = preview.turn, preview.reasoning_shown
        if restart or size:
            text, reasoning = written.between(start, end)
            self._deltas(out, text, reasoning, restart=restart)

    def _deltas(self, out: _Responses, text: str, reasoning: str, *, restart: bool = False) -> None:
        restart, self._may_be_stale = restart or self._may_be_stale, False
        for start in range(0, max(len(text), len(reasoning), restart), _DELTA_CHARS):
            delta = out.add().delta
            delta.turn = self._turn
            delta.text = piece = text[start : start + _DELTA_CHARS]
            out.size += len(piece) * _MOST_BYTES_A_CHAR
            if reasoning:
                delta.reasoning = piece = reasoning[start : start + _DELTA_CHARS]
                out.size += len(piece) * _MOST_BYTES_A_CHAR
            if restart and not start:
                delta.restart = True
            if self._reasoning_shown:
                delta.reasoning_shown = True
