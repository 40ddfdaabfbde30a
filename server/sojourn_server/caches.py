"""A cache for functions of a caller's text, bounded by bytes."""

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Concatenate, ParamSpec, TypeVar

CACHE_BYTES = 16 * 2**20
_ENTRY_BYTES = 1024
_P = ParamSpec("_P")
_T = TypeVar("_T")


def sized_cache(
    weigh: Callable[[str], int],
) -> Callable[[Callable[Concatenate[str, _P], _T]], Callable[Concatenate[str, _P], _T]]:
    """Keeps the results that were used last. `weigh` gives the bytes that a text's result takes."""

    def decorate(make: Callable[Concatenate[str, _P], _T]) -> Callable[Concatenate[str, _P], _T]:
        kept: OrderedDict[Hashable, tuple[_T, int]] = OrderedDict()
        # Several servers in one process share the cache, each on a thread of its own.
        lock, used = threading.Lock(), 0

        @functools.wraps(make)
        def cached(text: str, /, *more: _P.args, **named: _P.kwargs) -> _T:
            nonlocal used
            key = text, more, *named.items()
            with lock:
                if found := kept.get(key):
                    kept.move_to_end(key)
                    return found[0]
            entry = make(text, *more, **named), _ENTRY_BYTES + weigh(text)
            with lock:
                if kept.setdefault(key, entry) is entry:
                    used += entry[1]
                while used > CACHE_BYTES and len(kept) > 1:
                    used -= kept.popitem(last=False)[1][1]
            return entry[0]

        return cached

    return decorate
