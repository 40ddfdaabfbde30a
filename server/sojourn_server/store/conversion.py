"""Brings the rows of a format-1 store up to format 2, before a server uses it.

It goes in small transactions, each of which can be repeated, and keeps its place in the table
`conversion`. So it needs little memory and log, and goes on from there after a crash.
"""

import contextlib
import logging
from collections.abc import Callable, Sequence

from google.protobuf.message import DecodeError

from sojourn import v1 as pb
from sojourn_server.clock import now_ms
from sojourn_server.core.fold import ACTIVITY
from sojourn_server.core.units import blob_id_of, millis
from sojourn_server.core.workflows.state import agents_of
from sojourn_server.store.blobs import INSERT_PIECE, PIECE_BYTES, piece_rows
from sojourn_server.store.database import Damaged, Database, Row, Write, marks
from sojourn_server.store.failures import FailureChanges
from sojourn_server.store.journal import SET_AGENT
from sojourn_server.store.meter import recount
from sojourn_server.store.rows import KINDS, TOMBSTONE_MARK, checksum, start_of, tombstone

_BATCH_ROWS = 2000
_BATCH_BYTES = 4 * 1024 * 1024
_PLACE = "SELECT session, seq FROM conversion"
# An event can be large, so fewer sessions than rows are read at once.
_BATCH_SESSIONS = 50
_SET_AN_AGENT = "session_created", "session_imported", "agent_updated", "handed_off"
_LATEST = """(SELECT body FROM events WHERE session = s.key AND kind + 0 IN ({})
    ORDER BY seq DESC LIMIT 1)"""
_TELLING_EVENTS = f"""SELECT key, CASE is_workflow
    WHEN 1 THEN {_LATEST.format(KINDS["workflow_opened"])}
    ELSE {_LATEST.format(",".join(str(KINDS[kind]) for kind in _SET_AN_AGENT))} END,
    (SELECT body FROM events WHERE session = s.key AND seq = 1),
    {_LATEST.format(f"{KINDS['session_created']},{KINDS['session_forked']}")},
    {_LATEST.format(",".join(str(KINDS[kind]) for kind in ACTIVITY))}
    FROM sessions s WHERE key IN"""
_SET_START = "UPDATE events SET landmark = ? WHERE session = ? AND seq = 1"
_SET_TIMES = "UPDATE sessions SET created_ms = ?, activity_ms = ? WHERE key = ?"
_ENDS = f"""SELECT session, (SELECT tenant FROM sessions WHERE key = session), body FROM events
    WHERE (session, seq) > (?, ?) AND (session, seq) <= (?, ?)
    AND kind + 0 IN ({KINDS["turn_finished"]}, {KINDS["session_forked"]}) ORDER BY session, seq"""
log = logging.getLogger(__name__)


async def convert(database: Database, new_key: Callable[[], int]) -> None:
    if not await database.fetch(_PLACE):
        return
    async with database.converting():
        # Another node may have done it meanwhile.
        for place in await database.fetch(_PLACE):
            log.warning("upgrading the store to format 2, which reads and writes all of it once")
            keep_place = "UPDATE conversion SET session = ?, seq = ?"
            await _add_checksums(database, "events", "session, seq", place, keep_place)
            await _add_checksums(database, "memories", "tenant, id", ("", ""))
            await _cut_blobs(database, new_key)
            await _describe_sessions(database)
            with contextlib.suppress(Damaged):
                await _digest_tombstones(database)
            await recount(database)
            await _note_gaps(database)
            await database.transact([("DELETE FROM conversion", [()])])


async def _note_gaps(database: Database) -> None:
    """The journals cannot fill the ledger, since they lack deleted sessions and cut replies."""
    for table in ("sessions", "tombstones"):
        sql = f"""INSERT INTO ledger_gaps SELECT DISTINCT tenant, CAST(? AS BIGINT) FROM {table}
            WHERE true ON CONFLICT DO NOTHING"""
        with contextlib.suppress(Damaged):
            await database.transact([(sql, [(now_ms(),)])])


async def _batch(database: Database, table: str, key: str, weight: str, after: Row) -> list[Row]:
    """The next keys with their weights. Around damage, each is as heavy as a whole batch."""
    source = f"FROM {table} WHERE ({key}) > (?, ?) ORDER BY {key} LIMIT {_BATCH_ROWS}"
    try:
        return list(await database.fetch(f"SELECT {key}, {weight} {source}", *after))
    except Damaged:
        return list(await database.fetch(f"SELECT {key}, {_BATCH_BYTES} {source}", *after))


async def _add_checksums(
    database: Database, table: str, key: str, after: Row, keep_place: str = ""
) -> None:
    read = f"SELECT body, {key} FROM {table} WHERE ({key}) > (?, ?) AND ({key}) <= (?, ?)"
    update = f"UPDATE {table} SET checksum = ? WHERE ({key}) = (?, ?) AND checksum IS NULL"

    async def add(keys: Sequence[Row], after: Row) -> None:
        try:
            found = await database.fetch(read, *after, *keys[-1])
            rows = [(checksum(body), *at) for body, *at in found if isinstance(body, bytes)]
            place: list[Write] = [(keep_place, [keys[-1]])] if keep_place else []
            failures = await _failures(database, after, keys[-1]) if table == "events" else []
            await database.transact([(update, rows), *failures, *place])
        except Damaged:
            # Halving finds the rows at fault. With no checksum, they read as damaged.
            if half := len(keys) // 2:
                await add(keys[:half], after)
                await add(keys[half:], keys[half - 1])

    while batch := await _batch(database, table, key, "length(body)", after):
        keys, filled = [], 0
        for row in batch:
            keys.append(row[:2])
            if (filled := filled + (row[2] or 0)) >= _BATCH_BYTES or row is batch[-1]:
                await add(keys, after)
                keys, filled, after = [], 0, row[:2]


async def _failures(database: Database, after: Row, through: Row) -> list[Write]:
    """The rows of the turns that failed among these events."""
    changes: dict[int, FailureChanges] = {}
    # A damaged row of a session must not cost its sound events their checksums.
    with contextlib.suppress(Damaged):
        for key, tenant, body in await database.fetch(_ENDS, *after, *through):
            if tenant is not None:
                changes.setdefault(key, FailureChanges(key, tenant)).take(_event_in(body))
    return [write for each in changes.values() for write in each.writes()]


async def _describe_sessions(database: Database) -> None:
    """Fills in each session's start, and its agent and times from the last events that set them."""

    async def describe(keys: Sequence[int]) -> None:
        try:
            agents, starts, times = list[Row](), list[Row](), list[Row]()
            for start in range(0, len(keys), _BATCH_SESSIONS):
                some = keys[start : start + _BATCH_SESSIONS]
                found = await database.fetch(f"{_TELLING_EVENTS} ({marks(len(some))})", *some)
                agents += [(_agent_in(_event_in(latest)), key) for key, latest, *_ in found]
                starts += [(start_of(_event_in(first)), key) for key, _, first, *_ in found]
                times += [(*map(_time_in, row[3:]), row[0]) for row in found]
            writes = (SET_AGENT, agents), (_SET_START, starts), (_SET_TIMES, times)
            await database.transact(writes)
        except Damaged:
            if half := len(keys) // 2:
                await describe(keys[:half])
                await describe(keys[half:])

    after, sql = (
        0,
        f"SELECT key, agent FROM sessions WHERE key > ? ORDER BY key LIMIT {_BATCH_ROWS}",
    )
    while batch := await database.fetch(sql, after):
        if unnamed := [key for key, agent in batch if agent is None]:
            await describe(unnamed)
        after = batch[-1][0]


def _event_in(body: object) -> pb.Event:
    """It is empty where the row is damaged."""
    with contextlib.suppress(DecodeError):
        return pb.Event.FromString(body if isinstance(body, bytes) else b"")
    return pb.Event()


def _time_in(body: object) -> int | None:
    return millis(_event_in(body).time) or None


def _agent_in(event: pb.Event) -> str | None:
    if (kind := event.WhichOneof("kind")) == "workflow_opened":
        return agents_of(event.workflow_opened.definition)
    return str(getattr(event, kind).agent.name) if kind in _SET_AN_AGENT else None


async def _cut_blobs(database: Database, new_key: Callable[[], int]) -> None:
    after: Row = ("", "")
    while batch := await _batch(database, "blobs", "tenant, id", "length(data)", after):
        for tenant, blob_id, size in batch:
            if size > PIECE_BYTES:
                with contextlib.suppress(Damaged):
                    await _cut_blob(database, tenant, blob_id, new_key())
        after = batch[-1][:2]


async def _cut_blob(database: Database, tenant: str, blob_id: str, key: int) -> None:
    where = "WHERE tenant = ? AND id = ?"
    ((data,),) = await database.fetch(f"SELECT data FROM blobs {where}", tenant, blob_id)
    # A blob that is damaged stays as it is, or its pieces would pass for sound.
    if isinstance(data, bytes) and len(data) > PIECE_BYTES and blob_id_of(data) == blob_id:
        point = f"UPDATE blobs SET data = ?, size = ?, pieces = ? {where}"
        await database.transact(
            [
                (point, [(b"", len(data), key, tenant, blob_id)]),
                *((INSERT_PIECE, rows) for rows in piece_rows(key, data)),
            ]
        )


async def _digest_tombstones(database: Database) -> None:
    after: Row = ("", "")
    while batch := await _batch(database, "tombstones", "tenant, id", "0", after):
        plain = [row[:2] for row in batch if not row[1].startswith(TOMBSTONE_MARK)]
        digest = "UPDATE tombstones SET id = ? WHERE tenant = ? AND id = ?"
        await database.transact([(digest, [(tombstone(*row)[1], *row) for row in plain])])
        after = batch[-1][:2]
