"""Keeps a scope's memories ready to be searched, so that a recall reads only those that are new.

Any node can add or erase a memory, so each use first asks the store which ones there are.
"""

import asyncio
import contextlib
import sys
import weakref
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import NamedTuple

from sojourn import v1 as pb
from sojourn_server.caches import CACHE_BYTES, Cache
from sojourn_server.core import matching
from sojourn_server.slices import paced, sliced
from sojourn_server.store.memories import PER_READ, Memories
from sojourn_server.tools import recall

_CARD_BYTES = 400
_shelves = weakref.WeakKeyDictionary[Memories, Cache["Shelf"]]()
_readers = weakref.WeakValueDictionary[str, asyncio.Lock]()


class _Card(NamedTuple):
    id: str
    folded: str
    line: str
    size: int


class Shelf:
    """The memories that had these keys. It has each text once, and the newest first."""

    def __init__(self, keys: Sequence[int], cards: Mapping[int, _Card]) -> None:
        self.keys = keys
        self.cards = {key: cards[key] for key in reversed(keys) if key in cards}
        newest: dict[str, int] = {}
        for key, card in paced(self.cards.items()):
            newest.setdefault(card.folded, key)
        self._texts, self._newest = list(newest), list(newest.values())
        self._lines = [cards[key].line for key in self._newest]
        self.size = sum([card.size for card in self.cards.values()])

    def best(self, query: str, count: int) -> list[int]:
        """The keys of the best matches."""
        return [self._newest[at] for at in recall.ranked(self._texts, self._lines, query)[:count]]

    def with_repeats(self, memory_id: str) -> list[str]:
        """The ids of all memories that have this one's text."""
        texts = {card.folded for card in self.cards.values() if card.id == memory_id}
        return [card.id for card in self.cards.values() if card.folded in texts]


@contextlib.asynccontextmanager
async def shelf_of(memories: Memories, tenant: str, scope: str) -> AsyncIterator[Shelf]:
    """A large scope can take 50 MB, so a tenant works on only one of them at a time."""
    keys = await memories.keys(tenant, scope)
    is_large = len(keys) >= PER_READ
    async with (
        _readers.setdefault(tenant, asyncio.Lock()) if is_large else contextlib.nullcontext()
    ):
        kept = _shelves.setdefault(memories, Cache())
        if (shelf := kept.get((tenant, scope))) is None or shelf.keys != keys:
            cards = dict(shelf.cards) if shelf else {}
            new = [key for key in keys if key not in cards]
            for start in range(0, len(new), PER_READ):
                cards |= await sliced(_cards, await memories.at(new[start : start + PER_READ]))
            shelf = await sliced(Shelf, keys, cards)
            if shelf.size <= CACHE_BYTES:
                kept.keep((tenant, scope), shelf, shelf.size)
        yield shelf


def _cards(memories: Mapping[int, pb.Memory]) -> dict[int, _Card]:
    cards = {}
    for key, memory in memories.items():
        line = recall.line_of(folded := matching.folded(memory.text))
        size = _CARD_BYTES + sys.getsizeof(folded) + sys.getsizeof(line)
        cards[key] = _Card(memory.id, folded, line, size)
    return cards
