"""Copies a SQLite store to a new file, while a server goes on writing to it."""

import contextlib
import os
import sqlite3
import tempfile
from pathlib import Path

from sojourn_server.config import Config
from sojourn_server.errors import StartupError
from sojourn_server.store.maintenance.progress import Progress
from sojourn_server.store.maintenance.view import sqlite_moment
from sojourn_server.store.schema import NEW_LINEAGE
from sojourn_server.store.store import is_postgres

_PAGES_PER_STEP = 1024


def backup(config: Config, target: Path, progress: Progress) -> None:
    """The file appears whole and synced, or not at all."""
    if is_postgres(config.store):
        raise StartupError("back up PostgreSQL with its own tools, such as pg_dump")
    # SQLite would take a log that lies beside the new file for that file's own.
    for taken in (target, *(Path(f"{target}-{log}") for log in ("wal", "journal"))):
        if os.path.lexists(taken):
            raise StartupError(f"{taken} exists already: choose another name, or remove it")
    if not target.parent.is_dir():
        raise StartupError(f"there is no folder {target.parent}")
    with (
        sqlite_moment(config.path(config.store)) as source,
        tempfile.TemporaryDirectory(prefix=".sojourn-backup-", dir=target.parent) as folder,
    ):
        (partial := Path(folder, "partial")).touch(0o600)
        try:
            _write(source, partial, progress)
        except sqlite3.Error as error:
            raise StartupError(f"cannot back up to {target}: {error}") from None
        # This fails if another backup has taken the name meanwhile.
        target.touch(0o600, exist_ok=False)
        partial.replace(target)
    descriptor = os.open(target.parent, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _write(source: sqlite3.Connection, path: Path, progress: Progress) -> None:
    """The source's open transaction keeps a server's commits from starting the copy over."""
    (pages,) = source.execute("PRAGMA page_count").fetchone()
    with contextlib.closing(sqlite3.connect(path)) as copy, progress("Pages", pages) as advance:
        copy.execute("PRAGMA fullfsync=ON")
        source.backup(copy, pages=_PAGES_PER_STEP, progress=lambda *_: advance(_PAGES_PER_STEP))
        # Format 1 gets its lineage when it is migrated, and damage must not stop a backup.
        with contextlib.suppress(sqlite3.DatabaseError), copy:
            copy.execute(NEW_LINEAGE)
        # In this mode the copy can be read with no other file beside it.
        copy.execute("PRAGMA journal_mode=DELETE")
