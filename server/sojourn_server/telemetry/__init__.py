"""Logs, metrics and traces. Each is an Observer, and most are loaded only where configured."""

import contextlib
from collections.abc import AsyncIterator, Callable

from sojourn_server.config import Config
from sojourn_server.config.telemetry import host_and_port
from sojourn_server.engine.observers import Observer
from sojourn_server.store import Store
from sojourn_server.telemetry.stops import StopLog


@contextlib.asynccontextmanager
async def observing(
    config: Callable[[], Config], store: Store
) -> AsyncIterator[tuple[list[Observer], str | None]]:
    """Gives the observers, and the HOST:PORT that serves metrics if one does."""
    settings, observers, metrics_address = config().telemetry, list[Observer]([StopLog()]), None
    async with contextlib.AsyncExitStack() as stack:
        if settings.log:
            from sojourn_server.telemetry.logs import TurnLog

            observers.append(TurnLog())
        if settings.traces:
            from sojourn_server.telemetry.exporter import exporting

            observers.append(await stack.enter_async_context(exporting(settings)))
        if settings.metrics is not None:
            from sojourn_server.telemetry.metrics import Metrics

            observers.append(metrics := Metrics(config, store))
            serving = metrics.serving(*host_and_port(settings.metrics))
            metrics_address = await stack.enter_async_context(serving)
        yield observers, metrics_address
