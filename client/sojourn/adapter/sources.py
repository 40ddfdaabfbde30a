"""Reads the values that stand for data elsewhere: cursors, files, mails and HTTP responses."""

import asyncio
import email.message
import gc
import io
import itertools
import sys
import types
from collections import abc
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from sojourn import v1 as pb

BINARY = "application/octet-stream"

_BATCH = 200
_MAX_REFERENTS = 100


@dataclass(frozen=True, slots=True)
class Pairs:
    """Keys and values that, unlike a dict's, may repeat."""

    pairs: Iterable[tuple[Any, Any]]


def is_cursor(value: Any) -> bool:
    return hasattr(type(value), "fetchone") and hasattr(value, "description")


def rows_of(cursor: Any) -> Iterator[Any]:
    while (row := cursor.fetchone()) is not None:
        yield named_row(cursor, row)


def named_row(cursor: Any, row: Any) -> Any:
    """A DB-API row is a bare sequence, unless the connection was told to make another kind."""
    bare = (
        isinstance(row, abc.Sized) and not isinstance(row, str | bytes) and not hasattr(row, "keys")
    )
    if bare and len(columns := cursor.description or ()) == len(row):
        return Pairs(list(zip((column[0] for column in columns), row, strict=True)))
    return row


def file_content(file: Any, limit: int) -> Any:
    """The whole file, since one that has just been written stands at its end."""
    if isinstance(file, io.BytesIO | io.StringIO):
        content = file.getvalue()
    else:
        if file.seekable():
            file.seek(0)
        content = file.read(limit)
    return _text_or_file(content) if isinstance(content, bytes) else content


def response_content(response: Any) -> dict[str, Any]:
    """Its status and its body. It also holds its request, whose headers hold credentials."""
    status = {"status_code": response.status_code}
    stated = email.message.Message()
    stated["content-type"] = getattr(response, "headers", {}).get("content-type", "")
    data = getattr(response, "content", None)
    is_text = stated.get_content_maintype() == "text"
    if not isinstance(data, bytes) or (is_text and stated.get_content_charset()):
        return status | {"text": response.text}
    if isinstance(body := _text_or_file(data), str):
        return status | {"text": body}
    if stated.get_content_charset() or (is_text and stated["content-type"]):
        return status | {"text": response.text}
    return status | {"content_type": stated["content-type"], "content": body}


def mail_content(mail: email.message.Message) -> dict[str, Any]:
    """Its own text would give any body that is not ASCII in base64."""
    body: Any = mail.get_payload() if mail.is_multipart() else mail.get_payload(decode=True)
    if isinstance(body, bytes):
        charset = mail.get_content_charset()
        try:
            body = body.decode(charset) if charset else _text_or_file(body)
        except (LookupError, ValueError):
            body = _text_or_file(body)
    return {"headers": Pairs((name, str(value)) for name, value in mail.items()), "body": body}


def _text_or_file(data: bytes) -> str | pb.Attachment:
    text = data.decode("utf-8-sig", errors="replace")
    if "\ufffd" in text or "\0" in text or text.startswith("%PDF-"):
        return pb.Attachment(data=data, media_type=BINARY)
    return text


def through_loop(loop: asyncio.AbstractEventLoop, items: Iterable[Any]) -> Iterator[Any]:
    """Gives another thread the items of an async function's result.

    SQLite serves only the thread that connected, so what reads from it is read on the loop.
    """

    async def take(batch: list[Any]) -> BaseException | None:
        try:
            batch.extend(itertools.islice(items, _BATCH))
        except BaseException as error:  # SystemExit would stop the loop.
            return error
        return None

    if not _reads_sqlite(items):
        yield from items
        return
    while True:
        batch: list[Any] = []
        error = asyncio.run_coroutine_threadsafe(take(batch), loop).result()
        yield from batch
        if error:
            raise error
        if len(batch) < _BATCH:
            return


def _reads_sqlite(items: Iterable[Any]) -> bool:
    """Whether it is a cursor, or an iterator that has been built around one."""
    if not isinstance(items, Iterator) or not (sqlite := sys.modules.get("sqlite3")):
        return False
    queue: list[Any] = [items]
    for each in itertools.islice(queue, _MAX_REFERENTS):
        if isinstance(each, sqlite.Cursor | sqlite.Connection):
            return True
        if isinstance(each, Iterator | tuple | types.CellType):
            queue += gc.get_referents(each)[:_MAX_REFERENTS]
    return False
