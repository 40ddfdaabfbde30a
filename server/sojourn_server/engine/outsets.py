"""Reads the outsets of turns that began under another config."""

from sojourn import v1 as pb
from sojourn_server.caches import Cache
from sojourn_server.core.sent import PIECE_BYTES
from sojourn_server.core.shapes import Outset
from sojourn_server.store.journal import Journal

_OUTSET_BYTES = 3072


class Outsets:
    """Many turns share one, so it keeps those that were read last."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._by_blobs = Cache[tuple[Outset | None]]()

    async def read(self, key: int, named: pb.Outset) -> Outset | None:
        ids, data = tuple(piece.blob_id for piece in named.settings), bytearray()
        if (found := self._by_blobs.get(ids)) is None:
            for blob_id in ids:
                if (blob := await self._journal.blob(key, blob_id, 0, PIECE_BYTES)) is None:
                    return None
                data += blob[0]
            # Another turn may have read it meanwhile, and the two should share one.
            found = self._by_blobs.get(ids) or (Outset.read(bytes(data)),)
            self._by_blobs.keep(ids, found, _OUTSET_BYTES + len(data))
        return found[0]
