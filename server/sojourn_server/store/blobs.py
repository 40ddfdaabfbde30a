"""Files and long results, by the hash of their bytes.

A small blob lies in its row of `blobs`, and is checked by that hash. A large one lies in pieces
with checksums. They are staged first, and the commit that names the blob only adds its row.
"""

import io
from collections.abc import Callable, Collection, Iterator, Mapping

from sojourn_server.core.units import blob_id_of
from sojourn_server.store.database import Damaged, Database, Row, Write, marks
from sojourn_server.store.leases import Leases
from sojourn_server.store.meter import Meter
from sojourn_server.store.rows import checksum, sound
from sojourn_server.store.slices import SLICE_BYTES, SLICE_ROWS
from sojourn_server.store.sweeper import UNSTAGE, Sweeper
from sojourn_server.store.writer import Lane, Writer

PIECE_BYTES = 64 * 1024
"""It is part of the stored format."""
INSERT_PIECE = "INSERT INTO blob_pieces VALUES (?, ?, ?, ?)"
_INSERT_SMALL = "INSERT INTO blobs VALUES (?, ?, ?, NULL, NULL) ON CONFLICT DO NOTHING"
# It inserts nothing if this node lost its lease half-way, and then the commit fails.
_INSERT_LARGE = """INSERT INTO blobs SELECT tenant, ?, ?, ?, session FROM staged
    WHERE session = ? AND node = ? ON CONFLICT DO NOTHING"""
_KEEP_PIECES = f"{UNSTAGE} AND session = (SELECT pieces FROM blobs WHERE tenant = ? AND id = ?)"
_INSERT_REF = "INSERT INTO blob_refs VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING"
_OF_SESSION = "blob_refs r JOIN blobs b ON b.tenant = r.tenant AND b.id = r.id WHERE session = ?"
_READ = """SELECT number, data, checksum FROM blob_pieces
    WHERE blob = ? AND number >= ? AND number < ? ORDER BY number"""
_PIECES_PER_SLICE = SLICE_BYTES // PIECE_BYTES

NewBlobs = Mapping[str, tuple[int, bytes]]
"""By its id, the first event that names each blob, and its bytes."""


def too_large_for_commit(blobs: NewBlobs) -> set[str]:
    """The ids of those that must be stored in pieces, ahead of their commit."""
    large, size = set(), 0
    for blob_id, (_, data) in blobs.items():
        if len(data) <= PIECE_BYTES and (size < SLICE_BYTES or not data):
            size += len(data)
        else:
            large.add(blob_id)
    return large


def piece_rows(key: int, data: bytes) -> Iterator[list[Row]]:
    """The rows of `blob_pieces`, a slice at a time."""
    for start in range(0, len(data), SLICE_BYTES):
        places = range(start, min(start + SLICE_BYTES, len(data)), PIECE_BYTES)
        pieces = ((at // PIECE_BYTES, data[at : at + PIECE_BYTES]) for at in places)
        yield [(key, number, checksum(piece), piece) for number, piece in pieces]


class Blobs:
    def __init__(
        self,
        database: Database,
        writer: Writer,
        leases: Leases,
        meter: Meter,
        sweeper: Sweeper,
        new_key: Callable[[], int],
    ) -> None:
        self._database = database
        self._writer = writer
        self._leases = leases
        self._meter = meter
        self._sweeper = sweeper
        self._new_key = new_key

    async def large(self, tenant: str, blob_id: str, data: bytes, staged: list[int]) -> list[Write]:
        """Stores the pieces, and gives the writes that make a blob of them.

        Their key is added to `staged`, which must be given to `release` whatever happens.
        """
        staged.append(key := self._new_key())
        first = [self._sweeper.stage(key, tenant)]
        for rows in piece_rows(key, data):
            await self._writer.write([*first, (INSERT_PIECE, rows)], Lane.LARGE, tenant)
            first = []
        return [
            (_INSERT_LARGE, [(blob_id, b"", len(data), key, self._leases.node)]),
            (_KEEP_PIECES, [(key, tenant, blob_id)]),
        ]

    def release(self, staged: list[int]) -> None:
        """Pieces stay staged if their commit failed, or if the tenant had the blob already."""
        self._sweeper.later(staged)

    def writes(
        self, session: int, tenant: str, blobs: NewBlobs, large: Collection[str]
    ) -> list[Write]:
        """Stores those that are not `large`, and makes the session refer to them all."""
        small = [(tenant, name, data) for name, (_, data) in blobs.items() if name not in large]
        sizes = {name: len(data) for name, (_, data) in blobs.items()}
        return [
            (_INSERT_SMALL, small),
            self._meter.add_blobs(tenant, session, sizes),
            (_INSERT_REF, [(session, tenant, name, seq) for name, (seq, _) in blobs.items()]),
        ]

    async def read(
        self, session: int, blob_id: str, offset: int, most: int
    ) -> tuple[bytes, int] | None:
        sql = f"SELECT data, size, pieces FROM {_OF_SESSION} AND r.id = ?"
        if not (rows := await self._database.fetch(sql, session, blob_id)):
            return None
        data, size, key = rows[0]
        if key is None:
            if not isinstance(data, bytes) or blob_id_of(data) != blob_id:
                raise Damaged(f"the blob {blob_id} does not match its hash")
            return data[offset : offset + most], len(data)
        if (
            part := await self._read_pieces(key, size, offset, min(offset + most, size))
        ) is not None:
            return part, size
        if await self._database.fetch(sql, session, blob_id):
            raise Damaged(f"a piece of the blob {blob_id} is missing or changed")
        return None

    async def _read_pieces(self, key: int, size: int, start: int, end: int) -> bytes | None:
        # Unlike a join, this buffer gives up its bytes without copying them.
        part = io.BytesIO()
        wanted = range(start // PIECE_BYTES, -(-end // PIECE_BYTES)) if start < end else range(0)
        for first in wanted[::_PIECES_PER_SLICE]:
            numbers = range(first, min(first + _PIECES_PER_SLICE, wanted.stop))
            rows = await self._database.fetch(_READ, key, numbers.start, numbers.stop)
            if [row[0] for row in rows] != list(numbers):
                return None
            for number, piece, stored in rows:
                at = number * PIECE_BYTES
                if not sound(piece, stored) or len(piece) != min(PIECE_BYTES, size - at):
                    return None
                part.write(memoryview(piece)[max(start - at, 0) : end - at])
        return part.getvalue()

    async def first_namings(self, session: int, blob_ids: Collection[str]) -> dict[str, int]:
        firsts, names = dict[str, int](), list(blob_ids)
        for start in range(0, len(names), SLICE_ROWS):
            some = names[start : start + SLICE_ROWS]
            sql = f"SELECT id, seq FROM blob_refs WHERE session = ? AND id IN ({marks(len(some))})"
            firsts |= {row[0]: row[1] for row in await self._database.fetch(sql, session, *some)}
        return firsts

    async def sizes(self, session: int, blob_ids: Collection[str]) -> dict[str, int]:
        sql = f"""SELECT r.id, coalesce(size, length(data)) FROM {_OF_SESSION}
            AND r.id IN ({marks(len(blob_ids))})"""
        return {row[0]: row[1] for row in await self._database.fetch(sql, session, *blob_ids)}
