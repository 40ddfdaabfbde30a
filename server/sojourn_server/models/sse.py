"""Splits a server-sent event stream, read in any pieces, into the data of its events."""

import codecs

import msgspec

from sojourn_server.models.output import MAX_REPLY_CHARACTERS, too_large

# The last event of a Responses stream repeats the whole reply, so an event can be this large.
MAX_EVENT_BYTES = 2 * MAX_REPLY_CHARACTERS
_CR, _LF = b"\r\n"  # These are integers, which are much quicker to search for than bytes.


class EventSplitter:
    def __init__(self) -> None:
        self._unfinished = bytearray()
        self._after_cr = False

    def feed(self, chunk: bytes) -> list[bytes]:
        if self._after_cr or _CR in chunk:
            rest = chunk.removeprefix(b"\n") if self._after_cr else chunk
            self._after_cr = chunk.endswith(b"\r")
            chunk = rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if unfinished := self._unfinished:
            seam = len(unfinished) - 1
            unfinished += chunk
            if len(unfinished) > MAX_EVENT_BYTES:
                raise too_large()
            if (end := unfinished.find(b"\n\n", seam)) < 0:
                return []
            # The first event may be very large, and is not searched again.
            with memoryview(unfinished) as view:
                events = [bytes(view[:end]), *bytes(view[end + 2 :]).split(b"\n\n")]
            unfinished.clear()
        else:
            events = chunk.split(b"\n\n")
        unfinished += events.pop()
        found = []
        for event in events:
            plain = event[:7] == b"data: {" and _LF not in event
            if data := event[6:] if plain else _data(event):
                found.append(data)
        return found


def _data(event: bytes) -> bytes:
    lines = []
    failed = False
    for line in event.removeprefix(codecs.BOM_UTF8).split(b"\n"):
        field, _, value = line.partition(b":")
        if field == b"data":
            lines.append(value)
        elif field == b"event":
            failed = value.strip() == b"error"
        elif field == b"error":  # Some versions of llama.cpp report a failure in this field.
            lines, failed = [value], True
            break
    data = b"\n".join(lines).strip()
    if failed and not data.startswith((b"{", b"[", b'"')):
        data = msgspec.json.encode(data.decode(errors="replace") or "error")
    # An error event's data need not say that it is an error, so it is wrapped as one.
    return b'{"error":%b}' % data if failed else data
