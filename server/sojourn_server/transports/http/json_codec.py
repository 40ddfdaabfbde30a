"""Protobuf's JSON form. Its library is pure Python, so a large message is converted on a thread."""

import asyncio
import binascii
import codecs
import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec
from google.protobuf.json_format import MessageToDict, ParseDict, ParseError
from google.protobuf.message import Message

from sojourn import v1 as pb
from sojourn_server.errors import Code, Fault
from sojourn_server.memory import MIB, SMALL
from sojourn_server.text import quoted
from sojourn_server.transports import wire

MAX_JSON_BYTES = 16 * MIB
"""Native code cannot be interrupted while it decodes a string, so JSON has a lower limit."""
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_FEW_VALUES = 200
_SHORT_CHARS = 256
_QUICK_BYTES = 8 * 1024
_THREADS = 4
_T = TypeVar("_T")
_Path = tuple[Any, ...]
"""Names of fields, and places in lists."""


class JsonCodec:
    def __init__(self) -> None:
        # The default threads may all be held by users' tools.
        self._threads = ThreadPoolExecutor(_THREADS, "json")
        self._turns = weakref.WeakValueDictionary[str, asyncio.Lock]()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def decode(self, kind: type[Message], data: bytes, tenant: str) -> Message:
        if len(data) <= SMALL and data.count(b",") <= _FEW_VALUES:
            return _message(kind, data)
        return await self.on_thread(tenant, _large_message, kind, data)

    async def encode(self, message: Message, tenant: str) -> bytes:
        if message.ByteSize() <= _QUICK_BYTES:
            return _json(message)
        return await self.on_thread(tenant, _json, message)

    async def on_thread(self, tenant: str, convert: Callable[..., _T], *args: Any) -> _T:
        """A tenant has one thread at a time, even if its caller hangs up while that works."""
        await (turn := self._turns.setdefault(tenant, asyncio.Lock())).acquire()

        def ended(job: asyncio.Future[_T]) -> None:
            turn.release()
            # Nobody else may be left to take it, and asyncio would then log it.
            _ = job.cancelled() or job.exception()

        job = asyncio.get_running_loop().run_in_executor(self._threads, convert, *args)
        job.add_done_callback(ended)
        return await asyncio.shield(job)


def _json(message: Message) -> bytes:
    return msgspec.json.encode(MessageToDict(message))


def _large_message(kind: type[Message], data: bytes) -> Message:
    has_history = kind is pb.CreateSessionRequest
    if not has_more_values(data, wire.MAX_FIELDS):
        return _message(kind, data)
    # An entry of a list is counted twice where it is an empty object.
    if has_more_values(data, 2 * (wire.MAX_FIELDS + has_history * wire.MAX_HISTORY_FIELDS)):
        raise wire.too_many_fields(kind)
    message = _message(kind, data)
    if wire.has_too_many_fields(message.SerializeToString(), kind.DESCRIPTOR):
        raise wire.too_many_fields(kind)
    return message


def has_more_values(data: bytes, most: int) -> bool:
    """Counts the commas and brackets outside strings, since parsing millions takes gigabytes."""
    in_string, escape = False, b""
    for start in range(0, len(data), SMALL):
        piece = (escape + data[start : start + SMALL]).replace(b"\\\\", b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        parts = piece.replace(b'\\"', b"").split(b'"')
        if (most := most - sum(map(b"".join(parts[in_string::2]).count, b",[{"))) < 0:
            return True
        in_string ^= len(parts) % 2 == 0
    return False


def _message(kind: type[Message], data: bytes) -> Message:
    try:
        fields = msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8) or b"{}", type=dict)
        taken = list(_take_long(fields, kind.DESCRIPTOR, ()))
        message = ParseDict(fields, kind())
        for (*path, name), content in taken:
            setattr(functools.reduce(_step, path, message), name, content)
        return message
    except ParseError as error:
        # The library quotes the value that it refuses.
        is_secret = "secrets" in str(error)
        problem = "secrets must be an object whose values are strings" if is_secret else str(error)
    except (msgspec.MsgspecError, UnicodeError) as error:
        problem = f"it is not a JSON object in UTF-8: {error}"
    except OverflowError:
        problem = "a number is too large"
    except RecursionError:
        problem = "it is nested too deeply"
    raise _bad(problem)


def _take_long(given: object, descriptor: Any, path: _Path) -> Iterator[tuple[_Path, bytes | str]]:
    """Checks the shape, since the library would read a string as a message's field names.

    It also takes out bytes and long texts. The library would decode any text as base64, and in one
    long step. It would search each text slowly for half a surrogate pair, which msgspec refuses.
    """
    if not isinstance(given, dict):
        raise _bad(f"{_place(path)} must be an object")
    for name, value in given.items():
        if not (field := _fields(descriptor).get(name)):
            raise _bad(f"there is no field {quoted(_place((*path, name)))}")
        inner, below = field.message_type, (*path, field.name)
        if value is None:
            continue
        if field.type == field.TYPE_BYTES:
            given[name] = ""
            yield below, _from_base64(value, below)
        elif isinstance(value, str) and len(value) > _SHORT_CHARS and _is_one_text(field):
            given[name] = ""
            yield below, value
        elif inner and _is_written_as_fields(inner):
            if not isinstance(value, list):
                yield from _take_long(value, inner, below)
                continue
            for index, each in enumerate(value):
                yield from _take_long(each, inner, (*below, index))


def _from_base64(text: object, path: _Path) -> bytes:
    if isinstance(text, str):
        with contextlib.suppress(ValueError):
            pieces, left = [], b""
            for start in range(0, len(text), SMALL):
                left += text[start : start + SMALL].encode().translate(_FROM_URL_SAFE, b"\r\n")
                whole = max(len(left) // 4 - 1, 0) * 4
                pieces.append(binascii.a2b_base64(left[:whole], strict_mode=True))
                left = left[whole:]
            padded = left + b"=" * (-len(left) % 4)
            return b"".join([*pieces, binascii.a2b_base64(padded, strict_mode=True)])
    raise _bad(f"{_place(path)} must be base64")


def _step(inside: Any, step: str | int) -> Any:
    return inside[step] if isinstance(step, int) else getattr(inside, step)


def _place(path: _Path) -> str:
    return ".".join(step for step in path if isinstance(step, str))


@functools.cache
def _fields(descriptor: Any) -> dict[str, Any]:
    return {name: each for each in descriptor.fields for name in (each.name, each.json_name)}


@functools.cache
def _is_one_text(field: Any) -> bool:
    return bool(field.type == field.TYPE_STRING and field.default_value == "")


@functools.cache
def _is_written_as_fields(descriptor: Any) -> bool:
    return descriptor.file.package != "google.protobuf" and not descriptor.GetOptions().map_entry


def _bad(problem: str) -> Fault:
    return Fault(Code.INVALID_ARGUMENT, "BAD_REQUEST", f"the request is not valid: {problem}")
