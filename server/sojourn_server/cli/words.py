"""The schema's messages in words."""

import datetime
from collections.abc import Iterable
from typing import Any

import grpc
from google.protobuf.timestamp_pb2 import Timestamp

from sojourn import enum_word
from sojourn import v1 as pb
from sojourn_server.cli.output import brief, exact


def words(enum: Any) -> dict[str, Any]:
    return {enum_word(enum, number): number for number in enum.values() if number}


def when(time: Timestamp) -> str:
    """Formats a time in the local zone. An unset time gives an empty string."""
    if not time.ByteSize():
        return ""
    return f"{time.ToDatetime(datetime.UTC).astimezone():%Y-%m-%d %H:%M:%S}"


def tokens(usage: pb.Usage) -> str:
    read = _parts(
        {"cached": usage.cached_input_tokens, "written to cache": usage.cache_write_tokens}
    )
    wrote = _parts({"reasoning": usage.reasoning_tokens})
    counts = f"{usage.input_tokens:,} in{read}, {usage.output_tokens:,} out{wrote}"
    counts += f", {usage.estimated_tokens:,} of them estimated" if usage.estimated_tokens else ""
    return f"{counts}, {money(usage)}" if usage.priced_tokens or usage.cost_nanos else counts


def money(usage: pb.Usage) -> str:
    if usage.priced_tokens >= usage.input_tokens + usage.output_tokens:
        return f"${usage.cost_nanos / 1e9:,.4f}"
    has_part = usage.priced_tokens or usage.cost_nanos
    return f"at least ${usage.cost_nanos / 1e9:,.4f}" if has_part else "unknown"


def _parts(counts: dict[str, int]) -> str:
    parts = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
    return parts and f" ({parts})"


def call_text(call: pb.ToolCall) -> str:
    return f"{call.name} {call.arguments_json}"


def call_of(wait: pb.Wait) -> pb.ToolCall:
    """Returns the call that a wait holds up. It is empty where there is none."""
    call: pb.ToolCall = getattr(
        getattr(wait, wait.WhichOneof("kind") or "review"), "call", pb.ToolCall()
    )
    return call


def awaits_worker(wait: pb.Wait) -> bool:
    return wait.HasField("worker") and not wait.worker.worker_id


def worker_text(wait: pb.WorkerWait) -> str:
    return exact(f"{wait.call.name} waits for a free worker of {wait.name}.")


def progress_text(progress: pb.ToolProgress) -> str:
    count = f"{progress.done:,.10g}" if progress.HasField("done") else ""
    if count and progress.HasField("total"):
        count += f" of {progress.total:,.10g}"
    message = brief(progress.message)
    return f"{message} ({count})" if message and count else message or count or "at work"


def with_request_id(message: str, request_id: str) -> str:
    return f"{message} (provider request id: {exact(request_id)})" if request_id else message


def failure_text(failure: pb.Failure) -> str:
    return with_request_id(failure.message, failure.provider_request_id)


def outage_text(outage: pb.OutageWait) -> str:
    """Says in one line which provider is out, how long the turn will wait for it, and why."""
    if not outage.model:
        # An end user is told no more than this.
        return "The model is not answering. Waiting."
    state = "busy" if outage.failure.reason == "PROVIDER_RATE_LIMITED" else "down"
    what = f"The provider of {exact(outage.model)} is {state}"
    if state == "down" and outage.failure.code == grpc.StatusCode.RESOURCE_EXHAUSTED.value[0]:
        what = "A limit of the server holds the turn back"
    limit = when(outage.give_up_time)
    patience = f"until {limit}" if limit else "for as long as it takes"
    return f"{what}. Waiting {patience}. Cause: {brief(outage.failure.message, 300)}"


def outage_among(waits: Iterable[pb.Wait]) -> pb.Wait | None:
    return next((wait for wait in waits if wait.HasField("outage")), None)


def outage_facts(waits: Iterable[pb.Wait]) -> dict[str, str]:
    if not (wait := outage_among(waits)):
        return {}
    return {"outage": outage_text(wait.outage), "next try": when(wait.expire_time)}


def source_lines(sources: Iterable[pb.Source]) -> list[str]:
    """Names each source once, however many passages cite it."""
    names = (f"{brief(each.title or each.quote)} {exact(each.url)}".strip() for each in sources)
    return [f"Source: {name}" for name in dict.fromkeys(names) if name]


def awaited(plan: pb.Plan, standing_key: str = "") -> str:
    """Says what will start a loop's next iteration."""
    signals = [f"the signal {key}" for key in dict.fromkeys((plan.signal_key, standing_key)) if key]
    return " or ".join(filter(None, (when(plan.due_time), *signals)))
