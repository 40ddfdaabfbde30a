"""Zeroes the copies of rows that SQLite leaves in a file's unused bytes.

`secure_delete` zeroes a row where it lies. But when SQLite rebalances a tree, the rows that it
moves leave copies in the gap between a page's cell pointers and its cells. Only VACUUM removes
those, and it stops all writes for as long as it takes to copy the file. So the gaps are zeroed
here, by the layout in https://www.sqlite.org/fileformat2.html. SQLite never reads them.

The first erasure of a run goes over the whole file. Later ones visit only what has been written
since, which the write-ahead log tells. All of this runs on the writer's thread.
"""

import os
import sqlite3
import struct
import time

LOG_BYTES = 4 * 1024 * 1024
"""The size at which the write-ahead log is checkpointed."""
_REGION_PAGES = 64
_STEP_SECONDS = 0.005
_LOG_HEADER = struct.Struct(">16x8s8x")
_FRAMES_PER_READ = 256
_PAGE_HEADER = struct.Struct(">B2xHH")
# By a tree page's first byte, this gives the length of its header.
_HEADER_BYTES = {2: 12, 5: 12, 10: 8, 13: 8}


class Fragments:
    def __init__(self, db: sqlite3.Connection, file: int, log: int) -> None:
        self._db = db
        self._file = file
        self._log = log
        (self._page_size,) = db.execute("PRAGMA page_size").fetchone()
        self._frame = struct.Struct(f">II8s8x{self._page_size}x")
        # These are the regions written since the last erasure. Before the first, any may be.
        self._written: set[int] | None = None
        self._owed: set[int] = set()
        self._salt, self._read_to = b"", 0

    def committed(self) -> None:
        """Checkpoints in SQLite's place, since the log must be read before it starts over."""
        if self._written is not None and os.fstat(self._log).st_size > LOG_BYTES:
            self._read_log()
            self._db.execute("PRAGMA wal_checkpoint(PASSIVE)")

    def empty_log(self) -> bool:
        """Moves the log into the file. A reader elsewhere, such as a backup, can prevent that."""
        self._read_log()
        (patience,) = self._db.execute("PRAGMA busy_timeout").fetchone()
        # The wait is short because every commit stands behind it.
        self._db.execute("PRAGMA busy_timeout=10")
        try:
            return not self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
        finally:
            self._db.execute(f"PRAGMA busy_timeout={patience}")

    def begin(self) -> None:
        """Takes on all that has been written so far."""
        if self._written is None:
            self._db.execute("PRAGMA wal_autocheckpoint=0")
            (pages,) = self._db.execute("PRAGMA page_count").fetchone()
            self._written = set(range(pages // _REGION_PAGES + 1))
        self._read_log()
        self._owed |= self._written
        self._written = set()

    def step(self) -> int | None:
        """Works for a moment. Gives the count of regions left, or None if a reader stops it."""
        if not self.empty_log():
            return None
        # With the write lock held and the log empty, nothing else can write to the file.
        self._db.execute("BEGIN IMMEDIATE")
        try:
            if os.fstat(self._log).st_size:
                return None
            until, changed = time.monotonic() + _STEP_SECONDS, False
            pages = os.fstat(self._file).st_size // self._page_size
            while self._owed and time.monotonic() < until:
                region = self._owed.pop()
                try:
                    changed |= self._zero_gaps(region, pages)
                except OSError:
                    self._owed.add(region)
                    raise
            if changed:
                os.fsync(self._file)
        finally:
            self._db.execute("ROLLBACK")
            # A page in the cache still has its fragments, and would bring them back.
            self._db.execute("PRAGMA shrink_memory")
        return len(self._owed)

    def _zero_gaps(self, region: int, pages: int) -> bool:
        size, changed = self._page_size, False
        offset = region * _REGION_PAGES * size
        data = os.pread(self._file, _REGION_PAGES * size, offset)
        for page in range(0, len(data) - size + 1, size):
            kind, cells, gap_end = _PAGE_HEADER.unpack_from(data, page)
            # Overflow and freelist pages begin with a page's number, and no tree page can.
            if kind not in _HEADER_BYTES or int.from_bytes(data[page : page + 4]) <= pages:
                continue
            gap = _HEADER_BYTES[kind] + 2 * cells
            if gap < gap_end <= size and not data.startswith(
                zeros := bytes(gap_end - gap), page + gap
            ):
                pointers = struct.unpack_from(f">{cells}H", data, page + _HEADER_BYTES[kind])
                # Where the header is damaged, what it calls a gap may hold rows.
                if all(gap_end <= pointer < size for pointer in pointers):
                    os.pwrite(self._file, zeros, offset + page + gap)
                    changed = True
        return changed

    def _read_log(self) -> None:
        if self._written is None:
            return
        if len(header := os.pread(self._log, _LOG_HEADER.size, 0)) < _LOG_HEADER.size:
            return
        if (salt := _LOG_HEADER.unpack(header)[0]) != self._salt:
            self._salt, self._read_to = salt, _LOG_HEADER.size
        at, size = self._read_to, self._frame.size
        while len(data := os.pread(self._log, size * _FRAMES_PER_READ, at)) >= size:
            whole = memoryview(data)[: len(data) // size * size]
            for page, ends_commit, frame_salt in self._frame.iter_unpack(whole):
                if frame_salt != salt:
                    return
                self._written.add((page - 1) // _REGION_PAGES)
                at += size
                # Frames after the last commit may yet be overwritten.
                if ends_commit:
                    self._read_to = at
