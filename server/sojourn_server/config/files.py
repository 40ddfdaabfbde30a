"""Keeps track of the files that a config reads, to tell when one has changed."""

import contextlib
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

Stamp = tuple[int, ...] | None
"""It differs after any write or replacement of a file. It is None where there is no such file."""
Stamps = dict[Path, Stamp]

_NOTES: ContextVar[list[Stamps]] = ContextVar("files")
# Python imports a module once in a process, so this is shared by all of its servers.
_imported: Stamps = {}


def stamp(path: Path) -> Stamp:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@contextlib.contextmanager
def noting(stamps: Stamps) -> Iterator[None]:
    """Adds each file that is `noted` within it to `stamps`."""
    token = _NOTES.set(notes := [stamps])
    try:
        yield
    finally:
        # Tasks that began within it have a copy of the variable.
        notes.clear()
        _NOTES.reset(token)


def noted(path: Path) -> Path:
    """Call it before reading a file or a folder, so that no later change goes unseen."""
    for stamps in _NOTES.get(()):
        stamps.setdefault(path, stamp(path))
    return path


def note_module(name: str, folder: str) -> None:
    """Call it after trying to import a module."""
    if file := _file_of(name):
        _imported.setdefault(noted(file), stamp(file))
    else:
        noted(Path(folder, name.replace(".", "/") + ".py"))


def is_outdated(module: str) -> bool:
    return (file := _file_of(module)) is not None and bool(outdated_modules({file: stamp(file)}))


def _file_of(module: str) -> Path | None:
    return Path(file) if (file := getattr(sys.modules.get(module), "__file__", None)) else None


def restamped(stamps: Stamps) -> Stamps:
    return {path: stamp(path) for path in stamps}


def edited(before: Stamps, after: Stamps) -> list[Path]:
    """The files in both that differ, and that a reload reads again."""
    return [p for p, now in after.items() if before.get(p, now) != now and not is_module(p)]


def is_module(path: Path) -> bool:
    return path in _imported


def outdated_modules(stamps: Stamps) -> list[Path]:
    """Those of the files that Python has imported, and that have changed since."""
    return [path for path, now in stamps.items() if _imported.get(path, now) != now]
