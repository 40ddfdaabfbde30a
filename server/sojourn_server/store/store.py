"""Opens the store that the config names."""

from sojourn_server.config import Config
from sojourn_server.core.billing import Bill
from sojourn_server.core.state import State
from sojourn_server.errors import StartupError
from sojourn_server.store.authors import Authors
from sojourn_server.store.blobs import Blobs
from sojourn_server.store.budgets import Budgets
from sojourn_server.store.census import Census
from sojourn_server.store.conversion import convert
from sojourn_server.store.database import Damaged, Database, StoreError, Write, unopenable
from sojourn_server.store.directory import Directory
from sojourn_server.store.journal import Journal, SessionRef, Stored
from sojourn_server.store.keys import Keys
from sojourn_server.store.leases import Leases
from sojourn_server.store.ledger import Ledger
from sojourn_server.store.listings import Listings
from sojourn_server.store.memories import Memories
from sojourn_server.store.meter import Meter
from sojourn_server.store.notices import Notices
from sojourn_server.store.notifications import Notifications
from sojourn_server.store.reserves import Reserves
from sojourn_server.store.revisions import Revisions
from sojourn_server.store.sqlite import Sqlite
from sojourn_server.store.suspects import Suspects
from sojourn_server.store.sweeper import UNSTAGE, Sweeper
from sojourn_server.store.tabs import KeptTabs
from sojourn_server.store.user_bytes import UserBytes
from sojourn_server.store.workers import WorkerRecords
from sojourn_server.store.writer import Lane, Writer


def is_postgres(store: str) -> bool:
    if store.startswith(("postgresql://", "postgres://")):
        return True
    if "://" in store or store.endswith(":memory:") or not store:
        raise StartupError("store must be the path of a SQLite file, or a postgresql:// URL")
    return False


class Store:
    def __init__(self, database: Database, writer: Writer, leases: Leases, config: Config) -> None:
        self.database = database
        self.leases = leases
        self._keys = keys = Keys()
        self.meter = meter = Meter(database, leases, config.storage_quota)
        self.user_bytes = UserBytes(database, config.user_storage_quota)
        self.sweeper = sweeper = Sweeper(database, writer, leases, meter, self.user_bytes)
        blobs = Blobs(database, writer, leases, meter, sweeper, keys.new)
        self.journal = journal = Journal(database, writer, meter, self.user_bytes, blobs)
        self.directory = Directory(database, writer, leases, meter, sweeper, journal, keys.new)
        self.listings = Listings(database)
        self.memories = Memories(database, writer, meter, sweeper, keys.new)
        self.ledger = Ledger(database, writer, keys.new)
        self.tabs = KeptTabs(database, writer)
        self.budgets = Budgets(database, leases)
        self.reserves = Reserves(database, writer, leases) if leases.shared else None
        self.authors = Authors(database, writer, sweeper, self.memories, keys.new)
        self.census = Census(database, journal)
        self.revisions = Revisions(database, writer, meter, sweeper, journal, keys.new)
        self.notices = Notices(database)
        self.notifications = Notifications(database, writer, leases, config)
        self.suspects = Suspects(database, writer)
        self.workers = WorkerRecords(database, writer)
        self._writer = writer

    @classmethod
    async def open(cls, config: Config) -> "Store":
        if is_postgres(config.store):
            store = await _open_postgres(config)
        else:
            database = await Sqlite.open(config.path(config.store))
            store = cls(database, Writer(database), Leases(), config)
        try:
            await store._start()
        except (StoreError, Damaged) as error:
            await store.close()
            place = "on PostgreSQL" if store.leases.shared else config.path(config.store)
            raise unopenable(place, error) from None
        return store

    async def _start(self) -> None:
        (row,) = await self.database.fetch("SELECT max(key) FROM sessions")
        self._keys.last = row[0] or 0
        await convert(self.database, self._keys.new)
        await self.meter.gather()
        await self.ledger.start()

    async def read(self, tenant: str, session_id: str) -> tuple[Stored, State]:
        """Reads a session's present state without waking it."""
        stored = await self.directory.get(tenant, session_id)
        return stored, await self.journal.state(stored)

    def spending(self, ref: SessionRef, bill: Bill) -> list[Write]:
        """What a commit adds to budgets and to the ledger."""
        writes = self.budgets.writes(ref.tenant, ref.key, bill.charges) if bill.charges else []
        if bill.records:
            writes.append(self.ledger.write(ref, bill.owner, bill.records))
        return writes

    async def flush(self) -> None:
        await self._writer.flush()

    async def probe(self) -> None:
        """Raises StoreError unless the store works. A sound SQLite file is left in peace."""
        if self._writer.failing:
            await self._writer.write([self.sweeper.stage(0, ""), (UNSTAGE, [(0,)])], Lane.ALONE)
        elif self.leases.shared:
            await self.database.fetch("SELECT 1")

    async def announce(self, address: str) -> None:
        await self.database.announce(address)

    async def close(self) -> None:
        await self._writer.flush()
        await self.ledger.close()
        if self.reserves:
            await self.reserves.close()
        await self.leases.leave()
        await self.database.close()


async def _open_postgres(config: Config) -> Store:
    try:
        from sojourn_server.store.cluster import Cluster
        from sojourn_server.store.postgres import Postgres
    except ModuleNotFoundError:
        raise StartupError('PostgreSQL needs an extra: pip install ".[postgres]"') from None
    database = await Postgres.open(config.store)
    writer = Writer(database)
    return Store(database, writer, Cluster(database, writer, config.lease), config)
