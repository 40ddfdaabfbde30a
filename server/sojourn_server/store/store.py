"""Opens the store that the config names."""

from sojourn_server.config import Config
from sojourn_server.errors import StartupError
from sojourn_server.store.database import Database, StoreError
from sojourn_server.store.directory import Directory
from sojourn_server.store.journal import Journal
from sojourn_server.store.leases import Leases
from sojourn_server.store.memories import Memories
from sojourn_server.store.notices import Notices
from sojourn_server.store.sqlite import Sqlite
from sojourn_server.store.writer import Writer

POSTGRES_SCHEMES = ("postgresql://", "postgres://")


class Store:
    def __init__(self, database: Database, leases: Leases | None = None) -> None:
        self._database = database
        self._writer = Writer(database)
        self.leases = leases or Leases()
        self.leases.flush = self._writer.flush
        self.journal = Journal(database, self._writer)
        self.directory = Directory(database, self._writer, self.leases)
        self.memories = Memories(database, self._writer)
        self.notices = Notices(database)

    @classmethod
    async def open(cls, config: Config) -> "Store":
        if config.store.startswith(POSTGRES_SCHEMES):
            store = cls(*await _open_postgres(config))
        elif "://" in config.store or config.store.endswith(":memory:") or not config.store:
            raise StartupError("store must be the path of a SQLite file, or a postgresql:// URL")
        else:
            store = cls(await Sqlite.open(config.path(config.store)))
        try:
            await store.directory.start()
        except StoreError as error:
            await store.close()
            place = "" if store.leases.shared else f" {config.path(config.store)}"
            raise StartupError(
                f"cannot open the database{place}: {error.__cause__ or error}"
            ) from None
        return store

    @property
    def database(self) -> Database:
        """For operators' tools, which look at the tables as a whole."""
        return self._database

    async def flush(self) -> None:
        await self._writer.flush()

    async def probe(self) -> None:
        """Raises StoreError unless the store works. A sound SQLite file is left in peace."""
        if self._writer.failing:
            rows = [(0, 0)]
            stage, unstage = (
                "INSERT INTO staged VALUES (?, ?)",
                "DELETE FROM staged WHERE session = ? AND node = ?",
            )
            await self._writer.write([(stage, rows), (unstage, rows)], alone=True)
        elif self.leases.shared:
            await self._database.fetch("SELECT 1")

    async def announce(self, address: str) -> None:
        await self._database.announce(address)

    async def close(self) -> None:
        await self._writer.flush()
        await self.leases.leave()
        await self._database.close()


async def _open_postgres(config: Config) -> tuple[Database, Leases]:
    try:
        from sojourn_server.store.cluster import Cluster
        from sojourn_server.store.postgres import Postgres
    except ModuleNotFoundError:
        raise StartupError('PostgreSQL needs an extra: pip install ".[postgres]"') from None
    database = await Postgres.open(config.store)
    return database, Cluster(database, config.lease)
