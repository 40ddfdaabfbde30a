"""The export file: an opening line, then records, each a kind, a length and a body.

A header comes first. Events follow in order, each blob ahead of the event that names it. Last
comes the SHA-256 of everything before it, so that a cut or damaged file is noticed. Before that,
each descendant follows in the same way behind a record of its own, depth first.
"""

import contextlib
import enum
import hashlib
import struct
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

import msgspec

from sojourn_server.errors import Code, Fault

MAGIC = b"Sojourn export\n"
VERSION = 2
MAX_SESSIONS = 50_000
MAX_RECORD_BYTES = 128 * 1024 * 1024
_MAX_ENTRY_BYTES = 16 * 1024 * 1024
_PREFIX = struct.Struct(">BI")


class Kind(enum.IntEnum):
    """A header or a child is JSON, an event or a memory protobuf. A blob's SHA-256 is its id."""

    HEADER = 1
    EVENT = 2
    BLOB = 3
    END = 4
    MEMORY = 5
    CHILD = 6


class Entry(msgspec.Struct, omit_defaults=True, kw_only=True):
    """What the file says of one session, besides its journal."""

    session_id: str = ""
    parent_id: str = ""
    keys: dict[str, str] = {}
    """The idempotency keys of the calls and the steps that have begun."""
    unborn: list[str] = []
    """The children that its first order had not created yet."""


class Header(Entry):
    version: int
    descendants: list[str] = []


_E = TypeVar("_E", bound=Entry)


def bad_export(problem: str) -> Fault:
    return Fault(Code.INVALID_ARGUMENT, "INVALID_EXPORT", f"the export cannot be used: {problem}")


def entry_of(body: bytes, kind: type[_E]) -> _E:
    with contextlib.suppress(msgspec.MsgspecError, UnicodeError):
        if len(body) <= _MAX_ENTRY_BYTES:
            return msgspec.json.decode(body, type=kind)
    raise bad_export("its header is damaged")


class Encoder:
    def __init__(self) -> None:
        self._checksum = hashlib.sha256()

    def begin(self, session_id: str) -> bytes:
        return self.entry(Header(VERSION, session_id=session_id))

    def entry(self, entry: Entry) -> bytes:
        if isinstance(entry, Header):
            return MAGIC + self.record(Kind.HEADER, msgspec.json.encode(entry))
        return self.record(Kind.CHILD, msgspec.json.encode(entry))

    def record(self, kind: Kind, body: bytes) -> bytes:
        return self.opening(kind, len(body)) + self.part(body)

    def opening(self, kind: Kind, size: int) -> bytes:
        """Begins a record whose body follows in parts."""
        return self.part(_PREFIX.pack(kind, size))

    def part(self, data: bytes) -> bytes:
        self._checksum.update(data)
        return data

    def end(self) -> bytes:
        return self.record(Kind.END, self._checksum.digest())


class Decoder:
    def __init__(
        self,
        first: bytes,
        pieces: AsyncIterator[bytes],
        make_room: Callable[[int], Awaitable[None]],
    ) -> None:
        """`make_room` is told the size of each record before that is read."""
        self._make_room = make_room
        self._pieces = pieces
        self._buffer = bytearray(first)
        self._checksum = hashlib.sha256()

    async def header(self) -> Header:
        if await self._read(len(MAGIC)) != MAGIC:
            raise bad_export("it is not a Sojourn export")
        header = entry_of((await self._record())[1], Header)
        if header.version > VERSION:
            raise bad_export(f"a newer Sojourn wrote it (format {header.version}): upgrade")
        return header

    async def records(self) -> AsyncIterator[tuple[int, bytes]]:
        while True:
            kind, body = await self._record()
            if kind == Kind.END:
                break
            yield kind, body
            del body
        if body != self._checksum.digest():
            raise bad_export("its checksum does not match")
        self._buffer += await anext(self._pieces, b"")
        if self._buffer:
            raise bad_export("it goes on after its end")

    async def _record(self) -> tuple[int, bytes]:
        kind, size = _PREFIX.unpack(prefix := await self._read(_PREFIX.size))
        if size > MAX_RECORD_BYTES:
            raise bad_export("it is damaged")
        await self._make_room(size)
        body = await self._read(size)
        if kind != Kind.END:
            self._checksum.update(prefix)
            self._checksum.update(body)
        return kind, body

    async def _read(self, size: int) -> bytes:
        while len(self._buffer) < size:
            if (piece := await anext(self._pieces, None)) is None:
                raise bad_export("it ends too soon")
            self._buffer += piece
        data = bytes(memoryview(self._buffer)[:size])
        del self._buffer[:size]
        return data
