"""Writes the readable rows of a malformed SQLite file to a new one, which takes its place.

SQLite can neither remove a damaged page from a tree nor write through it, so nothing less mends it.
"""

import contextlib
import os
import sqlite3
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from sojourn_server.errors import StartupError
from sojourn_server.store import schema
from sojourn_server.store.database import marks
from sojourn_server.store.maintenance.orphans import copy_orphans
from sojourn_server.store.maintenance.view import sqlite_moment
from sojourn_server.store.sqlite import claim, is_damage

_SCHEMA = "SELECT type, name, sql FROM sqlite_master WHERE sql IS NOT NULL ORDER BY type DESC"
_KEY = "SELECT name FROM pragma_table_info(?) WHERE pk ORDER BY pk"
_INDEXES = "SELECT name FROM pragma_index_list(?) WHERE NOT partial"
_NAMES = "SELECT key, tenant, id FROM sessions ORDER BY tenant, id"
# The check of the session then derives the rest of the row from its journal.
_BARE_SESSION = """INSERT OR IGNORE INTO sessions
    (key, tenant, id, changed_ms, status, needs_server, has_loops, is_workflow)
    VALUES (?, ?, ?, ?, 0, 0, 0, 0)"""
_PLACES = "SELECT session, seq FROM events ORDER BY session, seq"
# It has no checksum, so a journal that has lost its end cannot pass for a shorter one.
_LOST_EVENT = "INSERT OR IGNORE INTO events (session, seq, kind, body) VALUES (?, ?, 0, x'')"


class Rewritten(NamedTuple):
    old: Path
    """The old file's new name. It is kept, in case more can be saved from it."""
    lost: dict[str, int | None]
    """By table of data, how many rows could not be read, or None where nothing tells."""


def rewrite_if_malformed(path: Path) -> Rewritten | None:
    path = path.resolve()
    with sqlite_moment(path) as source, contextlib.suppress(sqlite3.DatabaseError):
        schema.check_not_newer(str(path), source.execute("PRAGMA user_version").fetchone()[0])
        if source.execute("PRAGMA integrity_check(1)").fetchone() == ("ok",):
            return None
    if os.path.lexists(old := path.with_name(f"{path.name}.damaged")):
        raise StartupError(f"{old} exists already: move it away, or remove it")
    try:
        with contextlib.ExitStack() as stack:
            stack.callback(os.close, claim(path))
            folder = stack.enter_context(tempfile.TemporaryDirectory(dir=path.parent))
            (new := Path(folder, "new")).touch(0o600)
            lost = _copy(path, new)
            os.link(path, old)
            new.replace(path)
            stack.callback(os.close, descriptor := os.open(path.parent, os.O_RDONLY))
            os.fsync(descriptor)
    except (sqlite3.Error, OSError) as error:
        raise StartupError(f"cannot write {path} anew: {error}") from None
    return Rewritten(old, lost)


def _copy(path: Path, new: Path) -> dict[str, int | None]:
    with (
        contextlib.closing(sqlite3.connect(path, isolation_level=None)) as source,
        contextlib.closing(sqlite3.connect(new, isolation_level=None)) as target,
    ):
        # This ends the old file's log, which SQLite would take for the new file's own.
        source.execute("PRAGMA journal_mode=DELETE")
        target.execute("PRAGMA secure_delete=ON")
        target.execute("BEGIN")
        for stamp in ("application_id", "user_version"):
            target.execute(f"PRAGMA {stamp}={source.execute(f'PRAGMA {stamp}').fetchone()[0]}")
        torn = []
        for kind, name, sql in source.execute(_SCHEMA).fetchall():
            if not name.startswith("sqlite_"):
                target.execute(sql)
                clustered = "WITHOUT ROWID" in sql
                if kind == "table" and not _copy_table(source, target, name, clustered=clustered):
                    torn.append(name)
        copy_orphans(path, source, target, torn)
        lost = {name: _missing(source, target, name) for name in torn if name in schema.DATA}
        now_ms = time.time_ns() // 1_000_000
        target.executemany(_BARE_SESSION, ((*row, now_ms) for row in _readable(source, _NAMES)))
        target.executemany(_LOST_EVENT, _readable(source, _PLACES))
        target.execute("COMMIT")
    return {name: count for name, count in lost.items() if count != 0}


def _missing(source: sqlite3.Connection, target: sqlite3.Connection, table: str) -> int | None:
    """A sound index still knows how many rows its table had."""
    (copied,) = target.execute(f"SELECT count(*) FROM {table}").fetchone()
    for (index,) in source.execute(_INDEXES, [table]).fetchall():
        for (count,) in _readable(source, f"SELECT count(1) FROM {table} INDEXED BY {index}"):
            return int(count - copied)
    return None


def _copy_table(
    source: sqlite3.Connection, target: sqlite3.Connection, table: str, *, clustered: bool
) -> bool:
    """Returns whether it could be read from end to end."""
    columns = [row[0] for row in source.execute("SELECT name FROM pragma_table_info(?)", [table])]
    insert = f"INSERT OR IGNORE INTO {table} VALUES ({marks(len(columns))})"
    # A function is given each row as it is read, where a cursor loses the last before an error.
    source.create_function("keep", -1, lambda *row: target.execute(insert, row).rowcount)
    read = f"SELECT keep({', '.join(columns)}) FROM {table}"
    key = [row[0] for row in source.execute(_KEY, [table])] if clustered else ["rowid"]
    for direction in ("ASC", "DESC"):
        order = ", ".join(f"{column} {direction}" for column in key)
        if _runs(source, f"{read} NOT INDEXED ORDER BY {order}"):
            return True
    # What lies between two damaged pages can still be reached through an index.
    names = ", ".join(key)
    for (index,) in source.execute(_INDEXES, [table]).fetchall():
        for row in _readable(source, f"SELECT {names} FROM {table} INDEXED BY {index}"):
            _runs(source, f"{read} WHERE ({names}) = ({marks(len(key))})", *row)
    return False


def _runs(source: sqlite3.Connection, sql: str, *given: object) -> bool:
    try:
        for _ in source.execute(sql, given):
            pass
    except sqlite3.DatabaseError as error:
        if not is_damage(error):
            raise
        return False
    return True


def _readable(source: sqlite3.Connection, sql: str) -> Iterator[tuple[Any, ...]]:
    with contextlib.suppress(sqlite3.DatabaseError):
        yield from source.execute(sql)
