"""Shortens a message until it can be sent. Ids and names stay whole, so they still work."""

from typing import Any

from google.protobuf.message import Message

from sojourn_server.slices import paced, pause

MAX_MESSAGE_BYTES = 1024 * 1024
# No name is longer, and no id of a wait that is shown for a deep descendant.
_KEPT_CHARS = 256

# A string with its place: a message and a field's name, or a list and an index.
_Text = tuple[Any, str | int, bytes]


def clip(message: Message, most: int = MAX_MESSAGE_BYTES) -> bool:
    """Cuts its longest strings, and if that is not enough its longest lists. Says if it had to."""
    pause()
    if message.ByteSize() <= most:
        return False
    pause()
    texts: list[_Text] = []
    lists: list[Any] = []
    _gather(message, most, texts, lists)
    longest = most
    while texts and longest and (longest == most or message.ByteSize() > most):
        longest //= 2
        for holder, place, data in paced(texts):
            if len(data) > longest:
                _cut(holder, place, data, longest)
    while lists and message.ByteSize() > most and (longest := max(map(len, lists))):
        for items in paced(lists):
            del items[longest * 3 // 4 :]
    return True


def _cut(holder: Any, place: str | int, data: bytes, longest: int) -> None:
    kept = data[: _KEPT_CHARS * 4].decode(errors="ignore")[:_KEPT_CHARS]
    text = max(data[:longest].decode(errors="ignore"), kept, key=len)
    if isinstance(place, int):
        holder[place] = text
    else:
        setattr(holder, place, text)


def _gather(message: Message, most: int, texts: list[_Text], lists: list[Any]) -> None:
    for field, value in message.ListFields():
        values: Any = [(field.name, value)]
        holder: Any = message
        if hasattr(value, "items"):
            # A map of strings holds labels, which are few and short.
            values = [(key, item) for key, item in value.items() if isinstance(item, Message)]
        elif hasattr(value, "append"):
            lists.append(holder := value)
            values = enumerate(value)
        for place, item in paced(values):
            if isinstance(item, Message):
                _gather(item, most, texts, lists)
            elif isinstance(item, str) and len(item) > _KEPT_CHARS:
                texts.append((holder, place, item[:most].encode()))
