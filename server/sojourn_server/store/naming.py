"""Which of a session's blobs a reader may name.

A blob's id is the hash of its bytes, so even the answer that it exists confirms a guess at them.
"""

from collections.abc import Callable, Collection, Sequence

from sojourn import v1 as pb
from sojourn_server.core import parts, sent, views
from sojourn_server.slices import paced, sliced
from sojourn_server.store.journal import LAST, Journal

View = Callable[[pb.Event], pb.Event]


async def hidden(journal: Journal, key: int, blob_ids: Collection[str], view: View) -> set[str]:
    """Those that no event names, as this view shows it."""
    firsts, unseen = await journal.first_namings(key, blob_ids), set(blob_ids)
    for seq in set(firsts.values()):
        unseen -= await sliced(_named, await journal.at(key, [seq]), view)
    # The same bytes may have come first in a hidden field, and then from the user.
    if later := [seq for name, seq in firsts.items() if name in unseen]:
        async for events in journal.pages(key, min(later), LAST):
            if not (unseen := unseen - await sliced(_named, events, view)):
                break
    return unseen


async def file_sizes(journal: Journal, key: int, blob_ids: Collection[str]) -> dict[str, int]:
    """The sizes of those that are files or results, and not only parts of a request's record."""
    sizes = await journal.blob_sizes(key, blob_ids)
    small = [name for name, size in sizes.items() if size <= sent.PIECE_BYTES]
    for name in await hidden(journal, key, small, views.withheld) if small else ():
        del sizes[name]
    return sizes


def _named(events: Sequence[pb.Event], view: View) -> set[str]:
    files = (file for event in paced(events) for _, file in parts.find(view(event), pb.Attachment))
    return {file.blob_id for file in files}
