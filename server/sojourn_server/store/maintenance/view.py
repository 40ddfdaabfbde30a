"""The store as it was at one moment. Reading it changes nothing, and holds up no server."""

import contextlib
import sqlite3
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Protocol

from sojourn_server.config import Config
from sojourn_server.errors import StartupError
from sojourn_server.store import Store, schema
from sojourn_server.store.database import Damaged, Database, Row
from sojourn_server.store.sqlite import APPLICATION_ID, is_damage
from sojourn_server.store.store import is_postgres


class View(Protocol):
    """SQL takes its parameters as $1, $2 and so on, which both databases read."""

    name: str
    shared: bool
    version: int
    """Its format. A store is read as it is, so an older one lacks the tables that came later."""

    async def fetch(self, sql: str, *parameters: object) -> list[Row]: ...

    def apart(self) -> contextlib.AbstractAsyncContextManager[None]:
        """Reads that raise Damaged where they meet damage, and leave the view fit for others."""

    def stream(self, sql: str, *parameters: object, batch: int = 64) -> AsyncIterator[Row]:
        """Holds at most `batch` rows at a time."""


@contextlib.asynccontextmanager
async def open_view(config: Config) -> AsyncIterator[View]:
    if is_postgres(config.store):
        from sojourn_server.store.maintenance.postgres import postgres_view

        async with postgres_view(config.store) as view:
            yield view
    else:
        with sqlite_moment(path := config.path(config.store)) as db:
            schema.check_not_newer(str(path), (file := _SqliteView(db, str(path))).version)
            yield file


@contextlib.asynccontextmanager
async def held(config: Config) -> AsyncIterator[Database]:
    """Keeps servers off a store that exists. Raises StartupError if one has it."""
    # Opening a view fails where there is no store, which Store.open would go on to make.
    async with open_view(config):
        pass
    async with contextlib.AsyncExitStack() as stack:
        store = await Store.open(config)
        stack.push_async_callback(store.close)
        if store.leases.shared:
            from sojourn_server.store.maintenance.postgres import without_servers

            await stack.enter_async_context(without_servers(config.store))
        yield store.database


@contextlib.contextmanager
def sqlite_moment(path: Path) -> Iterator[sqlite3.Connection]:
    """A connection in a read transaction, which takes no part in the server's lock."""
    if not path.exists() or not path.stat().st_size:
        raise schema.NoStore(f"there is no store at {path}")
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
        self.version: int = db.execute("PRAGMA user_version").fetchone()[0]

    def _execute(self, sql: str, parameters: tuple[object, ...]) -> sqlite3.Cursor:
        return self._db.execute(sql, {str(at): value for at, value in enumerate(parameters, 1)})

    async def fetch(self, sql: str, *parameters: object) -> list[Row]:
        return self._execute(sql, parameters).fetchall()

    async def stream(self, sql: str, *parameters: object, batch: int = 64) -> AsyncIterator[Row]:
        for row in self._execute(sql, parameters):
            yield row

    @contextlib.asynccontextmanager
    async def apart(self) -> AsyncIterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            if is_damage(error):
                raise Damaged("a page of its file is malformed") from error
            raise
