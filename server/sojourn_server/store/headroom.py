"""Keeps enough of the disk free for SQLite to delete, which it does by writing to its log.

The file may grow only while the disk could take the growth twice: once in the log, and once in
the file. Against other programs that fill the disk, a nameless file holds a reserve.
"""

import contextlib
import os
import resource
import sqlite3
import sys
import tempfile
from pathlib import Path

# Erasing the largest event writes as much to the log.
_RESERVE_BYTES = 48 * 1024 * 1024
_LOOK_EVERY_BYTES = 1024 * 1024
_BYTES_PER_COMMIT = 16 * 1024
_MOST_PAGES = 2**32 - 2


class Headroom:
    def __init__(self, db: sqlite3.Connection, path: Path) -> None:
        self._db = db
        self._path = path
        (self._page_size,) = db.execute("PRAGMA page_size").fetchone()
        self._reserve = tempfile.TemporaryFile(dir=path.parent, buffering=0)  # noqa: SIM115
        self._reserved = False
        self._until_look = 0

    def before_storing(self, size: int) -> None:
        self._until_look -= size + _BYTES_PER_COMMIT
        if self._until_look < 0:
            self._until_look = _LOOK_EVERY_BYTES
            self._limit_growth()

    def before_erasing(self) -> None:
        """A deletion may need a page for its tombstone before it frees any."""
        self._db.execute(f"PRAGMA max_page_count={_MOST_PAGES}")
        self._until_look = 0

    def release(self) -> None:
        """Gives the reserve to the log."""
        self._reserve.truncate(0)
        self._reserved, self._until_look = False, 0

    def close(self) -> None:
        self._reserve.close()

    def _limit_growth(self) -> None:
        disk = os.fstatvfs(self._reserve.fileno())
        free = disk.f_bavail * disk.f_frsize
        reserve = min(_RESERVE_BYTES, disk.f_blocks * disk.f_frsize // 4)
        if not self._reserved:
            if free >= 2 * reserve:
                with contextlib.suppress(OSError):
                    self._take(reserve)
            free = max(free - reserve, 0)
        # Some file systems do not tell their size.
        most = self._path.stat().st_size + free // 2 if disk.f_blocks else sys.maxsize
        if (allowed := resource.getrlimit(resource.RLIMIT_FSIZE)[0]) != resource.RLIM_INFINITY:
            most = min(most, allowed - _LOOK_EVERY_BYTES // 16)
        # SQLite takes a limit below the file's size for that size.
        pages = min(max(most // self._page_size, 1), _MOST_PAGES)
        self._db.execute(f"PRAGMA max_page_count={pages}")

    def _take(self, size: int) -> None:
        if sys.platform == "linux":
            os.posix_fallocate(self._reserve.fileno(), 0, size)
        else:
            os.pwrite(self._reserve.fileno(), bytes(size), 0)
        self._reserved = True
