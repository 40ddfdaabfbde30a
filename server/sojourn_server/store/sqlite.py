"""The store on one SQLite file, which one server holds at a time."""

import asyncio
import contextlib
import fcntl
import functools
import os
import re
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import aiosqlite

from sojourn import forks
from sojourn_server.errors import StartupError, StoreInUse
from sojourn_server.store import schema
from sojourn_server.store.database import (
    Conflict,
    Damaged,
    Row,
    StoreError,
    Unwritable,
    Write,
    unopenable,
)
from sojourn_server.store.fragments import LOG_BYTES, Fragments
from sojourn_server.store.headroom import Headroom
from sojourn_server.store.thread import JobThread

APPLICATION_ID = int.from_bytes(b"SJRN")
_BUSY_TIMEOUT = 2.0
_CONNECTION: Any = {"timeout": _BUSY_TIMEOUT, "isolation_level": None, "cached_statements": 512}
_ROWS_PER_INSERT = 64
# A deletion waits this long for its scrub, and leaves the rest to the background.
_LONGEST_SCRUB = 5.0
_SCRUB_TRIES = 5
_SCRUB_PAUSE = 0.02
_FIRST_RELEASE = 2 * 1024 * 1024
_NO_ROOM = sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_SHMSIZE
_VALUES = re.compile(r"VALUES (\((?:[^()]|\([^()]*\))*\))")
_T = TypeVar("_T")


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except sqlite3.IntegrityError as error:
        raise Conflict(str(error)) from error
    except sqlite3.DataError as error:
        raise Unwritable(str(error)) from error
    except (sqlite3.Error, OSError) as error:
        if is_damage(error):
            raise Damaged("a page of its file is malformed") from error
        raise StoreError(str(error)) from error


def is_damage(error: Exception) -> bool:
    if (code := getattr(error, "sqlite_errorcode", None)) is None:
        # Python raises this one itself, for text that is not UTF-8.
        return isinstance(error, sqlite3.OperationalError)
    return bool(code & 0xFF == sqlite3.SQLITE_CORRUPT)


class _WriteConnection:
    """Runs a whole transaction in one trip to its thread, where aiosqlite makes one a statement.

    A trip costs far more than the statements do.
    """

    fragments: Fragments
    _headroom: Headroom

    def __init__(self, path: Path) -> None:
        self._db = sqlite3.connect(path, check_same_thread=False, **_CONNECTION)
        self._thread = JobThread("sojourn-sqlite")
        self._files = contextlib.ExitStack()

    async def run(self, function: Callable[..., _T], *arguments: object) -> _T:
        with _translated():
            return await self._thread.run(function, *arguments)

    def prepare(self, path: Path) -> None:
        _prepare(self._db, path)
        self._files.callback(os.close, file := os.open(path, os.O_RDWR))
        self._files.callback(os.close, log := os.open(f"{path}-wal", os.O_RDONLY))
        self.fragments = Fragments(self._db, file, log)
        self._headroom = Headroom(self._db, path)
        self._files.callback(self._headroom.close)

    def transact(self, statements: Sequence[tuple[str, Row]], size: int | None) -> None:
        """`size` is about how many bytes it stores, or None if it erases."""
        self._making_room(lambda: self._attempt(statements, size), erasing=size is None)
        # The commit stands, whatever becomes of its checkpoint.
        with contextlib.suppress(sqlite3.Error, OSError):
            self.fragments.committed()

    def scrub_step(self) -> int | None:
        left = self._making_room(self.fragments.step, erasing=True)
        # The log has just given up its space, which another program might take.
        self._headroom.refill()
        return left

    def _making_room(self, work: Callable[[], _T], *, erasing: bool) -> _T:
        """On a full disk, this empties the log and draws on the reserve until the work fits."""
        size = _FIRST_RELEASE
        while True:
            try:
                return work()
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode not in _NO_ROOM:
                    raise
                if not self._headroom.release(size, erasing=erasing) and size > _FIRST_RELEASE:
                    raise
            size *= 2
            with contextlib.suppress(sqlite3.OperationalError):
                self.fragments.empty_log()

    def _attempt(self, statements: Sequence[tuple[str, Row]], size: int | None) -> None:
        if size is None:
            self._headroom.before_erasing()
        else:
            self._headroom.before_storing(size)
        _transact(self._db, statements)

    async def close(self) -> None:
        # Closing any descriptor of the database drops SQLite's locks, so those go last.
        with self._files:
            self._files.callback(self._thread.stop)
            await self.run(self._db.close)


class Sqlite:
    next_position = "(SELECT coalesce(max(position), 0) + 1 FROM notices WHERE tenant = column2)"
    horizon = str(2**63 - 1)
    equals = "{0} = ?"
    one_at_a_time: Sequence[Write] = ()

    def __init__(
        self,
        writer: _WriteConnection,
        reader: aiosqlite.Connection,
        lock: int,
        held: contextlib.AsyncExitStack,
    ) -> None:
        self._lock = lock
        self._writer = writer
        self._reader = reader
        self._held = held

    @classmethod
    async def open(cls, path: Path) -> "Sqlite":
        path = path.resolve()
        try:
            async with contextlib.AsyncExitStack() as held:
                held.callback(os.close, lock := claim(path))
                held.enter_context(forks.unshared_descriptor(lock))
                held.push_async_callback((writer := _WriteConnection(path)).close)
                await writer.run(writer.prepare, path)
                reader = await held.enter_async_context(aiosqlite.connect(path, **_CONNECTION))
                return cls(writer, reader, lock, held.pop_all())
        except (OSError, sqlite3.Error, StoreError, Damaged) as error:
            raise unopenable(path, error) from None

    async def fetch(self, sql: str, *parameters: object) -> Sequence[Row]:
        with _translated():
            return list(await self._reader.execute_fetchall(sql, parameters))

    async def transact(self, writes: Sequence[Write], *, erasing: bool = False) -> None:
        statements = [statement for write in writes for statement in _merged(*write)]
        size = sum([len(value) for _, row in statements for value in row if type(value) is bytes])
        await self._writer.run(self._writer.transact, statements, None if erasing else size)

    async def scrub(self) -> bool:
        """Empties the log, which holds old copies of pages, and zeroes the file's fragments."""
        writer = self._writer
        await writer.run(writer.fragments.begin)
        until, tries = time.monotonic() + _LONGEST_SCRUB, _SCRUB_TRIES
        while tries and time.monotonic() < until:
            if (left := await writer.run(writer.scrub_step)) == 0:
                return True
            if left is None:
                tries -= 1
                await asyncio.sleep(_SCRUB_PAUSE)
        return False

    def converting(self) -> contextlib.AbstractAsyncContextManager[object]:
        return contextlib.nullcontext()

    async def announce(self, address: str) -> None:
        # On a full disk this fails, and commands must then be given the address.
        with contextlib.suppress(OSError):
            os.pwrite(self._lock, address.encode(), 0)

    async def close(self) -> None:
        await self._held.aclose()


def _lock_file(path: Path) -> Path:
    """A file of its own, because closing any descriptor of the database drops SQLite's locks."""
    return path.with_name(f"{path.name}.lock")


def claim(path: Path) -> int:
    """Locks the database to this server, and makes a new one private to its owner."""
    lock = os.open(_lock_file(path), os.O_CREAT | os.O_RDWR, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.ftruncate(lock, 0)
        if not path.exists() or not path.stat().st_size:
            path.touch(0o600)
            path.chmod(0o600)
    except OSError as error:
        os.close(lock)
        if isinstance(error, BlockingIOError):
            message = f"the database {path} is in use by another Sojourn server"
            raise StoreInUse(message, _lock_file(path).read_text().strip()) from None
        raise
    return lock


def _prepare(db: sqlite3.Connection, path: Path) -> None:
    (owner,) = db.execute("PRAGMA application_id").fetchone()
    (version,) = db.execute("PRAGMA user_version").fetchone()
    (tables,) = db.execute("SELECT count(*) FROM sqlite_master").fetchone()
    if owner != APPLICATION_ID and (owner or version or tables):
        raise StartupError(f"{path} is not a Sojourn database: choose another path for the store")
    schema.check_not_newer(str(path), version)
    for setting in ("journal_mode=WAL", "synchronous=FULL", "fullfsync=ON", "secure_delete=ON"):
        db.execute(f"PRAGMA {setting}")
    db.execute(f"PRAGMA journal_size_limit={LOG_BYTES}")
    # A read makes the log's file, which a store that comes from a backup lacks.
    db.execute("PRAGMA user_version").fetchall()
    dialect = {"int64": "INTEGER", "bytes": "BLOB", "clustered": "WITHOUT ROWID"}
    for reached, statements in schema.migrations_after(version, **dialect):
        stamps = [f"PRAGMA application_id={APPLICATION_ID}", f"PRAGMA user_version={reached}"]
        _transact(db, [(statement, ()) for statement in statements + stamps])
    try:
        db.execute(schema.FIRST_EVENTS)
    except sqlite3.DatabaseError as error:
        # The first start after a rebuild makes it.
        if not is_damage(error):
            raise


def _merged(sql: str, rows: Sequence[Row]) -> list[tuple[str, Row]]:
    """Puts many rows in each INSERT, since the thread must win the GIL back after each one."""
    if len(rows) == 1:
        return [(sql, rows[0])]
    if "VALUES (" not in sql:
        return [(sql, row) for row in rows]
    chunks = [rows[at : at + _ROWS_PER_INSERT] for at in range(0, len(rows), _ROWS_PER_INSERT)]
    return [(_widened(sql, len(chunk)), [*chain.from_iterable(chunk)]) for chunk in chunks]


@functools.cache
def _widened(sql: str, rows: int) -> str:
    widened, found = _VALUES.subn(lambda match: "VALUES " + ",".join([match[1]] * rows), sql)
    assert found == 1, "its values nest too deeply to be repeated"
    return widened


def _transact(db: sqlite3.Connection, statements: Sequence[tuple[str, Row]]) -> None:
    db.execute("BEGIN IMMEDIATE")
    try:
        for sql, row in statements:
            db.execute(sql, row)
        db.execute("COMMIT")
    finally:
        if db.in_transaction:
            db.execute("ROLLBACK")
