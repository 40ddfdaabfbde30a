"""A Converse stream that outlives its connections.

A link has one reader and buffers nothing: what is not read waits in the server's journal.
"""

import contextlib
from collections.abc import Iterator, Sequence

from sojourn import v1 as pb
from sojourn._connection import Backoff, check_size
from sojourn._errors import DeadlineExceededError, NotFoundError, SojournError, UnavailableError
from sojourn._io import StatusLostError, StreamingRpc
from sojourn._messages import build
from sojourn._remote import Remote, accepted
from sojourn._standing import Standing


class Link:
    def __init__(self, remote: Remote, after: int | None = None) -> None:
        self.cursor = after
        """The position of the last event that was read, or None before the first attach."""
        self.error: Exception | None = None
        self.standing = Standing()
        self._remote = remote
        self._backoff = Backoff(remote.connection)
        self._call: StreamingRpc | None = None
        self._attached = False
        self._unacked: pb.ConverseRequest | None = None
        self._written = False
        self._earlier: int | None = None

    def send(self, command: pb.Command, earlier: int | None = None) -> None:
        """Queues a command, which `read` sends on each new connection until it is acked.

        With a position that the journal had reached `earlier`, it goes right behind the attach.
        """
        request = pb.ConverseRequest(command=command)
        check_size(request)
        self._unacked, self._written, self._earlier = request, False, earlier

    @property
    def settled(self) -> bool:
        return self._unacked is None

    async def read(self) -> Sequence[pb.Update]:
        """Returns the next updates, missing and repeating no event. Raises a command's refusal."""
        while not self.error:
            try:
                return await self._exchange()
            except SojournError as error:
                self.close()
                if not self.error:
                    await self._backoff.pause(await self._true_cause(error))
        raise self.error

    def abort(self, error: Exception) -> None:
        """Makes the reader raise. Any thread may call it."""
        self.error = error
        self.close()

    @contextlib.contextmanager
    def deadline(self, seconds: float | None) -> Iterator[None]:
        if seconds is None:
            yield
            return
        error = DeadlineExceededError(f"no answer in {seconds:g} s; the work goes on", "TIMEOUT")
        cancel = self._remote.connection.io.later(seconds, lambda: self.abort(error))
        try:
            yield
        finally:
            cancel()

    def close(self) -> None:
        """Hangs up. A later read would attach again."""
        call, self._call = self._call, None
        if call:
            call.cancel()

    async def _exchange(self) -> Sequence[pb.Update]:
        call = self._call or await self._attach()
        # A command needs a position from which its events can be found again after a reconnection.
        # Unless an earlier one is known, it waits for `attached`.
        if (self._attached or self._earlier) and self._unacked and not self._written:
            self._written = True
            await call.write(self._unacked)
        response = None if self.error else await call.read()
        if response is None:
            raise UnavailableError("the server ended the stream")
        updates: Sequence[pb.Update] = response.updates
        # Progress is recorded only once the whole response is sure to reach the reader.
        cursor, unacked = self.cursor, self._unacked
        for update in updates:
            match update.WhichOneof("kind"):
                case "event":
                    cursor = update.event.seq
                    await self._remote.whole(update.event)
                case "ack":
                    accepted(update.ack)
                    unacked = None
                case "attached":
                    self._attached = self._remote.connection.reached = True
                    cursor = update.attached.last_seq if cursor is None else cursor
                    self._remote.creation = None
                    await self._remote.restore_waits(update.attached)
        self.cursor, self._unacked = cursor, unacked
        for update in updates:
            self.standing.take(update)
        if unacked is None:
            self._backoff.reset()
        return updates

    async def _attach(self) -> StreamingRpc:
        remote = self._remote
        if self._written and self.cursor is None:
            # The command may have arrived. This time it waits, so that a refused attach says why.
            self.cursor, self._earlier = self._earlier, None
        attach = build(pb.Attach, session_id=remote.id, after_seq=self.cursor)
        if remote.creation:
            remote.creation.for_message = not self.settled
        if remote.tools is not None or (remote.creation and remote.creation.history):
            await remote.establish()
        elif creation := remote.creation:
            attach.MergeFrom(
                pb.Attach(agent=creation.agent, metadata=creation.metadata, owner=creation.owner)
            )
            attach.annotations.update(creation.annotations)
            attach.for_message = creation.for_message
        self._attached = self._written = False
        self._call = call = await remote.connection.open("Converse")
        await call.write(pb.ConverseRequest(attach=attach))
        return call

    async def _true_cause(self, error: SojournError) -> SojournError:
        """Recovers a stream's lost status by making a unary call, which meets the same refusal."""
        if not isinstance(error, StatusLostError):
            return error
        request = pb.GetSessionRequest(session_id=self._remote.id)
        try:
            await self._remote.connection.ask_once("GetSession", request)
        except NotFoundError:
            # The next attach creates the session, or reports that it is missing.
            self._remote.connection.reached = True
        except SojournError as refusal:
            return refusal
        return UnavailableError("the stream broke")
