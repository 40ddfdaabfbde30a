"""What a test tells the scripted model to do."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from sojourn_server.testing.pending import Pending
from sojourn_server.testing.request import Call, Request


class Gate:
    """Holds every reply that reaches it, until it is opened. It then stays open."""

    def __init__(self) -> None:
        self.reached: Pending[Request] = Pending()
        """Happens once a reply has sent everything before the gate, and gives its request."""
        self.aborted: Pending[Request] = Pending()
        """Happens if the caller hangs up on a reply that is held here."""
        self._opened: Pending[None] = Pending()

    def open(self) -> None:
        self._opened.set(None)

    async def hold(self, request: Request) -> None:
        self.reached.set(request)
        try:
            await self._opened.forever()
        except asyncio.CancelledError:
            self.aborted.set(request)
            raise


Text = str | Sequence[str | Gate]
"""A string streams word by word. A list streams item by item, and stops at each gate."""


@dataclass(frozen=True)
class Reply:
    """One HTTP response. The server retries some failures, and each retry takes the next reply."""

    text: Text = ""
    _: KW_ONLY
    reasoning: Text = ""
    calls: Sequence[Call] = ()
    cites: str = ""
    """A URL that the provider's web search finds first, and that the text cites."""
    finish: Literal["stop", "length", "refused", "paused"] = "stop"
    """Only `anthropic` can go on from "paused". In the other dialects it is an unknown ending."""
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
    """Falls silent where the reply would have ended."""
    garbage: bool = False
    """Sends an event that is not JSON where the reply would have ended."""
    raw: Sequence[bytes | Gate] | None = None
    """The pieces of the response's body, in place of the dialect's own."""


Cue = str | Call | Reply
"""One entry of a script, which says how to answer one request."""
Script = Sequence[Cue] | Callable[[Request], Cue | Awaitable[Cue]]
"""Replies in order, or a function of the request. A string or a Call is a Reply of just that."""


def as_reply(cue: Cue) -> Reply:
    if isinstance(cue, Reply):
        return cue
    return Reply(calls=[cue]) if isinstance(cue, Call) else Reply(cue)


def pieces(text: Text) -> Sequence[str | Gate]:
    return re.findall(r"\S+\s*|\s+", text) if isinstance(text, str) else text


def whole(text: Text) -> str:
    return text if isinstance(text, str) else "".join(p for p in text if isinstance(p, str))
