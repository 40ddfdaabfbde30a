"""Keeps track of the files that a config reads, to tell when one has changed."""

import contextlib
import hashlib
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

_MAX_DIGESTED_BYTES = 16 << 20


@dataclass(frozen=True)
class Stamp:
    status: tuple[int, ...] | None
    """It differs after any write or replacement of a file, and is None where there is no file."""
    digest: bytes | None = field(default=None, compare=False)
    """What the file holds, or the names in the folder, where that was read."""

    def holds_the_same(self, other: "Stamp") -> bool:
        """A deployment often writes every file anew, also those that it does not change."""
        return self.digest == other.digest if self.digest and other.digest else self == other


Stamps = dict[Path, Stamp]

_NOTES: ContextVar[list[Stamps]] = ContextVar("files")
# Python imports a module once in a process, so this is shared by all of its servers.
_imported: Stamps = {}


def stamp(path: Path) -> Stamp:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return Stamp(None)
    return Stamp((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


def _with_digest(path: Path) -> Stamp:
    status, content = stamp(path).status, None
    with contextlib.suppress(OSError, ValueError):
        if path.is_dir():
            content = repr(sorted(child.name for child in path.iterdir())).encode()
        # Reading a pipe would take its text from the reader that it is meant for.
        elif path.is_file() and path.stat().st_size <= _MAX_DIGESTED_BYTES:
            content = path.read_bytes()
    return Stamp(status, None if content is None else hashlib.sha256(content).digest())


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
        if path not in stamps:
            stamps[path] = _with_digest(path)
    return path


def note_module(name: str, folder: str) -> None:
    """Call it after trying to import a module."""
    if (file := _file_of(name)) is None:
        noted(Path(folder, name.replace(".", "/") + ".py"))
    elif noted(file) not in _imported:
        _imported[file] = _with_digest(file)


def is_outdated(module: str) -> bool:
    file = _file_of(module)
    return file is not None and bool(outdated_modules({file: _with_digest(file)}))


def _file_of(module: str) -> Path | None:
    return Path(file) if (file := getattr(sys.modules.get(module), "__file__", None)) else None


def restamped(stamps: Stamps) -> Stamps:
    return {path: stamp(path) for path in stamps}


def edited(before: Stamps, after: Stamps) -> list[Path]:
    """The files in both that differ, and that a reload reads again."""
    return [path for path in _differing(before, after) if not is_module(path)]


def is_module(path: Path) -> bool:
    return path in _imported


def outdated_modules(stamps: Stamps) -> list[Path]:
    """Those of the files that Python has imported, and that have changed since."""
    return _differing(_imported, stamps)


def _differing(before: Stamps, after: Stamps) -> list[Path]:
    return [path for path, now in after.items() if not before.get(path, now).holds_the_same(now)]
