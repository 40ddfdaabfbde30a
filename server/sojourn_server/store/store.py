"""Opens the store that the config names."""

from sojourn_server.config import Config
from sojourn_server.errors import StartupError
from sojourn_server.store.database import Database
from sojourn_server.store.directory import Directory
from sojourn_server.store.journal import Journal
from sojourn_server.store.memories import Memories
from sojourn_server.store.sqlite import Sqlite
from sojourn_server.store.writer import Writer


class Store:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._writer = Writer(database)
        self.journal = Journal(database, self._writer)
        self.directory = Directory(database, self._writer)
        self.memories = Memories(database, self._writer)

    @classmethod
    async def open(cls, config: Config) -> "Store":
        if "://" in config.store or config.store.endswith(":memory:") or not config.store:
            raise StartupError("store must be the path of a SQLite file")
        store = cls(await Sqlite.open(config.path(config.store)))
        await store.directory.start()
        return store

    async def announce(self, address: str) -> None:
        await self._database.announce(address)

    async def close(self) -> None:
        await self._writer.flush()
        await self._database.close()
