"""Saves the rows of SQLite pages that are sound, but hung from a page that is not.

SQLite can read such a page once it is told that the page is the root of a table. That is done in
a transaction which is rolled back, so the damaged file does not change.
"""

import contextlib
import re
import sqlite3
from collections.abc import Sequence
from pathlib import Path

from sojourn_server.store.database import marks

_ORPHAN = re.compile(r"Page (\d+)(?: is|:) never used")
_TABLE_LEAF = b"\x0d"
_COLUMNS = 'SELECT type, "notnull" FROM pragma_table_info(?)'
_TYPES = {"INTEGER": int, "TEXT": str, "BLOB": bytes}


def copy_orphans(
    path: Path, source: sqlite3.Connection, target: sqlite3.Connection, torn: Sequence[str]
) -> None:
    """A page does not say whose it is, so it goes to the torn table whose types its rows have."""
    shapes = {table: source.execute(_COLUMNS, [table]).fetchall() for table in torn}
    pages = _orphan_leaves(path, source) if torn else []
    source.execute("BEGIN")
    try:
        for page in pages:
            for table, shape in shapes.items():
                rows = _rows(source, table, page)
                if rows and all(_fits(row, shape) for row in rows):
                    insert = f"INSERT OR IGNORE INTO {table} VALUES ({marks(len(shape))})"
                    target.executemany(insert, rows)
                    break
    finally:
        source.rollback()
        source.execute("PRAGMA writable_schema=RESET")


def _orphan_leaves(path: Path, source: sqlite3.Connection) -> list[int]:
    (size,) = source.execute("PRAGMA page_size").fetchone()
    report: list[str] = []
    # The check of the trees comes first, and the check of the rows then stops at the damage.
    source.create_function("note", 1, report.append)
    with contextlib.suppress(sqlite3.DatabaseError):
        source.execute(
            f"SELECT note(integrity_check) FROM pragma_integrity_check({2**31 - 1})"
        ).fetchall()
    leaves = []
    with path.open("rb") as file:
        for page in map(int, _ORPHAN.findall("\n".join(report))):
            file.seek((page - 1) * size)
            if file.read(1) == _TABLE_LEAF:
                leaves.append(page)
    return leaves


def _rows(source: sqlite3.Connection, table: str, page: int) -> list[tuple[object, ...]]:
    move = "UPDATE sqlite_master SET rootpage = ? WHERE name = ?"
    source.execute("PRAGMA writable_schema=ON")
    source.execute(move, [page, table])
    source.execute("PRAGMA writable_schema=RESET")
    try:
        return source.execute(f"SELECT * FROM {table} NOT INDEXED").fetchall()
    except sqlite3.DatabaseError:
        return []


def _fits(row: Sequence[object], shape: Sequence[tuple[str, int]]) -> bool:
    return all(
        isinstance(value, _TYPES[kind]) or (value is None and not required)
        for value, (kind, required) in zip(row, shape, strict=True)
    )
