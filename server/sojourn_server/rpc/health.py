"""The standard health service. Its names tell a draining server from one whose store is down."""

import asyncio
import contextlib

from grpc_health.v1 import health, health_pb2

from sojourn_server.store import Store, StoreError

ACCEPTING = "accepting"
STORE = "store"
_PROBE_EVERY = 1.0


class Health:
    """The empty name and the service's are SERVING when both of the names above are."""

    def __init__(self, store: Store, service_name: str) -> None:
        self.servicer = health.aio.HealthServicer()
        self._store = store
        self._service_name = service_name
        self._parts = {ACCEPTING: True, STORE: True}
        self._task: asyncio.Task[None] | None = None

    async def start(self) -> None:
        await self._report(ACCEPTING, True)
        self._task = asyncio.create_task(self._watch_store())

    async def report_draining(self) -> None:
        await self._report(ACCEPTING, False)

    def stop(self) -> None:
        if self._task is not None:
            self._task.cancel()

    async def _watch_store(self) -> None:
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
        ready = dict.fromkeys(("", self._service_name), all(self._parts.values()))
        statuses = health_pb2.HealthCheckResponse
        for name, serving in (self._parts | ready).items():
            await self.servicer.set(name, statuses.SERVING if serving else statuses.NOT_SERVING)
