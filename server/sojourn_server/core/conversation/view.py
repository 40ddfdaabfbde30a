"""Builds what an end user gets, by copying from a message the fields that the list names.

What an agent opts to show is marked on an event as it is written. So the view needs neither the
state nor the config, and a handoff or a later config never opens what was hidden.
"""

import functools
from typing import Any, TypeVar

from google.protobuf.message import Message

from sojourn import v1 as pb
from sojourn_server.core import views
from sojourn_server.core.authority import Actor
from sojourn_server.core.conversation.shown import PLAIN_REFUSALS, SHOWN, When
from sojourn_server.errors import Code, Fault
from sojourn_server.slices import paced

_M = TypeVar("_M", bound=Message)
_Shape = dict[str, "_Shape"]
"""By field, the parts of it that are named with dots."""

_NO_SESSION = "there is no such session"
_WORDS_BY_REASON = {
    "SESSION_NOT_FOUND": _NO_SESSION,
    "AGENT_NOT_FOUND": "there is no such agent",
    "BLOB_NOT_FOUND": "the session has no such file",
    "GUARD_BLOCKED": "the message or its reply was blocked",
    "REFUSED": "the model declined to answer",
}
_WORDS_BY_CODE: dict[int, str] = {
    Code.PERMISSION_DENIED: "that is not allowed",
    Code.RESOURCE_EXHAUSTED: "a limit has been reached",
    Code.UNAVAILABLE: "the service is not available now: try again later",
}
_OTHER_WORDS = "the request could not be completed"


def shown(message: _M) -> _M:
    _copy(message, view := type(message)(), _shape_of(message))
    return view


def seen_by(actor: Actor, event: pb.Event) -> pb.Event:
    """The whole of an event, as far as this actor may read it."""
    return shown(event) if actor.is_end_user else views.withheld(event)


def refusal(fault: Fault) -> Fault:
    if fault.reason in PLAIN_REFUSALS:
        return fault
    _reword(failure := pb.Failure(code=fault.code, reason=fault.reason))
    return Fault(fault.code, failure.reason, failure.message, fault.retry_delay)


def _reword(failure: pb.Failure) -> None:
    if failure.reason == "SESSION_DELETED":
        # Nothing records whose session it was.
        failure.reason = "SESSION_NOT_FOUND"
    by_code = _WORDS_BY_CODE.get(failure.code, _OTHER_WORDS)
    failure.message = _WORDS_BY_REASON.get(failure.reason, by_code)


def _copy(source: Message, target: Any, shape: _Shape) -> None:
    for field, value in source.ListFields():
        if (inner := shape.get(name := field.name)) is None:
            continue
        if isinstance(value, Message):
            (part := getattr(target, name)).SetInParent()
            _copy(value, part, inner or _shape_of(value))
        elif hasattr(value, "items"):
            _copy_map(value, getattr(target, name), inner)
        elif field.message_type:
            items = getattr(target, name)
            for item in paced(value):
                _copy(item, part := items.add(), inner or _shape_of(item))
                if not part.ListFields():
                    del items[-1]
        elif hasattr(value, "append"):
            getattr(target, name).extend(value)
        else:
            setattr(target, name, value)
    if isinstance(target, pb.Failure) and not target.message:
        _reword(target)


def _copy_map(source: Any, target: Any, inner: _Shape) -> None:
    for key, item in paced(source.items()):
        if isinstance(item, Message):
            _copy(item, target[key], inner or _shape_of(item))
        else:
            target[key] = item


def _shape_of(message: Message) -> _Shape:
    fields = ""
    for entry in SHOWN.get(message.DESCRIPTOR.name, ()):
        if not isinstance(entry, When):
            fields += f" {entry}"
        elif entry.holds(message):
            fields += f" {entry.fields}"
    return _parsed(fields)


@functools.cache
def _parsed(fields: str) -> _Shape:
    shape: _Shape = {}
    for path in fields.split():
        place = shape
        for name in path.split("."):
            place = place.setdefault(name, {})
    return shape
