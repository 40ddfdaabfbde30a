"""The I/O of the blocking and the async client, which is all that differs between them.

The SDK's logic is written once, as coroutines that await nothing but an `IO`. Those of
`BlockingIO` block instead of suspending, so `finish` runs such a coroutine without an event loop.
"""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import inspect
import queue
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import Any, Protocol, TypeVar

import grpc

from sojourn import v1 as pb
from sojourn._endpoint import Endpoint
from sojourn._errors import SojournError, error_for, from_rpc
from sojourn.v1.service_pb2_grpc import SessionServiceStub

R = TypeVar("R")
Cancel = Callable[[], object]
Metadata = tuple[tuple[str, str], ...] | None


class StatusLostError(SojournError):
    """A write met a stream that had ended, and grpc.aio overwrote the status that ended it."""


class StreamingRpc(Protocol):
    """A gRPC call that streams its responses, and may also stream its requests."""

    async def write(self, request: Any) -> None: ...

    async def read(self) -> Any:
        """Returns the next response, or None at the end of the stream."""

    def cancel(self) -> None: ...


class IO(Protocol):
    def __init__(self, endpoint: Endpoint) -> None: ...

    async def unary(
        self, method: str, request: Any, metadata: Metadata, timeout: float | None
    ) -> Any: ...

    def open(self, method: str, request: Any, metadata: Metadata) -> StreamingRpc:
        """Starts a streaming call. Without a request, it streams both ways."""

    async def upload(
        self, requests: Iterator[pb.ImportSessionRequest], metadata: Metadata
    ) -> pb.Session: ...

    async def reconnect(self, seconds: float) -> None:
        """Sleeps while the channel tries to connect again."""

    async def sleep(self, seconds: float) -> None: ...

    async def wait(self, future: concurrent.futures.Future[Any], seconds: float) -> None:
        """Returns when the future is done, or the time is up."""

    def later(self, seconds: float, callback: Callable[[], object]) -> Cancel: ...

    def spawn(self, work: Coroutine[Any, Any, None]) -> Cancel: ...

    async def invoke(self, function: Callable[[], Any]) -> Any:
        """Runs a function, sync or async, that may block."""

    async def close(self) -> None: ...


def finish(work: Awaitable[R]) -> R:
    """Runs a coroutine that never suspends."""
    try:
        next(work.__await__())
    except StopIteration as done:
        result: R = done.value
        return result
    raise AssertionError("a blocking client's coroutine suspended")


class BlockingIO:
    def __init__(self, endpoint: Endpoint) -> None:
        self._channel = endpoint.channel(grpc)
        self._stub = SessionServiceStub(self._channel)

    async def unary(
        self, method: str, request: Any, metadata: Metadata, timeout: float | None
    ) -> Any:
        try:
            return getattr(self._stub, method)(request, timeout=timeout, metadata=metadata)
        except grpc.RpcError as error:
            raise from_rpc(error) from None

    def open(self, method: str, request: Any, metadata: Metadata) -> StreamingRpc:
        outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        requests = iter(outbox.get, None) if request is None else request
        return _BlockingRpc(getattr(self._stub, method)(requests, metadata=metadata), outbox)

    async def upload(
        self, requests: Iterator[pb.ImportSessionRequest], metadata: Metadata
    ) -> pb.Session:
        unreadable: list[Exception] = []

        def guarded() -> Iterator[pb.ImportSessionRequest]:
            try:
                yield from requests
            # The error is saved because gRPC cancels the call without saying why.
            except Exception as error:
                unreadable.append(error)
                raise

        call = self._stub.ImportSession.future(guarded(), metadata=metadata)
        try:
            return call.result().session
        except grpc.RpcError as error:
            raise unreadable[0] if unreadable else from_rpc(error) from None
        finally:
            call.cancel()

    async def reconnect(self, seconds: float) -> None:
        # In older grpcio, a blocking channel keeps connecting only while a call waits on it.
        until = time.monotonic() + seconds
        probe: Any = self._channel.unary_unary("/grpc.health.v1.Health/Check")
        # A channel that has been closed raises ValueError.
        with contextlib.suppress(grpc.RpcError, ValueError):
            probe(b"", timeout=seconds, wait_for_ready=True)
        time.sleep(max(0, until - time.monotonic()))

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def wait(self, future: concurrent.futures.Future[Any], seconds: float) -> None:
        concurrent.futures.wait([future], seconds)

    def later(self, seconds: float, callback: Callable[[], object]) -> Cancel:
        timer = threading.Timer(seconds, callback)
        timer.daemon = True
        timer.start()
        return timer.cancel

    def spawn(self, work: Coroutine[Any, Any, None]) -> Cancel:
        return _in_thread(lambda: finish(work)).cancel

    async def invoke(self, function: Callable[[], Any]) -> Any:
        result = function()
        return asyncio.run(result) if inspect.iscoroutine(result) else result

    async def close(self) -> None:
        self._channel.close()


class _BlockingRpc:
    def __init__(self, call: Any, outbox: queue.SimpleQueue[Any]) -> None:
        self._call = call
        self._outbox = outbox

    async def write(self, request: Any) -> None:
        self._outbox.put(request)

    async def read(self) -> Any:
        try:
            return next(self._call, None)
        except grpc.RpcError as error:
            raise from_rpc(error) from None

    def cancel(self) -> None:
        self._call.cancel()
        self._outbox.put(None)  # This ends the thread in which gRPC reads the outbox.


class AsyncIO:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._loop: asyncio.AbstractEventLoop | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._calls: weakref.WeakSet[_AsyncRpc] = weakref.WeakSet()

    def _method(self, name: str) -> Any:
        # The channel is made on first use, because it belongs to one event loop and a client may be
        # created before that loop runs.
        loop = asyncio.get_running_loop()
        if self._loop is None:
            self._loop = loop
            self._channel = self._endpoint.channel(grpc.aio)
            self._stub = SessionServiceStub(self._channel)
        elif self._loop is not loop:
            raise RuntimeError("an AsyncClient works in one event loop: make another for this one")
        return getattr(self._stub, name)

    async def unary(
        self, method: str, request: Any, metadata: Metadata, timeout: float | None
    ) -> Any:
        return await _outcome(self._method(method)(request, timeout=timeout, metadata=metadata))

    def open(self, method: str, request: Any, metadata: Metadata) -> StreamingRpc:
        call = _AsyncRpc(self._method(method)(request, metadata=metadata))
        self._calls.add(call)
        return call

    async def upload(
        self, requests: Iterator[pb.ImportSessionRequest], metadata: Metadata
    ) -> pb.Session:
        # A blocking channel reads the file outside the event loop. Unlike grpc.aio, it also keeps
        # the status of a refusal that comes before the upload ends.
        blocking = BlockingIO(self._endpoint)
        try:
            uploading = _in_thread(lambda: finish(blocking.upload(requests, metadata)))
            return await asyncio.wrap_future(uploading)
        finally:
            await blocking.close()

    async def reconnect(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def wait(self, future: concurrent.futures.Future[Any], seconds: float) -> None:
        await asyncio.wait([asyncio.wrap_future(future)], timeout=seconds)

    def later(self, seconds: float, callback: Callable[[], object]) -> Cancel:
        return asyncio.get_running_loop().call_later(seconds, callback).cancel

    def spawn(self, work: Coroutine[Any, Any, None]) -> Cancel:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task.cancel

    async def invoke(self, function: Callable[[], Any]) -> Any:
        if inspect.iscoroutinefunction(function):
            return await function()
        result = await asyncio.wrap_future(_in_thread(function))
        return await result if inspect.iscoroutine(result) else result

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        # In older grpcio, closing the channel leaves its calls open.
        for call in list(self._calls):
            call.cancel()
        if self._loop:
            await self._channel.close()


class _AsyncRpc:
    def __init__(self, call: Any) -> None:
        self._call = call
        self._beginning: asyncio.Task[None] | None = None

    async def write(self, request: Any) -> None:
        writing = self._call.write(request)
        if self._beginning is None:
            # grpc.aio never ends a write that waits for a call to begin, if the call is cancelled.
            writing = self._beginning = asyncio.create_task(writing)
        try:
            # InvalidStateError means that the call has ended. The next read says why.
            with contextlib.suppress(asyncio.InvalidStateError):
                await _outcome(writing)
        except SojournError as error:
            if error.code is grpc.StatusCode.INTERNAL and not error.reason:
                raise StatusLostError(error.message) from None
            raise

    async def read(self) -> Any:
        response = await _outcome(self._call.read())
        return None if response is grpc.aio.EOF else response

    def cancel(self) -> None:
        if self._beginning:
            self._beginning.cancel()
        self._call.cancel()


def cancelling() -> bool:
    """Says whether the current task, if there is one, has been asked to stop."""
    try:
        task = asyncio.current_task()
    except RuntimeError:  # No loop runs in this thread.
        return False
    return bool(task and task.cancelling())


async def _outcome(operation: Awaitable[R]) -> R:
    try:
        return await operation
    except grpc.RpcError as error:
        raise from_rpc(error) from None
    except asyncio.CancelledError:
        # When only the call was cancelled, grpc.aio still raises this in the awaiting task.
        if cancelling():
            raise
        raise error_for(grpc.StatusCode.CANCELLED, "the call was cancelled") from None


def _in_thread(function: Callable[[], R]) -> concurrent.futures.Future[R]:
    """Runs a function in its own thread. In a pool, one that hangs would starve the rest."""
    future: concurrent.futures.Future[R] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except StopIteration as error:  # An asyncio future cannot carry StopIteration.
            future.set_exception(RuntimeError(repr(error)))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=[run], daemon=True).start()
    return future
