"""Keeps the outset of each open turn for the machine, also while its session hibernates."""

from collections import Counter, OrderedDict

from sojourn_server.core.shapes import Outset, Shape

MAX_BYTES = 32 * 2**20
_ENTRY_BYTES = 512


class Outsets:
    """The oldest make room, since a turn may be abandoned, deleted or ended on another node."""

    def __init__(self) -> None:
        self._by_session: OrderedDict[int, Outset] = OrderedDict()
        self._users: Counter[Shape] = Counter()
        self._size = 0

    def of(self, key: int) -> Outset | None:
        return self._by_session.get(key)

    def keep(self, key: int, outset: Outset | None) -> None:
        if outset is self._by_session.get(key):
            return
        if key in self._by_session:
            self._drop(key)
        if outset is None:
            return
        self._by_session[key] = outset
        self._size += _ENTRY_BYTES + (0 if outset.shape in self._users else outset.shape.size)
        self._users[outset.shape] += 1
        while self._size > MAX_BYTES:
            self._drop(next(iter(self._by_session)))

    def _drop(self, key: int) -> None:
        shape = self._by_session.pop(key).shape
        self._users[shape] -= 1
        self._size -= _ENTRY_BYTES
        if not self._users[shape]:
            del self._users[shape]
            self._size -= shape.size
