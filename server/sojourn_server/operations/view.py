"""The store as it was at one moment. Reading it changes nothing, and holds up no server."""

import contextlib
import sqlite3
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Protocol

from sojourn_server.config import Config
from sojourn_server.errors import StartupError
from sojourn_server.store import Store, schema
from sojourn_server.store.database import Database, Row
from sojourn_server.store.sqlite import APPLICATION_ID
from sojourn_server.store.store import POSTGRES_SCHEMES


class NoStore(StartupError):
    """There is none yet, and a server would make it."""


class View(Protocol):
    """SQL takes its parameters as $1, $2 and so on, which both databases read."""

    name: str
    shared: bool

    async def fetch(self, sql: str, *parameters: object) -> list[Row]: ...

    def stream(self, sql: str, *parameters: object, batch: int = 64) -> AsyncIterator[Row]:
        """Holds at most `batch` rows at a time."""


def is_postgres(store: str) -> bool:
    if store.startswith(POSTGRES_SCHEMES):
        return True
    if "://" in store or not store:
        raise StartupError("store must be the path of a SQLite file, or a postgresql:// URL")
    return False


def check_format(name: str, version: int) -> None:
    if version > len(schema.MIGRATIONS):
        raise StartupError(schema.too_new(name, version))
    if version < len(schema.MIGRATIONS):
        raise StartupError(f"{name} has an older format: a server upgrades it as it starts")


@contextlib.asynccontextmanager
async def open_view(config: Config) -> AsyncIterator[View]:
    if is_postgres(config.store):
        from sojourn_server.operations.postgres import postgres_view

        async with postgres_view(config.store) as view:
            yield view
    else:
        with sqlite_moment(path := config.path(config.store)) as db:
            check_format(str(path), db.execute("PRAGMA user_version").fetchone()[0])
            yield _SqliteView(db, str(path))


@contextlib.asynccontextmanager
async def held(config: Config) -> AsyncIterator[Database]:
    """Keeps servers off a store that exists. Raises StartupError if one has it."""
    async with open_view(config):
        pass  # Store.open would make one where there is none
    async with contextlib.AsyncExitStack() as stack:
        store = await Store.open(config)
        stack.push_async_callback(store.close)
        if store.leases.shared:
            from sojourn_server.operations.postgres import without_servers

            await stack.enter_async_context(without_servers(config.store))
        yield store.database


@contextlib.contextmanager
def sqlite_moment(path: Path) -> Iterator[sqlite3.Connection]:
    """A connection in a read transaction, which takes no part in the server's lock."""
    if not path.exists() or not path.stat().st_size:
        raise NoStore(f"there is no store at {path}")
    try:
        uri = f"{path.resolve().as_uri()}?mode=ro"
        with contextlib.closing(sqlite3.connect(uri, uri=True, isolation_level=None)) as db:
            db.execute("BEGIN")
            if db.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
                raise StartupError(f"{path} is not a Sojourn database")
            yield db
    except sqlite3.Error as error:
        raise StartupError(f"cannot read the database {path}: {error}") from None


class _SqliteView:
    shared = False

    def __init__(self, db: sqlite3.Connection, name: str) -> None:
        self._db = db
        self.name = name

    def _execute(self, sql: str, parameters: tuple[object, ...]) -> sqlite3.Cursor:
        return self._db.execute(sql, {str(at): value for at, value in enumerate(parameters, 1)})

    async def fetch(self, sql: str, *parameters: object) -> list[Row]:
        return self._execute(sql, parameters).fetchall()

    async def stream(self, sql: str, *parameters: object, batch: int = 64) -> AsyncIterator[Row]:
        for row in self._execute(sql, parameters):
            yield row
