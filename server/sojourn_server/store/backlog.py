"""How the calls for workers stand in the whole store."""

from typing import NamedTuple

from sojourn_server.clock import now_ms
from sojourn_server.store.database import Database

_COUNT = """SELECT count(*), count(nullif(holder, '')), min(CASE WHEN holder = '' THEN since_ms END)
    FROM worker_calls WHERE name = ?"""


class Backlog(NamedTuple):
    waiting: int
    running: int
    longest_wait: float
    """In seconds, or 0 where no call waits."""


async def backlog_of(database: Database, name: str) -> Backlog:
    ((calls, running, since_ms),) = await database.fetch(_COUNT, name)
    waited_ms = 0 if since_ms is None else max(now_ms() - since_ms, 0)
    return Backlog(calls - running, running, waited_ms / 1000)
