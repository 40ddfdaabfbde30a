"""The standard health service. Its names tell a draining server from one whose store is down."""

import asyncio
import contextlib

from grpc_health.v1 import health, health_pb2

from sojourn_server.api.service import SERVICE
from sojourn_server.store import Store, StoreError

ACCEPTING = "accepting"
STORE = "store"
_PROBE_EVERY = 1.0


class Health:
    """The empty name and the service's are SERVING when both of the names above are."""

    def __init__(self, store: Store) -> None:
        self.servicer = health.aio.HealthServicer()
        self._store = store
        self._parts = {ACCEPTING: True, STORE: True}

    async def report_accepting(self, accepting: bool) -> None:
        await self._report(ACCEPTING, accepting)

    async def watch_store(self) -> None:
        while True:
            await asyncio.sleep(_PROBE_EVERY)
            works = False
            with contextlib.suppress(StoreError, TimeoutError):
                async with asyncio.timeout(5 * _PROBE_EVERY):
                    await self._store.probe()
                works = True
            if works != self._parts[STORE]:
                await self._report(STORE, works)

    async def _report(self, part: str, well: bool) -> None:
        self._parts[part] = well
        ready = dict.fromkeys(("", SERVICE.full_name), all(self._parts.values()))
        statuses = health_pb2.HealthCheckResponse
        for name, serving in (self._parts | ready).items():
            await self.servicer.set(name, statuses.SERVING if serving else statuses.NOT_SERVING)
