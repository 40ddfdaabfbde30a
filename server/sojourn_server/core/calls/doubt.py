"""Tells whether a call may repeat one whose outcome is unknown.

A call in doubt is known by its fingerprint. Where its arguments are gone, as after a redaction, it
has the fingerprint of a call with none, and that stands for every call of its tool.
"""

from collections.abc import Collection

from sojourn import v1 as pb
from sojourn_server.core.schemas import fingerprint


def any_call_of(tool: str) -> str:
    return fingerprint(pb.ToolCall(name=tool, arguments_json="{}"))


def about(call: pb.ToolCall, in_doubt: Collection[str]) -> list[str]:
    """Those of the fingerprints that may be this call's."""
    marks = (fingerprint(call), any_call_of(call.name)) if in_doubt else ()
    return [mark for mark in dict.fromkeys(marks) if mark in in_doubt]


def reason(call: pb.ToolCall, in_doubt: Collection[str]) -> str | None:
    if not (marks := about(call, in_doubt)):
        return None
    if fingerprint(call) in marks:
        return f"an identical call of {call.name} may already have taken effect"
    return f"an earlier call of {call.name}, perhaps the same, may already have taken effect"
