"""Lets one suite drive both clients, and cuts their connections at chosen moments."""

import asyncio
import contextlib
import inspect
import re
import socket
import threading

import sojourn
from tests import harness

# The command id that starts an Ack. Tests that lose acks name their sessions, so no id is like it.
ACK = re.compile(rb"\n\x20[0-9a-f]{32}")
HANDLES = (sojourn.AsyncSession, sojourn.AsyncWorkflow)


def until(condition):
    """The harness's `until`, for these tests, which are not async."""
    return asyncio.run(harness.until(condition))


def kinds(events):
    return [event.WhichOneof("kind") for event in events]


def joined(chunks):
    text = ""
    for chunk in chunks:
        text = text[: len(text) - chunk.discard] + chunk
    return text


class Awaited:
    """An object of the async API behind the blocking API's syntax, run on another thread's loop."""

    def __init__(self, target, loop):
        self._target, self._loop = target, loop

    def _run(self, function, *args, **kwargs):
        async def run():
            value = function(*args, **kwargs)
            return await value if inspect.isawaitable(value) else value

        value = asyncio.run_coroutine_threadsafe(run(), self._loop).result()
        is_async = isinstance(value, HANDLES) or hasattr(value, "__anext__")
        return Awaited(value, self._loop) if is_async else value

    def __getattr__(self, name):
        if name == "close" and inspect.isasyncgen(self._target):
            name = "aclose"
        value = getattr(self._target, name)
        return (lambda *a, **k: self._run(value, *a, **k)) if callable(value) else value

    def __iter__(self):
        return self

    def __next__(self):
        try:
            return self._run(anext, self._target)
        except StopAsyncIteration:
            raise StopIteration from None

    def __enter__(self):
        self._run(self._target.__aenter__)
        return self

    def __exit__(self, *details):
        self._run(self._target.__aexit__, *details)


class Relay:
    """A TCP relay to a test's own server."""

    def __init__(self, address):
        host, port = address.rsplit(":", 1)
        self._upstream = (host, int(port))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._sockets = []
        self._pattern, self._skip = None, 0
        self.losses = 0
        threading.Thread(target=self._accept, daemon=True).start()

    def lose(self, pattern, skip=0):
        """Cuts every connection in place of the server's next bytes that match."""
        self._pattern, self._skip = pattern, skip

    def cut(self):
        while self._sockets:
            _hang_up(self._sockets.pop())

    def close(self):
        _hang_up(self._listener)
        self.cut()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.create_connection(self._upstream)
                self._sockets += [client, server]
                for ends in ((client, server, False), (server, client, True)):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink, from_server):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                if from_server and self._pattern and self._pattern.search(data):
                    self._skip -= 1
                    if self._skip < 0:
                        self._pattern = None
                        self.losses += 1
                        self.cut()
                        return
                sink.sendall(data)
        _hang_up(sink)


def _hang_up(end):
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
    end.close()
