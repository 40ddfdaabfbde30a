"""A worker's stream."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Callable

from sojourn import v1 as pb
from sojourn.progress import PacedLine
from sojourn_server.clock import after_copying
from sojourn_server.core import checks
from sojourn_server.core.authority import Actor, beyond_token
from sojourn_server.core.units import duration
from sojourn_server.engine.workers.desk import Desk
from sojourn_server.engine.workers.pool import Pool as WorkerPool
from sojourn_server.engine.workers.roster import BEATS_PER_LEASE, Roster
from sojourn_server.errors import Code, Fault, invalid
from sojourn_server.memory import Claim, Pool
from sojourn_server.store import StoreError
from sojourn_server.text import quoted

MAX_SLOTS = 10_000
_MIN_KEY_CHARS = 16
_RESULT_COPIES = 4
log = logging.getLogger(__name__)


class Work:
    def __init__(self, roster: Roster, requests: Pool) -> None:
        self._requests = requests
        self._roster = roster

    async def work(
        self, actor: Actor, first: pb.WorkRequest, rest: AsyncIterator[pb.WorkRequest]
    ) -> AsyncIterator[pb.WorkResponse]:
        self._check(actor, first)
        pool = self._roster.pools[name := first.offer.name]
        desk = await self._roster.admit(first.offer, actor.name)
        lease = desk.lease
        welcome = pb.WorkerWelcome(
            resume_key=desk.key,
            worker_id=desk.id,
            lease=duration(round(lease * 1000)),
            heartbeat_interval=duration(round(lease * 1000 / BEATS_PER_LEASE)),
        )
        desk.send(pb.WorkResponse(welcome=welcome))
        with contextlib.ExitStack() as stack:
            stack.callback(pool.leave, desk)
            await pool.compare(desk)
            self._roster.join(name, pool, desk)
            log.info("workers.%s: the worker %s has connected", name, desk.id)
            stack.callback(log.info, "workers.%s: the worker %s has left", name, desk.id)
            reader = _Reader(self._roster, pool, desk, lambda: self._requests.claim(actor.tenant))
            stack.callback(asyncio.create_task(reader.read(rest)).cancel)
            was_behind = False
            while response := await desk.next():
                if was_behind and not desk.is_behind:
                    pool.ring()
                yield response
                was_behind = desk.is_behind
                del response
            await self._roster.dismiss(name, desk)

    def _check(self, actor: Actor, first: pb.WorkRequest) -> None:
        if not first.HasField("offer"):
            raise invalid("the first request of a worker", "must be an offer")
        offer = first.offer
        if (section := self._roster.sections.get(offer.name)) is None:
            message = f"the server's config has no section of workers named {quoted(offer.name)}"
            raise Fault(Code.NOT_FOUND, "WORKER_NOT_FOUND", message)
        if section.tokens and actor.name not in section.tokens:
            raise beyond_token(f"this token is not among the `tokens` of workers.{offer.name}")
        if offer.slots > MAX_SLOTS or len(offer.tickets) > 2 * MAX_SLOTS:
            raise invalid("offer", f"has more than {MAX_SLOTS} slots, or twice as many tickets")
        if 0 < len(offer.resume_key) < _MIN_KEY_CHARS:
            raise invalid("offer.resume_key", "must be one that a welcome gave")
        for text in (offer.resume_key, *offer.tickets):
            checks.check_name("offer.resume_key and each ticket", text, required=False)


class _Reader:
    """Takes a worker's frames. It waits for no session, so that heartbeats always get through."""

    def __init__(
        self, roster: Roster, pool: WorkerPool, desk: Desk, claim: Callable[[], Claim]
    ) -> None:
        self._claim = claim
        self._roster = roster
        self._lease = desk.lease
        self._desk = desk
        self._pool = pool
        self._lines: dict[str, PacedLine] = {}
        self._settling: set[str] = set()
        self._loop = asyncio.get_running_loop()
        self._renewed = self._loop.time()

    async def read(self, requests: AsyncIterator[pb.WorkRequest]) -> None:
        try:
            async with asyncio.timeout(self._lease) as silence:
                async for request in requests:
                    if request.HasField("heartbeat"):
                        await self._beat(request.heartbeat, silence)
                    else:
                        self._take(request)
                    del request
                # A worker that half-closes gets no more calls. Its last results may still land.
                self._drain()
                await asyncio.Future()
        except TimeoutError:
            message = f"no heartbeat came for {self._lease:g} s: connect again"
            self._desk.close(Fault(Code.UNAVAILABLE, "LEASE_EXPIRED", message))
        except Fault as fault:
            self._desk.close(fault)

    def _take(self, request: pb.WorkRequest) -> None:
        match request.WhichOneof("kind"):
            case "result":
                self._settle(request.result)
            case "progress" if (ticket := request.progress.ticket) in self._desk.tickets:
                if ticket not in self._lines:
                    self._lines[ticket] = PacedLine(functools.partial(self._show, ticket))
                self._lines[ticket].report(request.progress.progress)
            case "drain":
                self._drain()
            case "offer":
                raise invalid("a stream", "takes one offer: open another for other tools")

    async def _beat(self, heartbeat: pb.Heartbeat, silence: asyncio.Timeout) -> None:
        # Each renewal is a commit, so heartbeats that come far too often are ignored.
        if (now := self._loop.time()) < self._renewed + self._lease / BEATS_PER_LEASE / 4:
            return
        self._renewed = now
        with contextlib.suppress(StoreError):
            await self._roster.renew(self._desk)
            silence.reschedule(now + self._lease)
            self._desk.send(pb.WorkResponse(heartbeat=pb.Heartbeat(time=heartbeat.time)))
            await self._pool.compare(self._desk)
            self._pool.ring()

    def _settle(self, result: pb.WorkerResult) -> None:
        async def settle() -> None:
            with self._claim() as claim:
                claim.set(_RESULT_COPIES * (size := result.ByteSize()))
                await after_copying(size)
                await self._pool.settle(self._desk, result)
            self._settling.discard(ticket)
            self._lines.pop(ticket, None)

        checks.check_name("result.ticket", ticket := result.ticket)
        if ticket not in self._desk.tickets:
            self._desk.settle(ticket)
        elif ticket not in self._settling:
            self._settling.add(ticket)
            self._pool.spawn(settle())

    def _show(self, ticket: str, progress: pb.ToolProgress) -> None:
        self._pool.spawn(self._pool.show(self._desk, ticket, progress))

    def _drain(self) -> None:
        self._desk.draining = True
        self._desk.close_if_drained()
