"""Sends spans by OTLP over HTTP, as the standard OTEL_* variables say."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator

from sojourn_server.config.telemetry import Telemetry
from sojourn_server.errors import StartupError

try:
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import SERVICE_NAME, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

    from sojourn_server.telemetry.traces import Traces
except ModuleNotFoundError:
    raise StartupError('traces need an extra: pip install ".[traces]"') from None

_PROTOCOL = "http/protobuf"
_TRIAL_TIMEOUT = 5


@contextlib.asynccontextmanager
async def exporting(settings: Telemetry) -> AsyncIterator[Traces]:
    """The provider is not made the global one, which belongs to a program that embeds Sojourn."""
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get(
        "OTEL_EXPORTER_OTLP_PROTOCOL"
    )
    if protocol and protocol != _PROTOCOL:
        raise StartupError(f"the OTLP protocol must be {_PROTOCOL}, not {protocol!r}")
    try:
        provider = TracerProvider(resource=_resource(), shutdown_on_exit=False)
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    except ValueError as error:
        raise StartupError(f"an OTEL_* variable cannot be used: {error}") from None
    try:
        yield Traces(provider.get_tracer("sojourn"), content=settings.trace_content)
    finally:
        await asyncio.to_thread(provider.shutdown)


async def try_collector() -> None:
    """Sends a batch with no spans. Raises StartupError unless the collector takes it."""
    exporter: SpanExporter = OTLPSpanExporter(timeout=_TRIAL_TIMEOUT)
    try:
        if await asyncio.to_thread(exporter.export, ()) is not SpanExportResult.SUCCESS:
            raise StartupError("the collector takes no spans: see OTEL_EXPORTER_OTLP_ENDPOINT")
    finally:
        exporter.shutdown()


def _resource() -> Resource:
    resource = Resource.create()
    if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
        return resource.merge(Resource({SERVICE_NAME: "sojourn"}))
    return resource
