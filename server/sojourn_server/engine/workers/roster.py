"""Every section's workers: their tools, their leases, and the news that moves their calls."""

import asyncio
import functools
import itertools
import logging
import time
from collections.abc import Awaitable, Callable, Mapping

from sojourn import v1 as pb
from sojourn_server import background
from sojourn_server.clock import real_ms
from sojourn_server.config.tools import Worker
from sojourn_server.core.machine import Round
from sojourn_server.effects.code import UserCode
from sojourn_server.effects.generation import Generation, Generations
from sojourn_server.engine.observers import Observer
from sojourn_server.engine.workers.desk import Desk
from sojourn_server.engine.workers.pool import Exchange, Pool, section_changed
from sojourn_server.errors import shutting_down
from sojourn_server.slices import sliced
from sojourn_server.store import SessionRef, Store
from sojourn_server.store.workers import ticket_of

BEATS_PER_LEASE = 6
log = logging.getLogger(__name__)


class Roster(Observer):
    def __init__(
        self,
        generations: Generations,
        store: Store,
        exchange: Exchange,
        changed: Callable[[str], None],
        watch: Callable[[str, Callable[[], float]], Awaitable[None]],
    ) -> None:
        """`changed` is told the name of a section whose tools have changed.

        `watch` runs beside each section, and is given its name and a way to its lease.
        """
        self.pools: dict[str, Pool] = {}
        self._generations = generations
        self._exchange = exchange
        self._watch = watch
        self._jobs: dict[str, list[asyncio.Task[None]]] = {}
        self._records = store.workers
        self._leases = store.leases
        self._changed = changed
        self._closed = False
        self._admitting, self._reading = asyncio.Lock(), asyncio.Lock()
        self._leases.listen(self._heard)

    @property
    def sections(self) -> Mapping[str, Worker]:
        return self._generations.current.config.workers

    @property
    def _code(self) -> UserCode:
        return self._generations.current.code

    async def read_offers(self, generation: Generation) -> None:
        """Gives a generation that is not current yet the tools of the sections that it adds."""
        for name in generation.config.workers.keys() - self.pools:
            # These tools are no news. To announce them would wake sessions past `recover`.
            if (tools := await self._records.offered(name)) is not None:
                generation.code.workers.take(name, tools)

    def follow(self, generation: Generation) -> None:
        """Call it just before the generation becomes the current one, with no await between."""
        sections = generation.config.workers
        for name in self.pools.keys() - sections:
            self.pools.pop(name).drain()
            for job in self._jobs.pop(name):
                job.cancel()
        for name, section in sections.items():
            if name not in self.pools:
                self._open(name)
            elif tools := self._code.workers.tools_of(name):
                generation.code.workers.take(name, tools)
            shared, alone = generation.many_tenants, bool(section.alone)
            self.pools[name].follow(section.tokens, shared=shared, alone=alone)

    def _open(self, name: str) -> None:
        pass_on = functools.partial(self._tell, "calls", name)
        pool = self.pools[name] = Pool(name, self._records, self._exchange, pass_on)
        sweep = functools.partial(self._keep_sweeping, name)
        watch = functools.partial(self._watch, name, lambda: self.sections[name].lease)
        jobs = pool.keep_placing, sweep, watch
        self._jobs[name] = [asyncio.create_task(background.supervise(job)) for job in jobs]

    def close(self) -> None:
        """Sends the workers, with the calls that they run, to another node or the next start."""
        self._closed = True
        for job in itertools.chain(*self._jobs.values()):
            job.cancel()
        for pool in self.pools.values():
            pool.close(shutting_down())

    async def admit(self, offer: pb.WorkerOffer, token: str) -> Desk:
        """Gives the worker its lease. It is given new calls once it has joined."""
        name, desk = offer.name, Desk(offer, token, self.sections[offer.name].lease)
        # Offers take turns, or two sections could each find the same name free.
        async with self._admitting:
            await sliced(self._code.check_offer, name, offer.tools)
            await self._records.enrol(offer, desk.id, desk.started_ms, _expiry(desk))
            await self._read_tools(name)
            self._tell("tools", name)
        return desk

    async def dismiss(self, name: str, desk: Desk) -> None:
        """Takes back the offer of a worker that has drained, so that an older one's holds again."""
        await self._records.dismiss(name, desk.id)
        await self._read_tools(name)
        self._tell("tools", name)

    def join(self, name: str, pool: Pool, desk: Desk) -> None:
        if self._closed:
            raise shutting_down()
        # The config may have been reloaded since the worker was let in.
        if self.pools.get(name) is not pool:
            raise section_changed()
        if (tokens := self.sections[name].tokens) and desk.token not in tokens:
            raise section_changed()
        desk.follow(self._code.workers.tools_of(name))
        pool.join(desk)

    async def renew(self, desk: Desk) -> None:
        await self._records.renew(desk.id, _expiry(desk))

    async def _read_tools(self, name: str) -> None:
        # Reads take turns, or an older one could end last and undo a newer.
        async with self._reading:
            tools = await self._records.offered(name)
            if tools is not None and name in self.pools and self._code.workers.take(name, tools):
                for desk in self.pools[name].desks.values():
                    desk.follow(tools)
                self.pools[name].ring()
                self._changed(f"workers.{name}")

    def committed(self, ref: SessionRef, decided: Round, seconds: float) -> None:
        if not decided.worker_calls:
            return
        offered: dict[str, list[str]] = {}
        for _, after in decided.worker_calls.values():
            if after and not after.worker_id:
                offered.setdefault(after.name, []).append(after.tool)
        for wait_id, call in decided.unwanted_worker_calls.items():
            self._cancel(call.name, call.worker_id, ticket_of(ref, wait_id))
        for name in offered.keys() & self.pools:
            self.pools[name].offered(offered[name])

    def _cancel(self, name: str, worker_id: str, ticket: str) -> None:
        desk = self.pools[name].desks.get(worker_id) if name in self.pools else None
        if desk and ticket in desk.tickets:
            desk.cancel(ticket)
        else:
            self._tell("cancel", f"{name} {worker_id} {ticket}")

    def _tell(self, kind: str, details: str) -> None:
        self._leases.tell(f"{kind} {details}")

    def _heard(self, news: str) -> None:
        kind, name, *rest = news.split()
        if (pool := self.pools.get(name)) is None:
            return
        if kind == "calls":
            pool.ring()
        elif kind == "tools":
            pool.spawn(background.supervise(functools.partial(self._read_tools, name)))
        elif desk := pool.desks.get(rest[0]):
            desk.cancel(rest[1])

    async def _keep_sweeping(self, name: str) -> None:
        """Gives up on the workers whose leases have run out, and catches up on lost news."""
        pool = self.pools[name]
        in_touch_since = last = time.monotonic()
        while True:
            lease = self.sections[name].lease
            await asyncio.sleep(lease / BEATS_PER_LEASE)
            # This write comes first, since a store that takes no writes renews no lease either.
            await self._records.forget_expired(real_ms())
            orphaned = await self._records.orphaned(name, real_ms())
            # While this node was down, frozen or without its store, no worker could renew a
            # lease here. So each gets a whole lease to come back.
            if (now := time.monotonic()) > last + lease / 2:
                in_touch_since = now
            if now >= in_touch_since + lease:
                for worker_id in {call.worker_id for call in orphaned}:
                    log.warning("workers.%s: the worker %s was lost with calls", name, worker_id)
                await pool.give_up_on(orphaned)
                await self._records.forget_lost(name)
            await self._read_tools(name)
            last = time.monotonic()


def _expiry(desk: Desk) -> int:
    return real_ms() + round(desk.lease * 1000)
