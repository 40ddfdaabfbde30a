"""Writes a request's JSON with its long parts in pieces, since it can take tens of megabytes."""

import base64
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from sojourn_server.config.credentials import Credential
from sojourn_server.slices import PIECE_SIZE, in_pieces, paced

Body = bytes | bytearray

# JSON holds no bare NUL, so one can keep the place of a long part.
_PLACE = b"\0"


class Base64:
    """Stands for a JSON string of these bytes in base64, after a prefix."""

    def __init__(self, data: bytes, prefix: str = "") -> None:
        self.data = data
        self.prefix = prefix

    def pieces(self) -> Iterator[bytes]:
        yield msgspec.json.encode(self.prefix)[:-1]
        yield from map(base64.b64encode, in_pieces(self.data))
        yield b'"'


class Long:
    """Stands for a long text, or for much JSON that is written already."""

    def __init__(self, value: str | msgspec.Raw) -> None:
        self.value = value

    def pieces(self) -> Iterator[bytes | memoryview]:
        if isinstance(self.value, str):
            yield b'"'
            yield from (msgspec.json.encode(piece)[1:-1] for piece in in_pieces(self.value))
            yield b'"'
        else:
            yield from views_of(self.value)


def views_of(data: Body | msgspec.Raw) -> Iterator[memoryview]:
    view = memoryview(data)
    return (view[at : at + PIECE_SIZE] for at in paced(range(0, len(view), PIECE_SIZE)))


def with_long_texts(value: Any) -> Any:
    """The value with each long text marked as one."""
    if type(value) is str:
        return Long(value) if len(value) > PIECE_SIZE else value
    if type(value) is dict:
        return {key: with_long_texts(item) for key, item in value.items()}
    return [with_long_texts(item) for item in paced(value)] if type(value) is list else value


def with_long_items(items: list[msgspec.Raw]) -> Sequence[msgspec.Raw | Long]:
    return list(map(Long, items)) if sum(map(len, items)) > PIECE_SIZE else items


def written(value: Any) -> Body:
    """JSON for a value that may hold `Base64` and `Long` parts, and credentials."""
    parts: list[Base64 | Long] = []

    def keep_place(part: Base64 | Long | Credential) -> object:
        if isinstance(part, Credential):
            return part.value
        parts.append(part)
        return msgspec.Raw(_PLACE)

    frame = msgspec.json.encode(value, enc_hook=keep_place)
    if not parts:
        return frame
    *stretches, last = frame.split(_PLACE)
    body = bytearray()
    for stretch, part in zip(stretches, parts, strict=True):
        body += stretch
        for piece in part.pieces():
            body += piece
    body += last
    return body
