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

# Erasing the largest event of format 1 writes as much to the log.
_RESERVE_BYTES = 48 * 1024 * 1024
_ERASING_ONLY_BYTES = 8 * 1024 * 1024
_LOOK_EVERY_BYTES = 1024 * 1024
_BYTES_PER_COMMIT = 16 * 1024
_ERASING_PAGES = 16
_MOST_PAGES = 2**32 - 2


class Headroom:
    def __init__(self, db: sqlite3.Connection, path: Path) -> None:
        self._db = db
        self._path = path
        (self._page_size,) = db.execute("PRAGMA page_size").fetchone()
        self._reserve = tempfile.TemporaryFile(dir=path.parent, buffering=0)  # noqa: SIM115
        disk = os.fstatvfs(self._reserve.fileno())
        self._wanted = min(_RESERVE_BYTES, disk.f_blocks * disk.f_frsize // 4)
        self._held = 0
        self._until_look = 0
        self.refill()

    def before_storing(self, size: int) -> None:
        self._until_look -= size + _BYTES_PER_COMMIT
        if self._until_look < 0:
            self._until_look = _LOOK_EVERY_BYTES
            self._limit_growth()

    def before_erasing(self) -> None:
        """A deletion may need a page for its tombstone before it frees any."""
        self._db.execute(f"PRAGMA max_page_count={_MOST_PAGES}")
        self._until_look = 0

    def release(self, size: int, *, erasing: bool) -> bool:
        """Gives some of the reserve to the log, and says whether there was any to give."""
        kept = 0 if erasing else min(_ERASING_ONLY_BYTES, self._wanted // 2)
        if self._held <= kept:
            return False
        self._held, self._until_look = max(self._held - size, kept), 0
        self._reserve.truncate(self._held)
        return True

    def refill(self) -> None:
        if (size := min(self._wanted - self._held, self._free())) > 0:
            with contextlib.suppress(OSError):
                if sys.platform == "linux":
                    os.posix_fallocate(self._reserve.fileno(), self._held, size)
                else:
                    os.pwrite(self._reserve.fileno(), bytes(size), self._held)
            self._held = os.fstat(self._reserve.fileno()).st_size

    def close(self) -> None:
        self._reserve.close()

    def _free(self) -> int:
        disk = os.fstatvfs(self._reserve.fileno())
        # Some file systems do not tell their size.
        return disk.f_bavail * disk.f_frsize if disk.f_blocks else sys.maxsize

    def _limit_growth(self) -> None:
        spare = max(self._free() + self._held - self._wanted, 0)
        if spare > self._wanted:
            self.refill()
        most = self._path.stat().st_size + spare // 2
        if (allowed := resource.getrlimit(resource.RLIMIT_FSIZE)[0]) != resource.RLIM_INFINITY:
            most = min(most, allowed - _ERASING_PAGES * self._page_size)
        # SQLite takes a limit below the file's size for that size.
        pages = min(max(most // self._page_size, 1), _MOST_PAGES)
        self._db.execute(f"PRAGMA max_page_count={pages}")
