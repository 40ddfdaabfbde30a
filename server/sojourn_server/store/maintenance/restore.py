"""Puts a backup in the place of a store, once a copy of it has been verified."""

import contextlib
import itertools
import os
import sqlite3
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from sojourn_server.config import Config
from sojourn_server.errors import StartupError, StoreInUse
from sojourn_server.store import schema
from sojourn_server.store.maintenance.audit import Flaw
from sojourn_server.store.maintenance.backup import backup
from sojourn_server.store.maintenance.progress import Progress
from sojourn_server.store.maintenance.verify import Tally, verify
from sojourn_server.store.maintenance.view import open_view, sqlite_moment
from sojourn_server.store.postgres_url import read_url
from sojourn_server.store.sqlite import claim
from sojourn_server.store.store import is_postgres

_TABLES = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite%'"
_LOGS = ("-wal", "-shm", "-journal")
_BUSY_TIMEOUT = 2.0


class Restored(NamedTuple):
    tally: Tally
    place: str
    replaced: Path | None
    """Where the data that was in the store is kept."""


async def restore(
    config: Config,
    file: Path,
    progress: Progress,
    report: Callable[[Flaw, bool], None],
    *,
    over_data: bool,
    despite_damage: bool,
) -> Restored:
    """The store is changed whole or not at all, and the backup is only read."""
    source = replace(config, store=str(file.absolute()))
    async with open_view(source):
        pass

    async def verified_copy(folder: str) -> tuple[Config, Tally]:
        damage: list[Flaw] = []

        def note(flaw: Flaw, mended: bool) -> None:
            damage.extend(() if flaw.mend else [flaw])
            report(flaw, mended)

        backup(source, copied := Path(folder, "restored"), progress)
        copy = replace(config, store=str(copied))
        tally = await verify(copy, progress, note, rebuild=False)
        if damage and not despite_damage:
            raise StartupError(
                f"{file} is damaged, so nothing was restored: "
                "take another backup, or accept that with --despite-damage"
            )
        return copy, tally

    if is_postgres(config.store):
        if over_data:
            raise StartupError(
                "--replace is for SQLite: give PostgreSQL an empty database or schema"
            )
        # This import needs the PostgreSQL extra.
        from sojourn_server.store.maintenance import copy as copying

        with tempfile.TemporaryDirectory(prefix="sojourn-restore-") as folder:
            copy, tally = await verified_copy(folder)
            await copying.copy(copy, config.store, progress)
        return Restored(tally, read_url(config.store).shown, None)

    path = config.path(config.store).resolve()
    if path.exists() and path.samefile(file):
        raise StartupError(f"{file} is the store itself")
    try:
        with contextlib.ExitStack() as stack:
            stack.callback(os.close, _claim(path))
            if (has_data := _has_data(path)) and not over_data:
                raise StartupError(f"{path} holds data: give --replace to set that aside")
            staging = tempfile.TemporaryDirectory(prefix=".sojourn-restore-", dir=path.parent)
            copy, tally = await verified_copy(stack.enter_context(staging))
            return Restored(tally, str(path), _swap(Path(copy.store), path, keep=has_data))
    except OSError as error:
        raise StartupError(f"cannot restore to {path}: {error.strerror}") from None


def _claim(path: Path) -> int:
    if not path.parent.is_dir():
        raise StartupError(f"there is no folder {path.parent}")
    if path.is_dir():
        raise StartupError(f"{path} is a folder")
    try:
        return claim(path)
    except StoreInUse:
        raise StartupError(f"a Sojourn server is using {path}: stop it first") from None


def _has_data(path: Path) -> bool:
    """A file that cannot be read may hold anything, and so may a log, behind a damaged part."""
    if _written_logs(path):
        return True
    try:
        with sqlite_moment(path) as db:
            tables = [name for (name,) in db.execute(_TABLES).fetchall()]
            return any(db.execute(f"SELECT 1 FROM {table} LIMIT 1").fetchall() for table in tables)
    except schema.NoStore:
        return False
    except StartupError:
        return True


def _logs_of(path: Path) -> dict[str, Path]:
    return {end: log for end in _LOGS if (log := Path(f"{path}{end}")).exists()}


def _written_logs(path: Path) -> dict[str, Path]:
    return {end: log for end, log in _logs_of(path).items() if end != "-shm" and log.stat().st_size}


def _swap(new: Path, path: Path, *, keep: bool) -> Path | None:
    """At each step the path has a whole store, so a crash leaves the old one or the new."""
    if not os.geteuid():
        # Otherwise a restore under sudo would leave a file that the server cannot open.
        os.chown(new, path.stat().st_uid, path.stat().st_gid)
    kept = _free_name(path) if keep else None
    with contextlib.ExitStack() as stack:

        def set_aside(file: Path, name: Path) -> None:
            os.link(file, name)
            stack.callback(put_back, file, name)

        def put_back(file: Path, name: Path) -> None:
            """It does nothing once the new file has taken its place."""
            if new.exists():
                if not file.exists():
                    os.link(name, file)
                name.unlink()

        # SQLite removes a log even where damage has kept some of its commits out of the file.
        for end, log in _written_logs(path).items() if kept else ():
            set_aside(log, Path(f"{kept}{end}"))
        if path.stat().st_size:
            _end_log(path)
        if kept:
            set_aside(path, kept)
        _sync(path.parent)
        # SQLite would take what is left of the old log for the new file's own.
        for log in _logs_of(path).values():
            log.unlink()
        _sync(path.parent)
        new.replace(path)
    _sync(path.parent)
    return kept


def _end_log(path: Path) -> None:
    """Moves the log's commits into the file, unless that is too damaged to take them."""
    try:
        with contextlib.closing(sqlite3.connect(path, timeout=_BUSY_TIMEOUT)) as db:
            db.execute("PRAGMA journal_mode=DELETE")
    except sqlite3.Error as error:
        if error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_BUSY:
            raise StartupError(f"another program has {path} open: let it finish first") from None


def _free_name(path: Path) -> Path:
    names = (Path(f"{path}.replaced-{number}") for number in itertools.count(1))
    return next(name for name in names if not (os.path.lexists(name) or _logs_of(name)))


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
