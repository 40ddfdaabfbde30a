"""One connection to a provider, which carries one request and its response at a time.

A general HTTP client runs Python for each chunk of a response, and wakes for each packet. A reply
has one of each for every token, so that would be most of what a model call costs.
"""

import asyncio
import contextvars
import math
import platform
import re
import socket
import sys
from collections import deque
from collections.abc import Callable

from sojourn_server.models.response import NotHttp, Response
from sojourn_server.models.writing import Body
from sojourn_server.recorder import recorded_on_loop

KEEP_ALIVE_SECONDS = 30
MAX_UNREAD_BYTES = 64 * 1024
"""The socket is not read while this much waits for the reply's reader."""
_RESTING_BYTES = 16 * 1024
_RELAYED_BYTES = 4 * 1024
_JOINED_BYTES = 64 * 1024
# Elsewhere, lowering a socket's low-water mark may not report the bytes that are there already.
_CAN_REST = sys.platform == "linux" and (
    [int(number) for number in re.findall(r"\d+", platform.release())[:2]] >= [4, 18]
)


class Silence(TimeoutError):
    """The server sent nothing for too long, or a limit on the response has passed."""


class Connection(asyncio.Protocol):
    def __init__(self, transport: asyncio.Transport, on_close: Callable[["Connection"], None]):
        self._loop = asyncio.get_running_loop()
        self._transport = transport
        self._on_close: Callable[[Connection], None] | None = on_close
        self._response: Response | None = None
        self._unread: deque[bytes] = deque()
        self._unread_bytes = 0
        self._failure: type[OSError] | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._take: Callable[[bytes], bool] | None = None
        self._is_sent = self._is_full = self._is_paused = self._is_resting = False
        self._socket: socket.socket | None = None
        # One timer serves many waits. A wait only moves `_due`, which the timer finds as it fires.
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = self._due = self._deadline = self._idle_seconds = math.inf
        transport.set_protocol(self)

    @property
    def is_open(self) -> bool:
        return not (self._failure or self._transport.is_closing())

    async def ask(self, head: bytes, body: Body, idle_seconds: float) -> Response:
        """Sends a request, and returns once the response's head has come."""
        response = self._response = Response()
        self._idle_seconds, self._deadline = idle_seconds, math.inf
        if not self.is_open:
            raise ConnectionResetError
        if len(body) <= _JOINED_BYTES:
            self._transport.write(head + bytes(body))
            self._is_sent = True
        else:
            self._is_sent = await self._write_in_pieces(head, body, response)
        while not response.status:
            await self._wait()
        return response

    async def _write_in_pieces(self, head: bytes, body: Body, response: Response) -> bool:
        """A large body would be encrypted in one step. A server may refuse it before its end."""
        for index, pieces in enumerate(body.stretches()):
            if index:
                await asyncio.sleep(0)
            while self._is_full and self.is_open and response.status in (0, 200):
                await self._wait()
            if not self.is_open or response.status not in (0, 200):
                return False
            self._transport.writelines(pieces if index else [head, *pieces])
        return True

    async def read(self) -> bytes:
        """The next part of the body, or nothing at its end. What came before a failure is read."""
        assert self._response
        while not self._unread:
            if self._response.is_whole:
                return b""
            await self._wait()
        if self._deadline < math.inf and not self._response.is_whole:
            self._check_deadline()
        self._unread_bytes -= len(data := self._unread.popleft())
        if self._is_paused and not self._unread and self.is_open:
            self._is_paused = False
            self._transport.resume_reading()
        return data

    async def relay(self, take: Callable[[bytes], bool]) -> None:
        """Rests, and gives `take` each small part without waking the task that waits here.

        It rests again after each, and returns once `take` returns false or `read` has more to say.
        """
        assert self._response
        self.rest()
        if self._is_resting and not (self._unread or self._response.is_whole):
            context, recorded = contextvars.copy_context(), recorded_on_loop(take)
            self._take = lambda part: context.run(recorded, part)
            try:
                await self._wait()
            finally:
                self._take = self._waiter = None

    def limit(self, seconds: float) -> None:
        """The rest of the response must come within this time."""
        self._deadline = min(self._deadline, self._loop.time() + seconds)
        self.listen()

    def rest(self) -> None:
        """Until `listen`, the kernel keeps what comes, unless that is much or the server leaves."""
        if _CAN_REST and not self._is_resting:
            self._is_resting = True
            self._wake_for(_RESTING_BYTES)

    def listen(self) -> None:
        if self._is_resting:
            self._is_resting = False
            self._wake_for(1)

    def _wake_for(self, count: int) -> None:
        # Pausing the transport would not do, since TLS goes on reading below it.
        if self._transport.is_closing():
            return
        if self._socket is None:
            # The loop's own stand-in for the socket would copy the descriptor for each call.
            lent = self._transport.get_extra_info("socket")
            self._socket = _Borrowed(lent.family, lent.type, lent.proto, lent.fileno())
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, count)

    def finish(self) -> bool:
        """Ends the exchange, and says whether another may follow. If not, it hangs up."""
        response, self._response = self._response, None
        if response:
            response.close()
        is_clean = self._is_sent and not (self._unread or self._is_full) and self.is_open
        if not (is_clean and response and response.keeps_alive):
            self.close()
            self._unread.clear()
            return False
        self._is_sent = False
        self.listen()
        self._expire_at(self._loop.time() + KEEP_ALIVE_SECONDS)
        return True

    def close(self, failure: type[OSError] = ConnectionResetError) -> None:
        if on_close := self._on_close:
            self._on_close, self._failure = None, failure
            if self._timer:
                self._timer.cancel()
            self._transport.abort()
            self._wake()
            on_close(self)

    def data_received(self, data: bytes) -> None:
        if (response := self._response) is None or self._failure:
            self.close()
            return
        body = response.feed(data)
        if (
            self._take
            and 0 < len(body) <= _RELAYED_BYTES
            and not (response.is_whole or response.is_broken)
            and (waiter := self._waiter)
            and not waiter.done()
        ):
            try:
                if self._take(body):
                    self._due = self._loop.time() + self._idle_seconds
                    self.rest()
                else:
                    waiter.set_result(None)
            except Exception as error:
                waiter.set_exception(error)
                # The error's traceback holds this frame, which must not lead back to the error.
                del waiter
            return
        if body:
            self._unread.append(body)
            self._unread_bytes += len(body)
        if response.is_broken:
            self.close(ConnectionResetError if response.status else NotHttp)
        elif self._unread_bytes > MAX_UNREAD_BYTES and not self._is_paused:
            self._is_paused = True
            self._transport.pause_reading()
        if response.status:
            self._wake()

    def connection_lost(self, exc: Exception | None) -> None:
        response = self._response
        if response and response.ends_with_connection and not (exc or self._failure):
            response.is_whole = True
        self.close()

    def pause_writing(self) -> None:
        self._is_full = True

    def resume_writing(self) -> None:
        self._is_full = False
        self._wake()

    def _wake(self) -> None:
        if (waiter := self._waiter) and not waiter.done():
            waiter.set_result(None)

    def _wait(self) -> asyncio.Future[None]:
        if self._failure:
            raise self._failure
        self._expire_at(min(self._loop.time() + self._idle_seconds, self._deadline))
        self._waiter = self._loop.create_future()
        return self._waiter

    def _check_deadline(self) -> None:
        if self._loop.time() > self._deadline:
            raise Silence

    def _expire_at(self, due: float) -> None:
        self._due = due
        if due < self._timer_at:
            if self._timer:
                self._timer.cancel()
            # The timer outlives the call, and must not keep that call's context alive.
            self._timer = self._loop.call_at(due, self._on_timer, context=contextvars.Context())
            self._timer_at = due

    def _on_timer(self) -> None:
        self._timer, self._timer_at = None, math.inf
        if self._response and (self._waiter is None or self._waiter.done()):
            return  # Nothing is awaited from the server, and the next wait sets a new timer.
        if self._due > (now := self._loop.time()):
            self._expire_at(self._due)
        elif self._is_resting:
            self.listen()
            self._expire_at(now + self._idle_seconds)
        else:
            self.close(Silence)


class _Borrowed(socket.socket):
    """A socket whose descriptor someone else closes."""

    def __del__(self) -> None:
        self.detach()
