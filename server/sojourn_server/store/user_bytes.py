"""Counts the events and files that each end user has added to the store, by session.

Only the session's node writes its row, in the commit that stores the bytes, and the row goes with
the session. A caller who is no end user causes no read and no write here.
"""

from collections.abc import Callable

from sojourn_server.core.authority import Actor, user_name
from sojourn_server.core.commands import share_is_full
from sojourn_server.core.state import State
from sojourn_server.errors import Fault
from sojourn_server.store.counts import RecentCounts
from sojourn_server.store.database import Database, Write
from sojourn_server.store.meter import RETRY_DELAY, ROW_BYTES
from sojourn_server.store.rows import hash64
from sojourn_server.store.slices import of_blob

SESSION_BYTES = 16_000
"""Each new session counts for this much more, which also bounds the rows of one user."""
_ADD = """INSERT INTO user_bytes VALUES (?, ?, ?)
    ON CONFLICT (who, session) DO UPDATE SET bytes = user_bytes.bytes + excluded.bytes"""
_USED = "SELECT coalesce(sum(bytes), 0) FROM user_bytes WHERE who = ?"
_SIZE = f"""SELECT
    (SELECT coalesce(sum(length(body) + {ROW_BYTES}), 0) FROM events WHERE session = ? AND seq <= ?)
    + (SELECT coalesce(sum({of_blob("coalesce(size, length(data))")}), 0) FROM blob_refs
        WHERE session = ? AND seq <= ?)"""


def payer(tenant: str, state: State, writer: str) -> str:
    """`writer` is the end user who last wrote to the session, unless a backend has taken over."""
    is_for_owner = not writer and state.owner and state.born_under is not None
    return user_name(tenant, state.owner) if is_for_owner else writer


class UserBytes:
    def __init__(self, database: Database, quota: Callable[[str], int]) -> None:
        self._database = database
        self.quota = quota
        self._counts = RecentCounts(self._used)

    async def _used(self, user: str) -> int:
        return int((await self._database.fetch(_USED, hash64(user)))[0][0])

    async def room(self, tenant: str, user: str) -> int | None:
        """How much more the user may store, where there is a limit."""
        most = self.quota(tenant)
        return most - await self._counts.read(tenant, user) if most else None

    async def refusal(self, tenant: str, user: str) -> Fault | None:
        """Why work that the user has started must wait."""
        if (room := await self.room(tenant, user)) is None or room > 0:
            return None
        (fault := share_is_full()).retry_delay = RETRY_DELAY
        return fault

    def recount(self, tenant: str) -> None:
        """Some of its sessions have been erased."""
        self._counts.forget(tenant)

    def charge(self, tenant: str, key: int, user: str, size: int) -> list[Write]:
        if not self.quota(tenant):
            return []
        self._counts.add(tenant, user, size)
        return self.adding(user, key, size)

    async def reserve_copy(self, actor: Actor, key: int, through: int) -> int:
        """Refuses a fork that does not fit. The size that it gives is for `adding`."""
        if not (user := actor.user) or (room := await self.room(actor.tenant, user)) is None:
            return 0
        size = SESSION_BYTES
        if room >= size:
            size += int((await self._database.fetch(_SIZE, key, through, key, through))[0][0])
        # Other forks may have taken the room meanwhile.
        if size > (await self.room(actor.tenant, user) or 0):
            raise share_is_full()
        self._counts.add(actor.tenant, user, size)
        return size

    def adding(self, user: str, key: int, size: int) -> list[Write]:
        return [(_ADD, [(hash64(user), key, size)])] if size else []
