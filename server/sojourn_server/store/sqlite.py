"""The store on one SQLite file, which one server holds at a time."""

import asyncio
import contextlib
import fcntl
import functools
import os
import re
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import aiosqlite

from sojourn_server.errors import StartupError, StoreInUse
from sojourn_server.store import schema
from sojourn_server.store.database import Conflict, Row, StoreError, Unwritable, Write

APPLICATION_ID = int.from_bytes(b"SJRN")
_BUSY_TIMEOUT = 2.0
_CONNECTION: Any = {"timeout": _BUSY_TIMEOUT, "isolation_level": None, "cached_statements": 512}
_ROWS_PER_INSERT = 64
_SCRUB_RETRY = 1.0
# Rewriting a file of this size takes about a second of a shutdown.
_LARGEST_VACUUM = 128 * 1024 * 1024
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
    except sqlite3.Error as error:
        raise StoreError(str(error)) from error


class _WriteConnection:
    """Runs a whole transaction in one trip to its thread, where aiosqlite makes one a statement.

    A trip costs far more than the statements do.
    """

    def __init__(self, path: Path) -> None:
        self._thread = ThreadPoolExecutor(1, "sojourn-sqlite")
        self._db = sqlite3.connect(path, check_same_thread=False, **_CONNECTION)

    async def run(self, function: Callable[..., _T], *arguments: object) -> _T:
        with _translated():
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._thread, function, self._db, *arguments)

    async def close(self) -> None:
        await self.run(sqlite3.Connection.close)
        self._thread.shutdown()


class Sqlite:
    next_position = "(SELECT coalesce(max(position), 0) + 1 FROM notices WHERE tenant = column2)"
    horizon = str(2**63 - 1)
    one_at_a_time: Sequence[Write] = ()

    def __init__(
        self,
        writer: _WriteConnection,
        reader: aiosqlite.Connection,
        lock: int,
        held: contextlib.AsyncExitStack,
    ) -> None:
        self._lock = lock
        self._erased = False
        self._scrubber: asyncio.Task[None] | None = None
        self._writer = writer
        self._reader = reader
        self._held = held

    @classmethod
    async def open(cls, path: Path) -> "Sqlite":
        path = path.resolve()
        try:
            async with contextlib.AsyncExitStack() as held:
                held.callback(os.close, lock := _claim(path))
                held.push_async_callback((writer := _WriteConnection(path)).close)
                await writer.run(_prepare, path)
                reader = await held.enter_async_context(aiosqlite.connect(path, **_CONNECTION))
                return cls(writer, reader, lock, held.pop_all())
        except (OSError, sqlite3.Error, StoreError) as error:
            cause = error.strerror if isinstance(error, OSError) else error.__cause__ or error
            raise StartupError(f"cannot open the database {path}: {cause}") from None

    async def fetch(self, sql: str, *parameters: object) -> Sequence[Row]:
        with _translated():
            return list(await self._reader.execute_fetchall(sql, parameters))

    async def transact(self, writes: Sequence[Write]) -> None:
        statements = [statement for write in writes for statement in _merged(*write)]
        await self._writer.run(_transact, statements)

    async def scrub(self) -> None:
        """Empties the log, which holds old copies of pages. A reader elsewhere can delay that."""
        self._erased = True
        if not await self._writer.run(_empty_log) and self._scrubber is None:
            self._scrubber = asyncio.create_task(self._scrub_later())

    async def _scrub_later(self) -> None:
        with contextlib.suppress(StoreError):
            while not await self._writer.run(_empty_log):
                await asyncio.sleep(_SCRUB_RETRY)
        self._scrubber = None

    async def announce(self, address: str) -> None:
        # On a full disk this fails, and commands must then be given the address.
        with contextlib.suppress(OSError):
            os.pwrite(self._lock, address.encode(), 0)

    async def close(self) -> None:
        if self._scrubber is not None:
            self._scrubber.cancel()
        if self._erased:
            with contextlib.suppress(StoreError):
                await self._writer.run(_vacuum_if_small)
        await self._held.aclose()


def _lock_file(path: Path) -> Path:
    """A file of its own, because closing any descriptor of the database drops SQLite's locks."""
    return path.with_name(f"{path.name}.lock")


def _claim(path: Path) -> int:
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
    dialect = {"int64": "INTEGER", "bytes": "BLOB", "clustered": "WITHOUT ROWID"}
    for reached, statements in schema.migrations_after(version, **dialect):
        stamps = [f"PRAGMA application_id={APPLICATION_ID}", f"PRAGMA user_version={reached}"]
        _transact(db, [(statement, ()) for statement in statements + stamps])


def _empty_log(db: sqlite3.Connection) -> bool:
    # The wait is short because every commit stands behind it.
    db.execute("PRAGMA busy_timeout=50")
    try:
        return not db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
    finally:
        db.execute(f"PRAGMA busy_timeout={round(_BUSY_TIMEOUT * 1000)}")


def _vacuum_if_small(db: sqlite3.Connection) -> None:
    """Rows that SQLite once moved within a page leave fragments that only a rewrite removes."""
    (size,) = db.execute(
        "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
    ).fetchone()
    if size <= _LARGEST_VACUUM:
        db.execute("VACUUM")


def _merged(sql: str, rows: Sequence[Row]) -> list[tuple[str, Row]]:
    """Puts many rows in each INSERT, since the thread must win the GIL back after each one."""
    if len(rows) == 1 or not _VALUES.search(sql):
        return [(sql, row) for row in rows]
    chunks = (rows[at : at + _ROWS_PER_INSERT] for at in range(0, len(rows), _ROWS_PER_INSERT))
    return [(_widened(sql, len(c)), [value for row in c for value in row]) for c in chunks]


@functools.cache
def _widened(sql: str, rows: int) -> str:
    return _VALUES.sub(lambda match: "VALUES " + ",".join([match[1]] * rows), sql)


def _transact(db: sqlite3.Connection, statements: Sequence[tuple[str, Row]]) -> None:
    db.execute("BEGIN IMMEDIATE")
    try:
        for sql, row in statements:
            db.execute(sql, row)
        db.execute("COMMIT")
    finally:
        if db.in_transaction:
            db.execute("ROLLBACK")
