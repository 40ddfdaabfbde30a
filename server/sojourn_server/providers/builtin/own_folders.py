"""Makes an instance's own folders, copies them for an import, and removes them on deletion.

Each is noted on its own disk before it is made. So a folder that was there already is never
removed, and every node can finish what a crash or another node has left.
"""

import contextlib
import functools
import logging
import os
import shutil
import uuid
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import msgspec

from sojourn_server.config import Config
from sojourn_server.config.bindings import stays_inside
from sojourn_server.config.commands import INSTANCE, fixed_part, instance_name
from sojourn_server.tools.threads import Threads

NOTES = ".sojourn-instances"
"""It lies beside the folders, since a command such as `git clone` needs its own to be empty."""

log = logging.getLogger(__name__)


class _Note(NamedTuple):
    tenant: str
    session_id: str
    folder: str


def own_part(path: Path, name: str) -> Path:
    """The first folder on the way to `path` that has the instance's name is its own."""
    return next((each for each in reversed(path.parents) if name in each.name), path)


def make(top: Path, path: Path, tenant: str, session_id: str) -> None:
    own = own_part(path.relative_to(top), name := instance_name(tenant, session_id))
    if not os.path.lexists(top / own):
        (top / NOTES).mkdir(parents=True, exist_ok=True)
        with (top / NOTES / name).open("ab") as notes:
            notes.write(b"\n" + msgspec.json.encode(_Note(tenant, session_id, str(own))))
    path.mkdir(parents=True, exist_ok=True)


class OwnFolders:
    def __init__(self, config: Callable[[], Config]) -> None:
        self._config = config
        self._read_from: Config | None = None
        self._places = set[Path]()
        self._threads = Threads("folders")

    def _places_of_notes(self) -> list[Path]:
        if (config := self._config()) is not self._read_from:
            cwds = (cwd for cwd in config.cwds if INSTANCE in cwd)
            self._places |= {config.path(fixed_part(cwd)) / NOTES for cwd in cwds}
            self._read_from = config
        return list(self._places)

    async def remove(self, tenant: str, session_ids: Iterable[str]) -> None:
        """It never raises. What cannot be removed now keeps its note, and is tried again."""
        places = self._places_of_notes()
        files = [place / instance_name(tenant, each) for each in session_ids for place in places]
        if files := [file for file in files if os.path.lexists(file)]:
            await self._threads.run(lambda: list(map(_remove_noted, files)))

    async def copy(self, tenant: str, original_id: str, session_id: str) -> bool:
        """Gives an instance that is yet to begin the folders of its original. Raises OSError."""
        files = [place / instance_name(tenant, original_id) for place in self._places_of_notes()]
        files = [file for file in files if original_id != session_id and os.path.lexists(file)]
        for file in files:
            await self._threads.run(functools.partial(_copy_noted, file, session_id))
        return bool(files)

    async def remove_deleted(self, is_deleted: Callable[[str, str], Awaitable[bool]]) -> None:
        for place in self._places_of_notes():
            for tenant, session_id in await self._threads.run(functools.partial(_instances, place)):
                if await is_deleted(tenant, session_id):
                    await self.remove(tenant, [session_id])


def _instances(place: Path) -> set[tuple[str, str]]:
    found = set[tuple[str, str]]()
    for file in place.glob("*"):
        with contextlib.suppress(OSError):
            found.update((note.tenant, note.session_id) for note in _read(file))
    return found


def _read(file: Path) -> list[_Note]:
    """Only a line that `make` could have written counts."""
    notes = []
    for line in file.read_bytes().splitlines():
        with contextlib.suppress(ValueError):
            note = msgspec.json.decode(line, type=_Note)
            is_own = instance_name(note.tenant, note.session_id) == file.name
            if is_own and stays_inside(note.folder) and file.name in Path(note.folder).name:
                notes.append(note)
    return notes


def _copy_noted(file: Path, session_id: str) -> None:
    top = Path(os.path.realpath(file.parents[1]))
    for note in dict.fromkeys(_read(file)):
        target = top / note.folder.replace(file.name, instance_name(note.tenant, session_id))
        if _is_inside(source := top / note.folder, top) and not any(target.glob("*")):
            # Half of a copy, which a crash can leave, must not pass for the folder.
            part = target.with_name(f"{target.name}.{uuid.uuid4().hex}")
            for path in (target, part):
                make(top, path, note.tenant, session_id)
            shutil.copytree(source, part, symlinks=True, ignore=_special, dirs_exist_ok=True)
            part.replace(target)


def _special(folder: str, names: list[str]) -> list[str]:
    """Pipes and sockets belong to the processes of the original."""
    paths = (Path(folder, name) for name in names)
    return [p.name for p in paths if not (p.is_symlink() or p.is_dir() or p.is_file())]


def _is_inside(path: Path, top: Path) -> bool:
    return path.is_dir() and not path.is_symlink() and path.resolve().is_relative_to(top)


def _remove_noted(file: Path) -> None:
    top = Path(os.path.realpath(file.parents[1]))
    try:
        for path in (top / note.folder for note in _read(file)):
            if _is_inside(path, top):
                _remove_tree(path)
        file.unlink()
    except FileNotFoundError:
        pass  # Another removal is under way, or has ended.
    except (OSError, RecursionError) as error:
        log.warning("a deleted instance's folder under %s is not yet removed: %r", top, error)


def _remove_tree(path: Path) -> None:
    try:
        shutil.rmtree(path)
    except PermissionError:
        # Some programs, such as Go, make their folders read-only.
        path.chmod(0o700)
        for above, names, _ in os.walk(path):
            for folder in (Path(above, name) for name in names):
                if not folder.is_symlink():
                    folder.chmod(0o700)
        shutil.rmtree(path)
