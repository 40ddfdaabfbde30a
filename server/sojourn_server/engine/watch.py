"""Waits until a session's committed state meets a condition."""

import asyncio
from collections.abc import Callable
from typing import Generic, TypeVar

from sojourn_server.core.state import State
from sojourn_server.core.views import Published
from sojourn_server.engine.session import LiveSession
from sojourn_server.errors import Fault

_T = TypeVar("_T")


class Until(Generic[_T]):
    """Shows each commit to `check` until that returns something, and keeps the session awake."""

    def __init__(
        self, session: LiveSession, check: Callable[[list[Published], State], _T | Fault | None]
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

    def published(self, events: list[Published], state: State) -> None:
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
