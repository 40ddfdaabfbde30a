"""Reads a session's row as a `Stored`, also where part of it is damaged."""

import contextlib

from sojourn_server.store.database import Damaged, Database, Row
from sojourn_server.store.journal import SessionRef, Stored
from sojourn_server.store.reader import NOT_DELETED
from sojourn_server.store.rows import sound

LAST_SEQ = "(SELECT max(seq) FROM events WHERE session = s.key)"
LEASED = "EXISTS (SELECT 1 FROM leases WHERE tenant = s.tenant AND id = s.id)"
STORED_COLUMNS = f"""s.key, s.tenant, s.id, {LAST_SEQ}, {LEASED},
    (SELECT state FROM snapshots WHERE session = s.key),
    (SELECT checksum FROM snapshots WHERE session = s.key)"""


def stored_of(row: Row) -> Stored:
    """A snapshot that fails its checksum is left out, so the journal is folded in its place."""
    saved = row[5] if sound(row[5], row[6]) else None
    return Stored(SessionRef(*row[:3]), row[3] or 0, saved, bool(row[4]), damaged=not row[3])


async def stored_around_damage(database: Database, ref: SessionRef) -> Stored:
    """As much as can be read of a session, after a query for it has met damage."""
    source = """(SELECT CAST(? AS BIGINT) AS key, CAST(? AS TEXT) AS tenant,
        CAST(? AS TEXT) AS id) AS s"""
    for columns in (STORED_COLUMNS, f"s.key, s.tenant, s.id, {LAST_SEQ}, {LEASED}, NULL, NULL"):
        with contextlib.suppress(Damaged):
            return stored_of((await database.fetch(f"SELECT {columns} FROM {source}", *ref))[0])
    return Stored(ref, 0, None, damaged=True)


async def stored_by_key(database: Database, tenant: str, key: int) -> Stored | None:
    # The second query is slow, but reads only an index.
    for match in ("key = ?", "key + 0 = ? ORDER BY id"):
        with contextlib.suppress(Damaged):
            sql = f"""SELECT key, tenant, id FROM sessions s
                WHERE tenant = ? AND {NOT_DELETED} AND {match}"""
            rows = await database.fetch(sql, tenant, key)
            return await stored_around_damage(database, SessionRef(*rows[0])) if rows else None
    return None
