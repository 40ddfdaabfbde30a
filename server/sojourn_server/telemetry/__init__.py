"""Logs, metrics and traces. Each is an Observer, and is loaded only where it is configured."""

import contextlib
from collections.abc import AsyncIterator

from sojourn_server.config.telemetry import host_and_port
from sojourn_server.runtime.host import Host


@contextlib.asynccontextmanager
async def observing(host: Host) -> AsyncIterator[str | None]:
    """Gives the HOST:PORT that serves metrics, if one does."""
    settings, observers = host.services.config.telemetry, host.services.observers
    metrics_address = None
    async with contextlib.AsyncExitStack() as stack:
        if settings.log:
            from sojourn_server.telemetry.logs import TurnLog

            observers.append(TurnLog())
        if settings.traces:
            from sojourn_server.telemetry.exporter import exporting

            observers.append(await stack.enter_async_context(exporting(settings)))
        if settings.metrics is not None:
            from sojourn_server.telemetry.metrics import Metrics

            observers.append(metrics := Metrics(host))
            serving = metrics.serving(*host_and_port(settings.metrics))
            metrics_address = await stack.enter_async_context(serving)
        yield metrics_address
