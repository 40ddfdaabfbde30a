"""Erases everything of one owner or one label."""

import asyncio
import itertools

from sojourn import v1 as pb
from sojourn_server.effects.scene import Deliverer
from sojourn_server.engine.deletion import Eraser
from sojourn_server.errors import Code, Fault
from sojourn_server.store import SessionRef, Store, StoreError
from sojourn_server.store.census import scope_of
from sojourn_server.store.journal import LAST
from sojourn_server.store.leases import Elsewhere

MAX_NAMED = 1000
_BATCH = 100
_AT_ONCE = 16
_PASSES = 5


class Purger:
    """Each step can be repeated, and the selector finds whatever a crash has left."""

    def __init__(self, store: Store, eraser: Eraser, deliver: Deliverer) -> None:
        self._store = store
        self._census = store.census
        self._eraser = eraser
        self._deliver = deliver
        self._running: dict[tuple[str, bytes], asyncio.Task[pb.EraseResponse]] = {}

    async def purge(self, tenant: str, wanted: pb.EraseRequest) -> pb.EraseResponse:
        """A second call joins the erasure under way, so neither may be cancelled."""
        if wanted.dry_run:
            await self._count(tenant, wanted, found := pb.EraseResponse())
            return found
        name = tenant, wanted.SerializeToString(deterministic=True)
        if (running := self._running.get(name)) is None:
            running = self._running[name] = asyncio.create_task(self._purge(tenant, wanted))
            running.add_done_callback(lambda _: self._running.pop(name))
        return await running

    async def _count(
        self, tenant: str, wanted: pb.EraseRequest, found: pb.EraseResponse
    ) -> set[int]:
        """Adds to `found`, and gives the starts of the sessions."""
        found.memories += await self._census.memories(tenant, wanted)
        seen = set[int]()
        async for refs in self._census.sessions(tenant, wanted, LAST):
            found.sessions += len(refs)
            found.session_ids.extend(ref.id for ref in refs[: MAX_NAMED - len(found.session_ids)])
            seen |= (starts := await self._census.starts(refs) - seen)
            if starts and not wanted.owner:
                forks = await self._census.relabelled(tenant, wanted.label, list(starts))
                found.kept_session_ids.extend(forks[: MAX_NAMED - len(found.kept_session_ids)])
        return seen

    async def _purge(self, tenant: str, wanted: pb.EraseRequest) -> pb.EraseResponse:
        store, erased = self._store, pb.EraseResponse()
        async with store.sweeper.scrubbing(store.directory.new_key(), tenant):
            # A session may be forked or created while the others go.
            for passes in itertools.count():
                counted = erased.sessions + erased.memories
                starts = await self._count(tenant, wanted, erased)
                if passes and erased.sessions + erased.memories == counted:
                    break
                if passes == _PASSES:
                    message = "sessions or memories are still being added: stop that, and try again"
                    raise Fault(Code.ABORTED, "SESSION_CHANGED", message)
                await self._erase(tenant, wanted)
                await self._census.wait_for_copies(tenant, starts)
            # Whatever else holds an owner's name lets go of it here, before the scrub.
            if wanted.owner:
                await store.ledger.forget_owner(tenant, wanted.owner)
            else:
                await store.ledger.forget_label(tenant, wanted.label.key, wanted.label.value)
            await store.sweeper.catch_up()
        return erased

    async def _erase(self, tenant: str, wanted: pb.EraseRequest) -> None:
        store, before = self._store, await self._census.next_key()
        # A child goes with its parent, which a crash must not leave waiting for it.
        for topmost in (True, False):
            async for refs in self._census.sessions(tenant, wanted, before, topmost=topmost):
                for start in range(0, len(refs), _BATCH):
                    await self._remove_all(tenant, refs[start : start + _BATCH], topmost=topmost)
        await store.authors.erase(tenant, wanted)
        await store.memories.erase(tenant, scope_of(wanted))

    async def _remove_all(self, tenant: str, refs: list[SessionRef], *, topmost: bool) -> None:
        try:
            asleep = await self._eraser.remove_asleep(refs) if topmost else []
        except StoreError:
            # The commit may have landed. The sweeper leaves alone what is not staged.
            self._store.sweeper.later(ref.key for ref in refs)
            raise
        waiting, keys = (ref for ref in refs if ref not in asleep), [ref.key for ref in asleep]

        async def work() -> None:
            for ref in waiting:
                await self._remove(ref, keys)

        workers = (work() for _ in range(_AT_ONCE))
        failures = await asyncio.gather(*workers, return_exceptions=True)
        await self._store.sweeper.sweep_all(tenant, keys)
        for failure in filter(None, failures):
            raise failure

    async def _remove(self, ref: SessionRef, keys: list[int]) -> None:
        try:
            try:
                keys.append(await self._eraser.remove(*ref.name, by_parent=True))
            except Elsewhere:
                order = pb.DeliverRequest(tenant=ref.tenant, session_id=ref.id, delete=True)
                await self._deliver(order)
        except Fault as fault:
            if fault.code != Code.NOT_FOUND:
                raise
