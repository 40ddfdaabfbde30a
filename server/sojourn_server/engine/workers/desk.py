"""One worker's stream, as the node that it is connected to keeps it."""

import asyncio
import hashlib
import re
import secrets
from collections.abc import Sequence

from sojourn import v1 as pb
from sojourn_server.clock import real_ms
from sojourn_server.errors import Code, Fault
from sojourn_server.store import SessionRef

# Besides three frames for each slot, this many may wait for a worker to read them.
_SPARE_FRAMES = 1000
_UNSENT_BYTES = 16 * 2**20


class Desk:
    def __init__(self, offer: pb.WorkerOffer, token: str, lease: float) -> None:
        self.token = token
        """The name of the token that it connected with."""
        self.lease = lease
        """As it was told in its welcome. It relies on that, whatever a reload changes."""
        # The key tells when its process first connected, so that connecting again makes none newer.
        self.key = offer.resume_key or f"{real_ms()}.{secrets.token_urlsafe(24)}"
        self.started_ms = int(found[0]) if (found := re.match("[0-9]{1,15}", self.key)) else 0
        # The journal shows the id to clients, so it must not give the key away.
        self.id = hashlib.sha256(f"{offer.name}\0{self.key}".encode()).hexdigest()[:24]
        self.tools = frozenset[str]()
        """The section's tools that it can run."""
        self._parameters = {tool.name: tool.parameters_json for tool in offer.tools}
        self.tickets: dict[str, SessionRef | None] = dict.fromkeys(offer.tickets)
        """The calls that fill its slots. Only those that it truly holds have their session."""
        self.ending: set[str] = set()
        """Those of them that it was told to cancel, or whose result is on its way."""
        self.reserved = 0
        """The slots that are kept for calls which a session is being asked for."""
        self.draining = False
        self.closed = False
        self._unsent = 0
        self._slots = offer.slots or 1
        self._outbox: asyncio.Queue[pb.WorkResponse | Fault | None] = asyncio.Queue()

    def follow(self, tools: Sequence[pb.ToolDefinition]) -> None:
        """It is given no call of a tool whose parameters a newer worker has changed."""
        fitting = (t.name for t in tools if self._parameters.get(t.name) == t.parameters_json)
        self.tools = frozenset(fitting)

    @property
    def free(self) -> int:
        # A closed desk stays in its pool for as long as a write to a frozen worker blocks.
        if self.draining or self.closed or self.is_behind or not self.tools:
            return 0
        return max(0, self._slots - len(self.tickets) - self.reserved)

    @property
    def is_behind(self) -> bool:
        """Whether it must read what it has been sent before it gets more calls."""
        return self._unsent > _UNSENT_BYTES

    def send(self, response: pb.WorkResponse) -> None:
        if self._outbox.qsize() > 3 * self._slots + _SPARE_FRAMES:
            message = "the worker does not read its stream"
            self.close(Fault(Code.RESOURCE_EXHAUSTED, "WORKER_TOO_SLOW", message))
        if not self.closed:
            self._unsent += response.ByteSize()
            self._outbox.put_nowait(response)

    def cancel(self, ticket: str) -> None:
        if ticket in self.tickets and ticket not in self.ending:
            self.ending.add(ticket)
            self.send(pb.WorkResponse(cancel=ticket))

    def settle(self, ticket: str) -> None:
        self.tickets.pop(ticket, None)
        self.ending.discard(ticket)
        self.send(pb.WorkResponse(settled=ticket))
        self.close_if_drained()

    def close_if_drained(self) -> None:
        if self.draining and not (self.tickets or self.reserved):
            self.close(None)

    def close(self, fault: Fault | None) -> None:
        if not self.closed:
            self.closed = True
            self._outbox.put_nowait(fault)

    async def next(self) -> pb.WorkResponse | None:
        """The next frame to write, or None once the worker has drained."""
        if isinstance(frame := await self._outbox.get(), Fault):
            raise frame
        self._unsent -= frame.ByteSize() if frame else 0
        return frame
