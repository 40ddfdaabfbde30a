"""Reads the outsets of turns that began under another config."""

from collections import OrderedDict

from sojourn import v1 as pb
from sojourn_server.caches import CACHE_BYTES
from sojourn_server.core.sent import PIECE_BYTES
from sojourn_server.core.shapes import Outset
from sojourn_server.store.journal import Journal

_ENTRY_BYTES = 4096


class Outsets:
    """Many turns share one, so it keeps those that were read last."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._by_blobs: OrderedDict[tuple[str, ...], tuple[Outset | None, int]] = OrderedDict()
        self._size = 0

    async def read(self, key: int, named: pb.Outset) -> Outset | None:
        ids, data = tuple(piece.blob_id for piece in named.settings), bytearray()
        if ids not in self._by_blobs:
            for blob_id in ids:
                if (blob := await self._journal.blob(key, blob_id, 0, PIECE_BYTES)) is None:
                    return None
                data += blob[0]
            entry = Outset.read(bytes(data)), _ENTRY_BYTES + len(data)
            if self._by_blobs.setdefault(ids, entry) is entry:
                self._size += entry[1]
        self._by_blobs.move_to_end(ids)
        while self._size > CACHE_BYTES and len(self._by_blobs) > 1:
            self._size -= self._by_blobs.popitem(last=False)[1][1]
        return self._by_blobs[ids][0]
