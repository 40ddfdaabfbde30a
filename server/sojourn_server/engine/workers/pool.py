"""This node's workers of one section, and the calls that it fetches for them.

The only queue is the store's index of calls. A bell says that it may have changed, and each
heartbeat looks again, so a bell that is lost costs time and never a call.
"""

import asyncio
import collections
import contextlib
import logging
from collections.abc import Awaitable, Callable, Coroutine, Sequence

from sojourn import v1 as pb
from sojourn_server.engine.workers.desk import Desk
from sojourn_server.engine.workers.rota import Rota
from sojourn_server.errors import Code, Fault
from sojourn_server.store import SessionRef
from sojourn_server.store.workers import IndexedCall, WorkerRecords, ticket_of, wait_id_of

_FIRST_RETRY = 0.05
_LONGEST_RETRY = 2
_MOST_AT_ONCE = 500
log = logging.getLogger(__name__)

Exchange = Callable[[pb.DeliverRequest], Awaitable[pb.DeliverResponse]]


def section_changed() -> Fault:
    message = "the worker's section of the config has changed: connect again"
    return Fault(Code.UNAVAILABLE, "SECTION_CHANGED", message)


class Pool:
    def __init__(
        self,
        name: str,
        records: WorkerRecords,
        exchange: Exchange,
        pass_on: Callable[[], None],
    ) -> None:
        """`pass_on` tells the other nodes that there are calls which this one cannot place."""
        self.desks: dict[str, Desk] = {}
        self._name = name
        self._records = records
        self._exchange = exchange
        self._pass_on = pass_on
        self._shared = False
        self._rota = Rota(name, records)
        self._bell = asyncio.Event()
        self._backlog = False
        # A session is asked for calls once at a time, or two answers could both hold one call.
        self._asked: dict[SessionRef, int] = {}
        self._unhelpful: set[int] = set()
        self._tasks: set[asyncio.Task[None]] = set()

    def follow(self, tokens: Sequence[str], *, shared: bool, alone: bool) -> None:
        """Takes the section's settings, and sends away the workers that it no longer allows."""
        self._shared = self._rota.shared = shared
        self._rota.alone = alone
        for desk in self.desks.values():
            if tokens and desk.token not in tokens:
                desk.close(section_changed())
        self.ring()

    def drain(self) -> None:
        """Its workers finish the calls that they hold, and are given no more."""
        for desk in self.desks.values():
            desk.draining = True
            desk.close_if_drained()

    def join(self, desk: Desk) -> None:
        if earlier := self.desks.get(desk.id):
            earlier.close(Fault(Code.ABORTED, "WORKER_REPLACED", "the worker has a newer stream"))
        self.desks[desk.id] = desk
        self.ring()

    def leave(self, desk: Desk) -> None:
        desk.close(None)
        if self.desks.get(desk.id) is desk:
            del self.desks[desk.id]
        if self._backlog:
            self._pass_on()

    def ring(self) -> None:
        self._unhelpful.clear()
        self._bell.set()

    def offered(self, tools: Sequence[str]) -> None:
        """Calls of these tools have just begun to wait."""
        wanted = set(tools)
        free = sum(desk.free for desk in self.desks.values() if wanted <= desk.tools)
        # A free slot may be kept for another tenant.
        if self._shared or free < len(tools):
            self._pass_on()
        self.ring()

    async def keep_placing(self) -> None:
        try:
            while await self._bell.wait():
                self._bell.clear()
                await self._place()
        except Fault:
            # This job is started again after a pause, and must then look again.
            self._bell.set()
            raise

    async def _place(self) -> None:
        self._backlog = True
        free = [desk for desk in self.desks.values() if desk.free]
        if (limit := min(sum(desk.free for desk in free), _MOST_AT_ONCE - len(self._asked))) <= 0:
            return
        tools = frozenset[str]().union(*(desk.tools for desk in free))
        skipped = {ref.key for ref in self._asked} | self._unhelpful
        room = sum(desk.free for desk in free)
        calls, more = await self._rota.next_calls(tools, skipped, self._held(), room, limit)
        by_session: dict[SessionRef, list[str]] = collections.defaultdict(list)
        for call in calls:
            by_session[call.ref].append(call.tool)
        placed = sum(self._share_out(ref, wanted) for ref, wanted in by_session.items())
        some_are_full = len(free) < len(self.desks)
        more |= placed < len(calls)
        self._backlog = bool(skipped) or some_are_full or more
        # A node that has placed nothing stays silent, or two full ones would ring each other.
        if more and placed and (self._shared or not any(d.free for d in self.desks.values())):
            self._pass_on()

    def _held(self) -> collections.Counter[str]:
        """How many of this node's slots each tenant fills, or is about to."""
        if not self._shared:
            return collections.Counter()
        refs = (ref for desk in self.desks.values() for ref in desk.tickets.values())
        held = collections.Counter(ref.tenant for ref in refs if ref)
        for ref, most in self._asked.items():
            held[ref.tenant] += most
        return held

    def _share_out(self, ref: SessionRef, tools: list[str]) -> int:
        """Gives a session's calls to the freest worker, and says how many. It leaves the rest."""
        able = [desk for desk in self.desks.values() if desk.free and tools[0] in desk.tools]
        if not able or ref in self._asked:
            return 0
        desk = max(able, key=lambda desk: desk.free)
        most = min(desk.free, sum(tool in desk.tools for tool in tools))
        self._ask(desk, ref, most)
        return most

    def _ask(self, desk: Desk, ref: SessionRef, most: int) -> None:
        self._asked[ref] = most
        # Even a request for no new call keeps a draining worker until the answer is in.
        desk.reserved += max(most, 1)
        self.spawn(self._take(desk, ref, most))

    async def _take(self, desk: Desk, ref: SessionRef, most: int) -> None:
        known = [wait_id_of(ticket) for ticket, of in desk.tickets.items() if of == ref]
        take = pb.TakeCalls(name=self._name, tools=desk.tools, most=most, known=known)
        calls: Sequence[pb.WorkerCall] = ()
        try:
            calls = (await self._tell(ref, pb.WorkerMessage(worker_id=desk.id, take=take))).calls
        except Fault as fault:
            log.debug("session %r gave a worker no call: %s", ref.id, fault)
        finally:
            self._asked.pop(ref, None)
            desk.reserved -= max(most, 1)
        for call in calls:
            call.ticket = ticket_of(ref, call.ticket)
            desk.tickets[call.ticket] = ref
            desk.send(pb.WorkResponse(call=call))
        desk.close_if_drained()
        if not calls and len(self._unhelpful) < _MOST_AT_ONCE:
            self._unhelpful.add(ref.key)
        if self._backlog and len(self._unhelpful) < _MOST_AT_ONCE:
            self._bell.set()

    async def compare(self, desk: Desk) -> None:
        """Cancels what the worker runs but does not hold, and fetches what it holds but lacks."""
        before = list(desk.tickets)
        held = {call.ticket: call.ref for call in await self._records.held(self._name, desk.id)}
        for ticket in before:
            if ticket not in held:
                desk.cancel(ticket)
            elif ticket in desk.tickets:
                desk.tickets[ticket] = held[ticket]
        for ticket, ref in held.items():
            if ticket not in desk.tickets and ticket not in before and ref not in self._asked:
                self._ask(desk, ref, 0)
        await self._forget_stragglers(desk)

    async def _forget_stragglers(self, desk: Desk) -> None:
        noted = await self._records.stragglers(desk.id)
        if stopped := [ticket for ticket in noted if ticket not in desk.tickets]:
            await self._records.forget_stragglers(stopped)
            self._pass_on()
            self.ring()

    async def settle(self, desk: Desk, result: pb.WorkerResult) -> None:
        ticket = result.ticket
        was_cancelled = ticket in desk.ending
        if ref := desk.tickets.get(ticket):
            desk.ending.add(ticket)
            result.ticket = wait_id_of(ticket)
            # A constructor would copy a large result three times.
            (message := pb.WorkerMessage(worker_id=desk.id)).result.CopyFrom(result)
            await self._insist(desk, ref, message)
        desk.settle(ticket)
        if was_cancelled:
            # If the store fails, the next heartbeat does this.
            with contextlib.suppress(Fault):
                await self._forget_stragglers(desk)
        if self._backlog:
            self._bell.set()

    async def _insist(self, desk: Desk, ref: SessionRef, message: pb.WorkerMessage) -> None:
        """Once the stream has ended this gives up, since the worker sends the result again."""
        delay = _FIRST_RETRY
        while not desk.closed:
            try:
                await self._tell(ref, message)
                return
            except Fault as fault:
                if fault.code == Code.NOT_FOUND:
                    return
            await asyncio.sleep(delay := min(2 * delay, _LONGEST_RETRY))

    async def show(self, desk: Desk, ticket: str, progress: pb.ToolProgress) -> None:
        if ref := desk.tickets.get(ticket):
            told = pb.WorkerProgress(ticket=wait_id_of(ticket), progress=progress)
            await self._try(ref, pb.WorkerMessage(worker_id=desk.id, progress=told))

    async def give_up_on(self, calls: Sequence[IndexedCall]) -> None:
        """Tells sessions that the workers of these calls are lost. The next sweep retries."""
        for start in range(0, len(calls), _MOST_AT_ONCE):
            some = calls[start : start + _MOST_AT_ONCE]
            lost = [pb.WorkerMessage(worker_id=call.worker_id, lost=call.wait_id) for call in some]
            await asyncio.gather(*map(self._try, [call.ref for call in some], lost))

    async def _try(self, ref: SessionRef, message: pb.WorkerMessage) -> None:
        try:
            await self._tell(ref, message)
        except Fault as fault:
            log.debug("session %r did not hear from a worker: %s", ref.id, fault)

    def _tell(self, ref: SessionRef, message: pb.WorkerMessage) -> Awaitable[pb.DeliverResponse]:
        request = pb.DeliverRequest(tenant=ref.tenant, session_id=ref.id)
        request.worker.CopyFrom(message)
        return self._exchange(request)

    def spawn(self, work: Coroutine[None, None, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    def close(self, fault: Fault) -> None:
        for desk in self.desks.values():
            desk.close(fault)
        for task in self._tasks:
            task.cancel()
