"""Writes a request's JSON in pieces, since most of it is written already, and it can be huge."""

import base64
import zlib
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any

import msgspec

from sojourn_server.config.credentials import Credential
from sojourn_server.slices import PIECE_SIZE, in_pieces, paced

# JSON holds no bare NUL, so one can keep the place of a long part.
_PLACE = b"\0"
_RAW_PLACE = msgspec.Raw(_PLACE)
# A shorter piece is cheaper to copy than to write or to sum by itself.
_LONG_BYTES = 32 * 1024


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

    def pieces(self) -> Iterator[bytes]:
        if isinstance(self.value, str):
            return iter([b'"', *escaped(self.value), b'"'])
        return map(bytes, _views_of(self.value))


class Encoded:
    """JSON that goes into many requests, so that none of them writes it or sums it again.

    It may be several items of an array, or part of a string.
    """

    __slots__ = ("pieces", "size", "summed")

    def __init__(self, pieces: list[bytes], earlier: "Encoded | None" = None) -> None:
        """If it begins with the pieces of `earlier`, it goes on from that one's checksum."""
        self.pieces = pieces
        self.size = sum(map(len, pieces))
        # The checksum before it, a number of its pieces, and the checksum after those.
        self.summed = 0, 0, 0
        if earlier and pieces[: len(earlier.pieces)] == earlier.pieces:
            self.summed = earlier.summed

    def checksum(self, before: int) -> int:
        known, count, after = self.summed
        if known != before:
            count, after = 0, before
        if count < len(self.pieces):
            for stretch in paced(_stretches(self.pieces[count:])):
                for piece in stretch:
                    after = zlib.crc32(piece, after)
            self.summed = before, len(self.pieces), after
        return after


class Run:
    """Stands for JSON that is these parts, one after another."""

    def __init__(self, *parts: bytes | Encoded) -> None:
        self.parts = parts


class Body:
    """A request's bytes. Its long pieces go to the socket without being copied."""

    __slots__ = ("_parts", "_size", "pieces")

    def __init__(self, parts: Sequence[bytes | Encoded] = ()) -> None:
        self._parts = parts
        self.pieces: list[bytes] = []
        self._size = 0
        for part in parts:
            if isinstance(part, bytes):
                self.pieces.append(part)
                self._size += len(part)
            else:
                self.pieces += part.pieces
                self._size += part.size

    def __len__(self) -> int:
        return self._size

    def __bytes__(self) -> bytes:
        return b"".join(self.pieces)

    def joined(self) -> bytes | bytearray:
        """The whole, with pauses while a large one is copied."""
        if self._size <= PIECE_SIZE:
            return bytes(self)
        whole = bytearray()
        for stretch in paced(self.stretches()):
            for piece in stretch:
                whole += piece
        return whole

    def stretches(self) -> Iterator[list[bytes]]:
        """Its bytes in order, about a millisecond's work at a time."""
        return _stretches(self.pieces)

    def checksum(self) -> int:
        """Its CRC-32."""
        crc = 0
        for part in paced(self._parts) if self._size > PIECE_SIZE else self._parts:
            crc = zlib.crc32(part, crc) if isinstance(part, bytes) else part.checksum(crc)
        return crc


def _stretches(pieces: Sequence[bytes]) -> Iterator[list[bytes]]:
    """Groups the pieces, and cuts those that are far too long."""
    if sum(map(len, pieces)) <= PIECE_SIZE:
        yield _with_short_joined(pieces)
        return
    group: list[bytes] = []
    size = 0
    for piece in pieces:
        if group and size + len(piece) > PIECE_SIZE:
            yield _with_short_joined(group)
            group, size = [], 0
        if len(piece) > 2 * PIECE_SIZE:
            yield from ([bytes(view)] for view in _views_of(piece))
        else:
            group.append(piece)
            size += len(piece)
    if group:
        yield _with_short_joined(group)


def _with_short_joined(pieces: Sequence[bytes]) -> list[bytes]:
    joined, start = list[bytes](), 0
    for at in compress(range(len(pieces)), map(_LONG_BYTES.__le__, map(len, pieces))):
        joined += b"".join(pieces[start:at]), pieces[at]
        start = at + 1
    return list(filter(None, (*joined, b"".join(pieces[start:]))))


def _views_of(data: bytes | msgspec.Raw) -> Iterator[memoryview]:
    view = memoryview(data)
    return (view[at : at + PIECE_SIZE] for at in paced(range(0, len(view), PIECE_SIZE)))


def escaped(text: str) -> list[bytes]:
    """What stands between the quotes of this text's JSON string."""
    return [msgspec.json.encode(piece)[1:-1] for piece in in_pieces(text)]


def with_long_texts(value: Any) -> Any:
    """The value with each long text marked as one."""
    if type(value) is str:
        return Long(value) if len(value) > PIECE_SIZE else value
    if type(value) is dict:
        return {key: with_long_texts(item) for key, item in value.items()}
    return [with_long_texts(item) for item in paced(value)] if type(value) is list else value


def written(value: Any) -> bytes | bytearray:
    return body_of(value).joined()


def items_of(items: list[Any]) -> list[bytes]:
    """The pieces of an array's JSON, without its brackets."""
    pieces = body_of(items).pieces
    pieces[0] = pieces[0][1:]
    pieces[-1] = pieces[-1][:-1]
    return pieces


def body_of(value: Any) -> Body:
    """JSON for a value that may hold credentials, and this module's parts."""
    parts: list[Base64 | Long | Encoded | Run] = []

    def keep_place(part: Base64 | Long | Encoded | Run | Credential) -> object:
        if isinstance(part, Credential):
            return part.value
        parts.append(part)
        return _RAW_PLACE

    frame = msgspec.json.encode(value, enc_hook=keep_place)
    if not parts:
        return Body((frame,))
    first, *stretches = frame.split(_PLACE)
    found: list[bytes | Encoded] = [first]
    for part, stretch in zip(parts, stretches, strict=True):
        if isinstance(part, Encoded):
            found.append(part)
        else:
            found += part.parts if isinstance(part, Run) else part.pieces()
        found.append(stretch)
    return Body(found)
