"""How an event lies in its row. Most bodies are just the event's bytes.

Two kinds begin with a byte that no message can begin with:

- A *pointer* names the blob that holds a large body.
- An *echo* is the end of a turn without its text, because the reply just before it has the same.
"""

import math
import secrets
from collections.abc import Sequence

from sojourn import v1 as pb
from sojourn_server.slices import pause
from sojourn_server.store.rows import KINDS

EVENT_BLOB_PREFIX = "event/"
_POINTER, _ECHO = b"\0", b"\1"


def of_reply(column: str) -> str:
    """SQL for a column of the reply `r` just before the row `e`, if `e` is a turn's end."""
    return f"""CASE WHEN e.kind = {KINDS["turn_finished"]} THEN (SELECT {column} FROM events r
        WHERE r.session = e.session AND r.seq = e.seq - 1
        AND r.kind + 0 = {KINDS["assistant_message"]}) END"""


def bodies_of(events: Sequence[pb.Event], start: int = 0, most: float = math.inf) -> list[bytes]:
    """Begins at the index `start`, and stops at the event that passes `most` bytes."""
    bodies = []
    for index in range(start, len(events)):
        event, mark = events[index], b""
        if index and event.HasField("turn_finished") and _repeats(event, events[index - 1]):
            event, mark = _without_text(event), _ECHO
        # An import must get the bytes that its original has, also where an event holds a map.
        bodies.append(body := mark + event.SerializeToString(deterministic=True))
        if (most := most - len(body)) < 0:
            break
        pause()
    return bodies


def _repeats(end: pb.Event, before: pb.Event) -> bool:
    text = before.assistant_message.text
    return bool(text) and text == end.turn_finished.result.text


def _without_text(end: pb.Event) -> pb.Event:
    (bare := pb.Event()).CopyFrom(end)
    bare.turn_finished.result.text = ""
    return bare


def is_echo(body: bytes) -> bool:
    return body.startswith(_ECHO)


def event_of(body: bytes, before: pb.Event | None) -> pb.Event:
    """The body is no pointer. Only an echo needs the event `before` it."""
    if not body.startswith(_ECHO):
        return pb.Event.FromString(body)
    assert before is not None, "an echo of nothing"
    end = pb.Event.FromString(body[1:])
    end.turn_finished.result.text = before.assistant_message.text
    return end


def new_pointer() -> tuple[str, bytes]:
    """An id for a large event's blob, which no client can guess, and the body that names it."""
    blob_id = EVENT_BLOB_PREFIX + secrets.token_hex(16)
    return blob_id, _POINTER + blob_id.encode()


def pointed_to(body: bytes) -> str | None:
    return body[1:].decode() if body.startswith(_POINTER) else None
