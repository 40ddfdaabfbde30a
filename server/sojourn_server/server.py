"""Runs a server, inside a Python program or as a process of its own."""

import asyncio
import concurrent.futures
import contextlib
import faulthandler
import logging
import sys
import threading
from collections.abc import Callable, Coroutine
from typing import Any, Self, TypeVar

import uvloop

from sojourn import forks
from sojourn import v1 as pb
from sojourn_server import assembly, background, cautions, clock, collector, exits, heap, loading
from sojourn_server.config import Config, Source, files
from sojourn_server.config.origin import Origin
from sojourn_server.errors import ConfigRefused, StartupError
from sojourn_server.providers import Bindings
from sojourn_server.recorder import RecordedExecutor
from sojourn_server.store import Damaged, StoreError

CLOSING_SECONDS = 15
"""How long a signalled server may take beyond `shutdown_grace`, before its process just ends."""

_T = TypeVar("_T")
log = logging.getLogger(__name__)


class Server:
    """A Sojourn server. `async with` runs it on your loop, and `with` on a thread of its own.

    `config` is a TOML file or a mapping of the same shape. Keywords override its keys, and
    functions can stand where a file has "module:name".
    """

    address: str
    """HOST:PORT, once it has started. Listening on port 0 takes a free one."""
    http_address: str | None
    """The same for the HTTP port, where the config asks for it."""
    metrics_address: str | None
    """The HOST:PORT of the metrics, where the config asks for them."""
    providers: Bindings
    """The workflows' checks and evidence, once it has started."""

    _clock: clock.SetClock | None = None

    def __init__(self, config: Config | Source | None = None, **overrides: Any) -> None:
        self._origin, self._stamps = Origin(config, overrides), files.Stamps()
        with files.noting(self._stamps):
            self._first_config = loading.first_config(self._origin)
        self._origin = self._origin.changed_to(None, {})
        self._started: assembly.Started | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        forks.leave_grpc_behind()
        self._running = contextlib.AsyncExitStack()
        self._threaded = contextlib.ExitStack()

    @property
    def config(self) -> Config:
        """The config that it runs, which a reload replaces."""
        return self._started.generations.config() if self._started else self._first_config

    async def start(self) -> None:
        """Raises StartupError, naming the cause, or every fault in what the config names."""
        try:
            async with contextlib.AsyncExitStack() as stack:
                origin = self._started.reloader.origin if self._started else self._origin
                with files.noting(self._stamps), clock.using(self._clock):
                    started = await assembly.start(self.config, origin, self._stamps, stack)
                self._started, self.providers = started, started.providers
                self.address, self.http_address, self.metrics_address = addresses = started[:3]
                self._loop = asyncio.get_running_loop()
                stack.callback(setattr, self, "_loop", None)
                for address in filter(None, addresses):
                    stack.enter_context(forks.unshared_port(int(address.rpartition(":")[2])))
                self._running = stack.pop_all()
        except (StoreError, Damaged) as error:
            raise StartupError(f"cannot start: {error}") from None

    async def stop(self) -> None:
        """Gives running work `shutdown_grace` seconds. The next start goes on from there."""
        with clock.using(self._clock):
            await self._running.aclose()

    async def reload(
        self, config: Config | Source | None = None, **overrides: Any
    ) -> pb.NodeReload:
        """Reads the config again, or takes this one. It can be awaited on any event loop.

        Earlier keywords still hold, unless they are given again. ConfigRefused names every fault,
        and means that nothing has changed. It reaches no other node.
        """
        return _accepted(await asyncio.wrap_future(self._reload_soon(config, overrides)))

    def reload_blocking(
        self, config: Config | Source | None = None, **overrides: Any
    ) -> pb.NodeReload:
        """As `reload`, for a server that runs on another thread than the caller's."""
        with contextlib.suppress(RuntimeError):
            if asyncio.get_running_loop() is self._loop:
                raise TypeError("on the server's own event loop, use `await server.reload()`")
        return _accepted(self._reload_soon(config, overrides).result())

    async def keep_watching(self) -> None:
        """Reloads whenever the config, or a file that it reads, is saved. Cancel it to end it."""
        await asyncio.wrap_future(self._soon(lambda started: started.reloader.keep_watching()))

    def _soon(
        self, work: Callable[[assembly.Started], Coroutine[None, None, _T]]
    ) -> concurrent.futures.Future[_T]:
        if not (self._started and (loop := self._loop)):
            raise RuntimeError("the server is not running")
        with clock.using(self._clock):
            return asyncio.run_coroutine_threadsafe(work(self._started), loop)

    def _reload_soon(
        self, config: Config | Source | None, overrides: dict[str, Any]
    ) -> concurrent.futures.Future[pb.NodeReload]:
        return self._soon(lambda started: started.reloader.reload(config, overrides))

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    def __enter__(self) -> Self:
        started: concurrent.futures.Future[None] = concurrent.futures.Future()
        leave: concurrent.futures.Future[None] = concurrent.futures.Future()

        async def run() -> None:
            try:
                await self.start()
            except BaseException as error:
                started.set_exception(error)
                return
            started.set_result(None)
            await asyncio.wrap_future(leave)
            await self.stop()

        thread = threading.Thread(target=_run, args=(run(),), name="sojourn", daemon=True)
        with contextlib.ExitStack() as stack:
            thread.start()
            stack.callback(thread.join)
            stack.callback(leave.set_result, None)
            started.result()
            self._threaded = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._threaded.close()


def _accepted(answer: pb.NodeReload) -> pb.NodeReload:
    if answer.faults:
        raise ConfigRefused(list(answer.faults))
    return answer


def serve(server: Server, *, watch: bool = False) -> None:
    """Runs a server in this process until SIGTERM or SIGINT. SIGHUP reloads its config."""

    async def run() -> None:
        signalled, hung_up = asyncio.Event(), asyncio.Event()
        loop = asyncio.get_running_loop()

        def stop(*_: object) -> None:
            seconds = server.config.shutdown_grace + CLOSING_SECONDS
            exits.within(seconds, 1, "the server has not stopped")
            with contextlib.suppress(RuntimeError):  # The loop has closed already.
                loop.call_soon_threadsafe(signalled.set)

        def hang_up(*_: object) -> None:
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(hung_up.set)

        async def reload_on_hang_up() -> None:
            while await hung_up.wait():
                hung_up.clear()
                with contextlib.suppress(ConfigRefused):  # Its faults are in the log.
                    await server.reload()

        # Unlike the loop's own handlers, these also run while users' code blocks the loop.
        forks.on_stop_signals(stop)
        forks.on_hang_up(hang_up)
        # The server keeps the dump of a fatal signal for itself, and logs it at its next start.
        faulthandler.disable()
        async with server:
            collector.tune()
            # Beside a busy thread, the loop waits this long for the GIL in each of its passes,
            # and so does SQLite's thread after each statement beside a busy loop.
            sys.setswitchinterval(0.0001)
            for caution in cautions.of_config(server.config):
                log.warning("%s", caution)
            watching = [server.keep_watching] if watch else []
            async with background.running(reload_on_hang_up, collector.keep_young_few, *watching):
                print(f"Sojourn is listening on {server.address}", flush=True)
                if address := server.http_address:
                    scheme = "https" if server.config.tls else "http"
                    print(f"Its HTTP port is at {scheme}://{address}", flush=True)
                await signalled.wait()

    heap.reuse_large_blocks()
    _run(run())


def _run(main: Coroutine[None, None, None]) -> None:
    """As asyncio.run, but users' code can neither end the loop nor keep it from ending."""
    with contextlib.closing(uvloop.new_event_loop()) as loop:
        loop.set_default_executor(RecordedExecutor(thread_name_prefix="asyncio"))
        task = loop.create_task(main)
        while not task.done():
            # A task that a tool has spawned can raise SystemExit.
            with contextlib.suppress(SystemExit):
                loop.run_until_complete(task)
        if left := asyncio.all_tasks(loop):
            for other in left:
                other.cancel()
            loop.run_until_complete(asyncio.wait(left, timeout=1))
        task.result()
