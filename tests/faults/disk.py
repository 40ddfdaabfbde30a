"""Stands between the server and its real database, to hold or break chosen transactions."""

import asyncio

from sojourn_server.store import StoreError
from sojourn_server.store.postgres import Postgres
from sojourn_server.store.sqlite import Sqlite
from tests.store.support import events_in

# No column can hold this number, so each database refuses the statement in its own way.
_IMPOSSIBLE = ("DELETE FROM staged WHERE session = ?", [(2**70,)])


class Trap:
    """Catches the transactions that hold an event of this kind, or with this text in it."""

    def __init__(self, mark, times, action):
        self.mark, self.times, self.action = mark, times, action
        self.caught = []
        """The events of each transaction that was caught."""
        self.sprung = asyncio.Event()
        self.released = asyncio.Event()

    def catches(self, events):
        return len(self.caught) < self.times and any(
            event.WhichOneof("kind") == self.mark or f'"{self.mark}"' in str(event)
            for event in events
        )

    def lift(self):
        self.times = 0
        self.released.set()


class Disk:
    def __init__(self, monkeypatch):
        self.traps = []
        for database in (Sqlite, Postgres):
            monkeypatch.setattr(database, "transact", self._wrapped(database.transact))

    def hold(self, mark):
        """The transaction waits until the trap is lifted."""
        return self._set(mark, 1, "hold")

    def poison(self, mark, times=10**6):
        """The database can never take the transaction."""
        return self._set(mark, times, "poison")

    def fail(self, mark, times=1, *, landed=False):
        """The store reports an outage, before or after the transaction."""
        return self._set(mark, times, "fail after" if landed else "fail before")

    def _set(self, *details):
        self.traps.append(trap := Trap(*details))
        return trap

    def _wrapped(self, transact):
        async def trapped(database, writes, **options):
            rows = [row for sql, rows in writes if "INTO events VALUES" in sql for row in rows]
            events = events_in(row[5] for row in rows)
            if not (trap := next((each for each in self.traps if each.catches(events)), None)):
                return await transact(database, writes, **options)
            trap.caught.append(events)
            trap.sprung.set()
            if trap.action == "hold":
                await trap.released.wait()
            if trap.action != "fail before":
                await transact(database, [*writes, *[_IMPOSSIBLE] * (trap.action == "poison")])
            if trap.action.startswith("fail"):
                raise StoreError("the connection was lost")
            return None

        return trapped
