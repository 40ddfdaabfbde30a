"""Caches of what callers' data is turned into, each bounded by bytes."""

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, TypeVarTuple

CACHE_BYTES = 16 * 2**20
_ENTRY_BYTES = 1024
_P = ParamSpec("_P")
_T = TypeVar("_T")
_Ts = TypeVarTuple("_Ts")


class Cache(Generic[_T]):
    """Keeps the values that were used last, up to `CACHE_BYTES` of them, and always the newest."""

    def __init__(self) -> None:
        self._kept: OrderedDict[Hashable, tuple[_T, int]] = OrderedDict()
        self._size = 0
        # Several servers in one process may share a cache, each on a thread of its own.
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> _T | None:
        with self._lock:
            if (found := self._kept.get(key)) is None:
                return None
            self._kept.move_to_end(key)
            return found[0]

    def keep(self, key: Hashable, value: _T, size: int) -> _T:
        with self._lock:
            if replaced := self._kept.pop(key, None):
                self._size -= replaced[1]
            self._kept[key] = value, _ENTRY_BYTES + size
            self._size += _ENTRY_BYTES + size
            while self._size > CACHE_BYTES and len(self._kept) > 1:
                self._size -= self._kept.popitem(last=False)[1][1]
        return value


class Lasting:
    """A value that never changes, and so can keep what is made from it for as long as it lives."""

    @functools.cached_property
    def _made(self) -> dict[Hashable, Any]:
        return {}

    def made(self, make: Callable[[Self, *_Ts], _T], *choices: *_Ts) -> _T:
        """Calls `make` only once for these choices, of which there must be few."""
        if (key := (make, choices)) not in self._made:
            self._made[key] = make(self, *choices)
        result: _T = self._made[key]
        return result


def sized_cache(
    weigh: Callable[[str], int],
) -> Callable[[Callable[Concatenate[str, _P], _T]], Callable[Concatenate[str, _P], _T]]:
    """Caches a function of a text. `weigh` gives the bytes that a text's result takes."""

    def decorate(make: Callable[Concatenate[str, _P], _T]) -> Callable[Concatenate[str, _P], _T]:
        cache = Cache[tuple[_T]]()

        @functools.wraps(make)
        def cached(text: str, /, *more: _P.args, **named: _P.kwargs) -> _T:
            key = text, more, *named.items()
            if (found := cache.get(key)) is None:
                found = cache.keep(key, (make(text, *more, **named),), weigh(text))
            return found[0]

        return cached

    return decorate
