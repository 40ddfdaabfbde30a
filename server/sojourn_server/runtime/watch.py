"""Waits until a session's committed state meets a condition."""

import asyncio
from collections.abc import Callable
from typing import Generic, TypeVar

from sojourn import v1 as pb
from sojourn_server.core.state import State
from sojourn_server.errors import Fault
from sojourn_server.runtime.session import LiveSession

_T = TypeVar("_T")


class Until(Generic[_T]):
    """From now on, shows each commit to `check`, until that returns something."""

    def __init__(
        self, session: LiveSession, check: Callable[[list[pb.Event], State], _T | None]
    ) -> None:
        self._session = session
        self._check = check
        self._met = asyncio.Event()
        self._answer: _T | Fault | None = None

    def __enter__(self) -> "Until[_T]":
        self._session.watchers.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._session.unwatch(self)

    def published(self, events: list[pb.Event], state: State) -> None:
        if self._answer is None and (answer := self._check(events, state)) is not None:
            self._answer = answer
            self._met.set()

    def previewed(self) -> None:
        pass

    def close(self, fault: Fault) -> None:
        if self._answer is None:
            self._answer = fault
            self._met.set()

    async def wait(self) -> _T:
        await self._met.wait()
        if isinstance(self._answer, Fault):
            raise self._answer
        assert self._answer is not None
        return self._answer


def pinned(session: LiveSession) -> Until[object]:
    """Keeps a session in memory for the length of a `with` block."""
    return Until(session, lambda *_: None)
