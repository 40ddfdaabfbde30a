"""Runs a server, inside a Python program or as a process of its own."""

import asyncio
import concurrent.futures
import contextlib
import faulthandler
import gc
import logging
import os
import sys
import threading
from collections.abc import Coroutine
from typing import Any, Self

import uvloop

from sojourn import forks
from sojourn_server import assembly, exits
from sojourn_server.config import Config, Source, load, provider_of
from sojourn_server.errors import StartupError
from sojourn_server.providers import Bindings
from sojourn_server.recorder import RecordedExecutor
from sojourn_server.store import Damaged, StoreError

CLOSING_SECONDS = 15
"""How long a signalled server may take beyond `shutdown_grace`, before its process just ends."""

log = logging.getLogger(__name__)


class Server:
    """A Sojourn server. `async with` runs it on your loop, and `with` on a thread of its own.

    `config` is a TOML file or a mapping of the same shape. Keywords override its keys, and
    functions can stand where a file has "module:name".
    """

    address: str
    """HOST:PORT, once it has started. Listening on port 0 takes a free one."""
    metrics_address: str | None
    """The HOST:PORT of the metrics, where the config asks for them."""
    providers: Bindings
    """The workflows' checks and evidence, once it has started."""

    def __init__(self, config: Config | Source | None = None, **overrides: Any) -> None:
        self.config = config if isinstance(config, Config) else load(config, **overrides)
        forks.leave_grpc_behind()
        self._running = contextlib.AsyncExitStack()
        self._threaded = contextlib.ExitStack()

    async def start(self) -> None:
        """Raises StartupError, naming the cause."""
        try:
            async with contextlib.AsyncExitStack() as stack:
                started = await assembly.start(self.config, stack)
                self.address, self.metrics_address, self.providers, *_ = started
                for address in filter(None, (self.address, self.metrics_address)):
                    stack.enter_context(forks.unshared_port(int(address.rpartition(":")[2])))
                self._running = stack.pop_all()
        except (StoreError, Damaged) as error:
            raise StartupError(f"cannot start: {error}") from None

    async def stop(self) -> None:
        """Gives running work `shutdown_grace` seconds. The next start goes on from there."""
        await self._running.aclose()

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


def serve(config: Config) -> None:
    """Runs a server in this process until SIGTERM or SIGINT."""

    async def run() -> None:
        signalled = asyncio.Event()
        loop = asyncio.get_running_loop()

        def stop(*_: object) -> None:
            exits.within(config.shutdown_grace + CLOSING_SECONDS, 1, "the server has not stopped")
            with contextlib.suppress(RuntimeError):  # The loop has closed already.
                loop.call_soon_threadsafe(signalled.set)

        # Unlike the loop's own handlers, these also run while users' code blocks the loop.
        forks.on_stop_signals(stop)
        # The server keeps the dump of a fatal signal for itself, and logs it at its next start.
        faulthandler.disable()
        async with Server(config) as server:
            # What is loaded by now stays, so the collector need not walk it again and again.
            gc.freeze()
            # The young generations stay small, since a collection of one holds the loop.
            gc.set_threshold(10_000, 1, 100)
            # Beside a busy thread, the loop waits this long for the GIL in each of its passes,
            # and so does SQLite's thread after each statement beside a busy loop.
            sys.setswitchinterval(0.0001)
            _warn_of_missing_keys(config)
            print(f"Sojourn is listening on {server.address}", flush=True)
            await signalled.wait()

    _run(run())


def _warn_of_missing_keys(config: Config) -> None:
    for name in sorted({provider_of(agent.model) for agent in config.agents.values()}):
        provider = config.providers[name]
        if provider.api_key or provider.in_cloud:
            continue
        if (variable := provider.api_key_env) and not os.environ.get(variable):
            log.warning(
                "%s is not set, so turns that use the provider %s will fail", variable, name
            )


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
