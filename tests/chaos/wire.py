"""A TCP relay whose connections can be cut."""

import asyncio
import contextlib


class Wire:
    """`address` leads to `target`. While it is not `connected`, it hangs up on everyone."""

    def __init__(self, target):
        self.connected = True
        self._target = target.rsplit(":", 1)
        self._writers, self._silenced, self._relays = set(), set(), set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._relay, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self.connected = False
        self._server.close()
        self.cut()
        await asyncio.gather(*self._relays)

    def cut(self):
        for writer in self._writers | self._silenced:
            writer.transport.abort()

    def silence(self):
        """The present connections carry nothing more, not even a hang-up. New ones work."""
        self._silenced |= self._writers

    async def _relay(self, reader, writer):
        self._relays.add(task := asyncio.current_task())
        task.add_done_callback(self._relays.discard)
        with contextlib.closing(writer), contextlib.suppress(OSError):
            if self.connected:
                far_reader, far_writer = await asyncio.open_connection(*self._target)
                await asyncio.gather(self._pump(reader, far_writer), self._pump(far_reader, writer))

    async def _pump(self, reader, writer):
        self._writers.add(writer)
        with contextlib.suppress(OSError):
            while self.connected and (data := await reader.read(65536)):
                if writer not in self._silenced:
                    writer.write(data)
                    await writer.drain()
        if writer not in self._silenced:
            writer.close()
        self._writers.discard(writer)
