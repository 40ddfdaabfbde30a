"""What the store needs of a database."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

from sojourn_server.errors import Code, Fault, StartupError

Row = Sequence[Any]
Write = tuple[str, Sequence[Row]]
"""A statement with ? placeholders, and the rows of parameters to run it with."""


class StoreError(Fault):
    def __init__(self, cause: str) -> None:
        super().__init__(Code.UNAVAILABLE, "STORE_UNAVAILABLE", f"the store failed: {cause}")


class Conflict(StoreError):
    """A key was taken: someone else has written to the session."""


class Damaged(Fault):
    """What was stored cannot be read as it was written. Trying again does not help."""

    def __init__(self, what: str) -> None:
        message = f"the store is damaged: {what}. See `sojourn store verify`."
        super().__init__(Code.DATA_LOSS, "JOURNAL_DAMAGED", message)


def unopenable(place: object, error: BaseException) -> StartupError:
    cause = error.strerror if isinstance(error, OSError) else error.__cause__ or error
    remedy = ". Run `sojourn store verify --rebuild`" if isinstance(error, Damaged) else ""
    return StartupError(f"cannot open the database {place}: {cause}{remedy}")


class Quarantined(Damaged):
    """Reading it would crash the server. It is listed and deleted as a damaged session is."""

    def __init__(self, session_id: str) -> None:
        remedy = "delete it, or mend the cause and run `sojourn store verify --rebuild`"
        message = f"the session {session_id!r} crashes a server that loads it: {remedy}"
        Fault.__init__(self, Code.DATA_LOSS, "CRASH_LOOP", message)


class Unwritable(Exception):
    """The database works, but it can never take what was to be written."""


class Database(Protocol):
    next_position: str
    """SQL for a number that orders the commits of the tenant in `column2`."""
    horizon: str
    """SQL for a number that every commit yet to come will be at or above."""
    equals: str
    """SQL that pins the column {0} to one value, given for each ?, so that its index is used."""
    one_at_a_time: Sequence[Write]
    """Put first in a transaction, these make it wait for others that begin the same way."""

    async def fetch(self, sql: str, *parameters: object) -> Sequence[Row]:
        """Sees every transaction that has returned. Raises StoreError or Damaged."""

    async def transact(self, writes: Sequence[Write], *, erasing: bool = False) -> None:
        """Makes all of the writes durable, or none. Only a StoreError leaves that in doubt.

        With `erasing`, they may use the room that is kept for deleting on a full disk.
        """

    async def scrub(self) -> bool:
        """Removes what deleted rows leave behind on disk. False asks to be called again later."""

    def converting(self) -> AbstractAsyncContextManager[object]:
        """Waits until no other server is converting the store, and then keeps them waiting."""

    async def announce(self, address: str) -> None:
        """Tells others who open the database where this server listens."""

    async def close(self) -> None: ...


def marks(count: int) -> str:
    return ",".join("?" * count)
