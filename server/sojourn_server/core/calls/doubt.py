"""Tells whether a call may repeat one whose outcome is unknown.

A call in doubt is known by its mark: its tool's name, a space, and its fingerprint. The name alone
stands for every call of that tool. That is all that is kept where the arguments are gone, and all
that another session is told, since a fingerprint there would outlast a redaction.
"""

from collections.abc import Collection, Iterable

from sojourn import v1 as pb
from sojourn_server.core.schemas import fingerprint


def mark_of(call: pb.ToolCall) -> str:
    return call.name if call.arguments_json in ("", "{}") else _exact(call)


def _exact(call: pb.ToolCall) -> str:
    return f"{call.name} {fingerprint(call)}"


def tools_of(marks: Iterable[str], but: Collection[str] = ()) -> list[str]:
    return sorted({mark.partition(" ")[0] for mark in marks}.difference(but))


def reason(call: pb.ToolCall, in_doubt: Collection[str]) -> str | None:
    if mark_of(call) in in_doubt or _exact(call) in in_doubt:
        return f"an identical call of {call.name} may already have taken effect"
    if call.name in in_doubt:
        return f"an earlier call of {call.name}, perhaps the same, may already have taken effect"
    return None
