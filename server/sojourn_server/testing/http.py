"""Just enough of an HTTP server to misbehave on cue, on a thread of its own."""

import asyncio
import contextlib
import socket
import ssl
import threading
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

from sojourn_server.testing.pending import Pending


class Exchange:
    """One request, and the means to answer it."""

    def __init__(self, head: bytes, writer: asyncio.StreamWriter) -> None:
        first, *lines = head.decode("latin-1").strip().split("\r\n")
        self.target = first.split()[1]
        self.headers = {k.lower(): v.strip() for k, _, v in (line.partition(":") for line in lines)}
        self.body = b""
        self._writer = writer
        self._unsent: list[bytes] = []

    def begin(self, status: int, content_type: str, headers: Mapping[str, str]) -> None:
        fields = {"content-type": content_type, "transfer-encoding": "chunked", **headers}
        lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        self._unsent.append(f"HTTP/1.1 {status} Scripted\r\n{lines}\r\n".encode())

    def write(self, data: bytes) -> None:
        if data:
            self._unsent.append(b"%x\r\n%b\r\n" % (len(data), data))

    def flush(self) -> None:
        if not self._writer.is_closing():
            self._writer.write(b"".join(self._unsent))
        self._unsent.clear()

    def end(self) -> None:
        self._unsent.append(b"0\r\n\r\n")
        self.flush()

    def drop(self) -> None:
        self.flush()
        self._writer.close()


class HttpServer:
    """The handler is cancelled when its caller hangs up."""

    def __init__(
        self, handler: Callable[[Exchange], Coroutine[Any, Any, None]], tls: ssl.SSLContext | None
    ) -> None:
        self._handler = handler
        self._tls = tls
        self._socket = socket.create_server(("127.0.0.1", 0))
        self.port: int = self._socket.getsockname()[1]
        self.connections = 0
        self._stopping: Pending[None] = Pending()
        self._writers: dict[asyncio.Task[None], asyncio.StreamWriter] = {}
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set(None)
        self._thread.join()

    async def _serve(self) -> None:
        server = await asyncio.start_server(
            self._accept, sock=self._socket, ssl=self._tls, backlog=4096
        )
        await self._stopping.forever()
        server.close()
        for writer in self._writers.values():
            writer.transport.abort()
        await asyncio.gather(*self._writers)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.connections += 1
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        task = asyncio.create_task(self._converse(reader, writer))
        self._writers[task] = writer
        task.add_done_callback(self._writers.pop)

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        answering = None
        # Reading on while answering is how a hang-up gets noticed.
        with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError, OSError):
            while True:
                exchange = Exchange(await reader.readuntil(b"\r\n\r\n"), writer)
                size = int(exchange.headers.get("content-length", 0))
                exchange.body = await reader.readexactly(size)
                answering = asyncio.create_task(self._handler(exchange))
        if answering:
            answering.cancel()
