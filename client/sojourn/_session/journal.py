"""Reading a session's journal, and marking points in it."""

import contextlib
import functools
import os
import tempfile
from collections.abc import AsyncGenerator, AsyncIterator
from pathlib import Path
from typing import IO

import grpc

from sojourn import v1 as pb
from sojourn._errors import error_for, from_failure
from sojourn._link import Link
from sojourn._messages import build, time_limit
from sojourn._runner import ToolRunner
from sojourn._session.base import SessionBase
from sojourn._transcript import Transcript, transcribe
from sojourn.durations import Duration


class Journal(SessionBase):
    async def events(
        self, after: int = 0, *, follow: bool = False
    ) -> AsyncGenerator[pb.Event, None]:
        """Yields the events after a position, in order. With `follow`, it waits for new ones.

        It only watches: it runs no client tool, and without `follow` does not wake the session.
        """
        remote = self._remote
        if not follow:
            async for event in remote.history(after):
                yield await remote.whole(event)
            return
        with contextlib.closing(Link(remote, after)) as link:
            while True:
                for update in await link.read():
                    if update.HasField("event"):
                        yield update.event

    async def updates(self, after: int | None = None) -> AsyncGenerator[pb.Update, None]:
        """Follows the whole session from now, or from a position, and runs its client tools.

        First comes `attached`, the session's state, and again after each reconnection. Then come
        `event`s, each once, `delta`s, and `rested` when events have brought the session to rest.
        Other methods can be called meanwhile.
        """
        with contextlib.closing(Link(self._remote, after)) as link:
            runner = ToolRunner(self._remote, link)
            while True:
                for update in await link.read():
                    runner.observe(update)
                    yield update

    async def transcript(self) -> Transcript:
        """Returns the whole conversation, across resets and compactions. See its `markdown`."""
        return await transcribe(self.id, self.events())

    def search(self, query: str) -> AsyncIterator[pb.SearchHit]:
        """Yields events that hold all these words, newest first. Double quotes make a phrase."""
        return self._remote.pages("SearchSession", "hits", query=query)

    async def redact(self, seq: int) -> pb.RedactMessageResponse:
        """Removes the message at a position, also from forks, and says what may still quote it."""
        request = await self._remote.request("RedactMessage", seq=seq)
        done: pb.RedactMessageResponse = await self._remote.connection.ask_patiently(
            "RedactMessage", request
        )
        return done

    async def anchor(self, label: str) -> int:
        """Names this point in the journal, and returns its position."""
        return (await self._remote.submit(anchor=build(pb.AnchorCommand, label=label))).seq

    def anchors(self) -> AsyncIterator[pb.Anchor]:
        """Yields the anchors and labelled resets, in order."""
        return self._remote.pages("ListAnchors", "anchors")

    async def reset(
        self, label: str = "", *, summarize: bool = False, timeout: Duration | None = None
    ) -> str:
        """Clears the model's context. With `summarize`, carries a summary forward and returns it.

        The journal keeps everything. It is refused during a turn.
        """
        seconds = time_limit(timeout)
        reset = build(pb.ResetCommand, label=label, summarize=summarize)
        ack = await self._remote.submit(reset=reset)
        return await self._summary(ack, seconds) if summarize else ""

    async def compact(self, *, timeout: Duration | None = None) -> str:
        """Replaces the older part of the model's context with a summary, and returns that."""
        seconds = time_limit(timeout)
        return await self._summary(await self._remote.submit(compact=pb.CompactCommand()), seconds)

    async def _summary(self, ack: pb.Ack, timeout: float | None) -> str:
        with contextlib.closing(Link(self._remote, ack.seq - 1)) as link, link.deadline(timeout):
            while True:
                for event in (update.event for update in await link.read()):
                    match event.WhichOneof("kind"):
                        case "context_compacted":
                            return event.context_compacted.summary
                        case "context_reset":
                            return event.context_reset.summary
                        case "compaction_failed":
                            raise from_failure(event.compaction_failed.failure)
                        case "session_faulted" if event.session_faulted.dropped:
                            problem = "a fault of the server ended the summary"
                            raise error_for(grpc.StatusCode.INTERNAL, problem, "INTERNAL")

    async def read_blob(self, blob_id: str) -> bytes:
        """Returns the bytes of an attachment or of a large result."""
        return await self._remote.read_blob(blob_id)

    async def export(
        self, file: str | os.PathLike[str] | IO[bytes], *, children: bool = True
    ) -> None:
        """Streams the session to a path or a binary file, for `import_session` on any server.

        The file holds its descendants too. If it is paused, they are paused with it first.
        A path gets the whole export or stays as it was, and only its owner can read it.
        """
        connection = self._remote.connection
        request = await self._remote.request("ExportSession", without_children=not children)

        async def write_to(sink: IO[bytes]) -> None:
            await connection.download_once(
                "ExportSession",
                request,
                lambda piece: connection.io.invoke(functools.partial(sink.write, piece)),
            )

        async def replace(path: Path) -> None:
            with tempfile.TemporaryDirectory(dir=path.parent, prefix=".sojourn-") as folder:
                draft = Path(folder, path.name)
                draft.touch(mode=0o600)
                with draft.open("wb") as sink:
                    await write_to(sink)
                draft.replace(path)

        if not isinstance(file, str | os.PathLike):
            await write_to(file)
        elif (path := Path(file)).exists() and not path.is_file():
            with path.open("wb") as device:
                await write_to(device)
        else:
            await connection.retrying(lambda: replace(path.resolve()))
