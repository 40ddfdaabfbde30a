"""What a test tells the scripted model to do, and how it waits for that to happen."""

import asyncio
import concurrent.futures
import contextlib
import json
import re
from collections.abc import Awaitable, Callable, Generator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

if TYPE_CHECKING:
    from sojourn_server.testing.request import Request

T = TypeVar("T")
WAIT_SECONDS = 30


class Pending(Generic[T]):
    """Something yet to happen: `await` it, or call `wait()`. Either gives up after 30 s."""

    def __init__(self) -> None:
        self._future: concurrent.futures.Future[T] = concurrent.futures.Future()
        self._future.set_running_or_notify_cancel()  # so that one waiter's timeout spoils nothing

    def __await__(self) -> Generator[Any, None, T]:
        return self._in_time().__await__()

    async def _in_time(self) -> T:
        async with asyncio.timeout(WAIT_SECONDS):
            return await self.forever()

    def wait(self, timeout: float = WAIT_SECONDS) -> T:
        return self._future.result(timeout)

    async def forever(self) -> T:
        return await asyncio.wrap_future(self._future)

    @property
    def happened(self) -> bool:
        return self._future.done()

    def set(self, value: T) -> None:
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            self._future.set_result(value)


class Gate:
    """Holds every reply that reaches it, until it is opened. It then stays open."""

    def __init__(self) -> None:
        self.reached: Pending[Request] = Pending()
        """A reply has sent everything before the gate. Gives its request."""
        self.aborted: Pending[Request] = Pending()
        """The caller hung up on a reply that was held here."""
        self._opened: Pending[None] = Pending()

    def open(self) -> None:
        self._opened.set(None)

    async def hold(self, request: "Request") -> None:
        self.reached.set(request)
        try:
            await self._opened.forever()
        except asyncio.CancelledError:
            self.aborted.set(request)
            raise


@dataclass(frozen=True)
class Call:
    """A tool call. Arguments given as a string are sent as they are, broken or not."""

    name: str
    arguments: Mapping[str, Any] | str = field(default_factory=dict)
    id: str | None = None
    """The provider's id for it. By default a new one."""

    @property
    def arguments_json(self) -> str:
        return self.arguments if isinstance(self.arguments, str) else json.dumps(self.arguments)


Text = str | Sequence[str | Gate]
"""A string streams word by word. A list streams item by item, and stops at each gate."""


@dataclass(frozen=True)
class Reply:
    """One HTTP response. The server retries some failures, and each retry takes the next reply."""

    text: Text = ""
    _: KW_ONLY
    reasoning: Text = ""
    calls: Sequence[Call] = ()
    finish: Literal["stop", "length", "refused"] = "stop"
    usage: tuple[int, int] | Literal["estimate"] | None = "estimate"
    """Input and output tokens. With None, no usage is reported."""
    hold: Gate | None = None
    """Holds the response before its first byte."""

    status: int = 200
    """Any other status fails the request, with `error` as the message or the whole body."""
    error: str | Mapping[str, Any] = "scripted failure"
    headers: Mapping[str, str] = field(default_factory=dict)
    drop: bool = False
    """Cuts the connection where the reply would have ended."""
    stall: bool = False
    """Falls silent there instead."""
    garbage: bool = False
    """Sends an event that is not JSON there instead."""
    raw: Sequence[bytes | Gate] | None = None
    """The response's body, write by write, in place of the dialect's own."""


Cue = str | Call | Reply
Script = Sequence[Cue] | Callable[["Request"], Cue | Awaitable[Cue]]
"""Replies in order, or a function of the request. A string or a Call is a Reply of just that."""


def as_reply(cue: Cue) -> Reply:
    if isinstance(cue, Reply):
        return cue
    return Reply(calls=[cue]) if isinstance(cue, Call) else Reply(cue)


def pieces(text: Text) -> Sequence[str | Gate]:
    return re.findall(r"\S+\s*|\s+", text) if isinstance(text, str) else text


def whole(text: Text) -> str:
    return text if isinstance(text, str) else "".join(p for p in text if isinstance(p, str))
