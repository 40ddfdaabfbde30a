"""The standard health service. Its names tell a draining server from one whose store is down."""

import asyncio
import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health, health_pb2

from sojourn_server.api.service import SERVICE
from sojourn_server.errors import Code, Fault
from sojourn_server.store import Store, StoreError
from sojourn_server.transports.grpc.dispatch import Handle, service
from sojourn_server.transports.grpc.intake import Intake
from sojourn_server.transports.grpc.status import Rpc

ACCEPTING = "accepting"
STORE = "store"
_PROBE_EVERY = 1.0
_SERVICE: Any = health_pb2.DESCRIPTOR.services_by_name["Health"]
# Probes show no token, so they get little room and little time.
_CALLS_PER_CONNECTION = 100
_REQUEST_TIMEOUT = 5


class _Caller:
    """One connection, while it has health calls open."""

    def __init__(self) -> None:
        self.calls = self.failures = 0
        self.reading = asyncio.Lock()


class Health:
    """The empty name and the service's are SERVING when both of the names above are."""

    def __init__(self, store: Store, intake: Intake, max_watches: Callable[[], int]) -> None:
        self._servicer: Any = health.aio.HealthServicer()
        self._intake = intake
        self._watches, self._max_watches = 0, max_watches
        self._callers = weakref.WeakValueDictionary[str, _Caller]()
        self._store = store
        self._parts = {ACCEPTING: True, STORE: True}

    def service(self) -> grpc.GenericRpcHandler:
        served = {"Check": self._check, "List": self._list, "Watch": self._watch}
        return service(_SERVICE, lambda method: self._counted(method, served.get(method.name)))

    def _counted(self, method: MethodDescriptor, serve: Any) -> Handle:
        kind = GetMessageClass(method.input_type)

        async def handle(rpc: Rpc) -> Any:
            if serve is None:
                raise Fault(Code.UNIMPLEMENTED, "UNIMPLEMENTED", "use Check, List or Watch")
            caller = self._callers.setdefault(rpc.peer(), _Caller())
            if caller.calls >= _CALLS_PER_CONNECTION:
                raise _too_many(f"a connection may have {_CALLS_PER_CONNECTION} health calls open")
            caller.calls += 1
            try:
                return await serve(await self._request(rpc, kind, caller), rpc)
            finally:
                caller.calls -= 1

        return handle

    async def _request(self, rpc: Rpc, kind: type[Message], caller: _Caller) -> Any:
        """A connection's requests are read one by one, and none that waits behind a bad one."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_REQUEST_TIMEOUT):
                failures = caller.failures
                async with caller.reading:
                    if caller.failures != failures:
                        raise _too_many("another health call on this connection was refused")
                    try:
                        request = await self._intake.brief(rpc, kind)
                    except Fault:
                        caller.failures += 1
                        raise
                if request:
                    return request
        raise Fault(Code.INVALID_ARGUMENT, "BAD_REQUEST", "the call has no request")

    async def _check(self, request: Any, rpc: Rpc) -> Any:
        return (await self._servicer.Check(request, rpc)).SerializeToString()

    async def _list(self, request: Any, rpc: Rpc) -> Any:
        response: Any = GetMessageClass(_SERVICE.methods_by_name["List"].output_type)()
        for name, status in self._statuses().items():
            response.statuses[name].status = status
        return response.SerializeToString()

    async def _watch(self, request: Any, rpc: Rpc) -> None:
        if self._watches >= self._max_watches():
            raise _too_many("the server has as many watchers of its health as max_streams")
        self._watches += 1
        try:
            await self._servicer.Watch(request, _Encoding(rpc))
        finally:
            self._watches -= 1

    def is_ready(self) -> bool:
        return all(self._parts.values())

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
        for name, status in self._statuses().items():
            await self._servicer.set(name, status)

    def _statuses(self) -> dict[str, int]:
        ready = dict.fromkeys(("", SERVICE.full_name), self.is_ready())
        statuses = health_pb2.HealthCheckResponse
        return {
            name: statuses.SERVING if serving else statuses.NOT_SERVING
            for name, serving in (self._parts | ready).items()
        }


class _Encoding:
    """Stands for a call, for a servicer that writes messages to it."""

    def __init__(self, rpc: Rpc) -> None:
        self._rpc = rpc

    async def write(self, response: Any) -> None:
        await self._rpc.write(response.SerializeToString())


def _too_many(problem: str) -> Fault:
    return Fault(Code.RESOURCE_EXHAUSTED, "STREAM_LIMIT", problem, _PROBE_EVERY)
