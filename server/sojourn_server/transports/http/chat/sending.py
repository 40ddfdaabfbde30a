"""Decides whether a posted message is new, a repeat, an edit or a regeneration, and sends it.

A page posts the same body for several of these, so only the journal can tell them apart. Where it
cannot either, nothing is taken back.
"""

import contextlib
import hashlib

from sojourn import v1 as pb
from sojourn_server.core import units
from sojourn_server.core.conversation.shown import PAGE_COMMAND
from sojourn_server.errors import Code, Fault
from sojourn_server.slices import sliced
from sojourn_server.transports.http.chat import posts
from sojourn_server.transports.http.chat.caller import MAX_HISTORY_EVENTS, NO_ROOM, Caller
from sojourn_server.transports.http.chat.commands import Commands, despite, gone
from sojourn_server.transports.http.chat.posts import Post
from sojourn_server.transports.http.chat.transcript import OURS, command_id, message_id

_REGENERATED = "again"
_NEVER_ACCEPTED = Code.INVALID_ARGUMENT, Code.NOT_FOUND


def _stale() -> Fault:
    message = "the message has changed since: load the messages again, or set `edit` to replace it"
    return Fault(Code.FAILED_PRECONDITION, "TURN_REWOUND", message)


class Sending:
    def __init__(self, caller: Caller, commands: Commands, session: pb.Session, post: Post) -> None:
        assert post.message
        self._caller, self._commands, self._session, self._post = caller, commands, session, post
        self._message: pb.Input = post.message
        self.earlier_turns: set[int] = set()
        """Those that it has begun for the messages before the last."""

    async def run(self) -> tuple[int, bool]:
        """Gives the last message's turn, and whether that is newer than the attach."""
        post, sent = self._post, None
        is_ours = bool(OURS.fullmatch(post.message_id))
        replaces = post.may_be_edit or post.insists or post.regenerates
        is_known = is_ours or await self._drop_known() or replaces
        if not is_known and (sent := await self._send()) and self._is_new(sent):
            return sent.turn, True
        events, queued = await self._caller.events_since(
            self._session.id, self._session.last_seq, lambda e: message_id(e) == post.message_id
        )
        if queued is None:
            # The first try to send it may have been refused, or have never arrived.
            sent = await self._send() if is_known and not is_ours else None
            if sent and self._is_new(sent):
                return sent.turn, True
            raise gone("the message")
        is_same = bool(sent and sent.turn == queued.turn) or await self._has_content_of(queued)
        if is_same and (not post.regenerates or self._has_regenerated(queued)):
            return queued.turn, False
        if not (is_same or post.insists) and await self._is_outdated(events, queued):
            raise _stale()
        rewind = pb.RewindCommand(turn=queued.turn)
        if is_same:
            rewind.regenerate = True
        else:
            rewind.input.CopyFrom(self._message)
        with despite("COMMAND_ID_REUSED"):
            ack = await self._commands.submit(self._id_of_rewind(queued.turn), rewind=rewind)
            return ack.turn, True
        # An earlier copy of this request has been carried out.
        if not is_same:
            raise _stale()
        return queued.turn, False

    def _is_new(self, ack: pb.Ack) -> bool:
        return ack.seq > self._session.last_seq

    def _id_of_rewind(self, turn: int) -> str:
        """Only a request's id can tell a retry of these two from the same wish made again."""
        post, version = self._post, str(turn)
        if post.request_id and (post.regenerates or post.insists):
            version = hashlib.sha256(post.request_id.encode()).hexdigest()[:24]
        elif post.regenerates:
            version = f"{_REGENERATED}{turn}"
        return command_id(post.message_id, version)

    def _has_regenerated(self, queued: pb.Event) -> bool:
        """Whether this turn is already the regeneration that the page asks for."""
        if replaced := self._post.replaced_turn:
            return replaced < queued.turn
        session, mark = self._session, PAGE_COMMAND + _REGENERATED
        is_open = queued.turn in (session.active_turn, *session.queued_turns)
        asks = any(wait.HasField("question") or wait.client_tool.for_user for wait in session.waits)
        is_running = is_open and not asks
        return is_running and not self._post.request_id and queued.command_id.startswith(mark)

    async def _has_content_of(self, queued: pb.Event) -> bool:
        return await sliced(_is_same, self._message, queued.turn_queued.input)

    async def _is_outdated(self, events: list[pb.Event], queued: pb.Event) -> bool:
        """Whether the posted content may be what an edit or a redaction has since replaced."""
        redacted = {seq for event in events for seq in event.message_redacted.seqs}
        if queued.seq in redacted or _is_first_version(queued):
            return queued.seq in redacted
        earlier = self._caller.backwards(self._session.id, queued.seq - 1)
        async with contextlib.aclosing(earlier):
            async for event in earlier:
                redacted.update(event.message_redacted.seqs)
                if queued.seq - event.seq > MAX_HISTORY_EVENTS:
                    return True
                if event.HasField("turn_queued") and message_id(event) == self._post.message_id:
                    if event.seq in redacted or await self._has_content_of(event):
                        return True
                    if _is_first_version(event):
                        break
        return False

    async def _drop_known(self) -> bool:
        """Leaves out the messages that the journal has, and says whether the last is one.

        Commands' ids do that with no reading, but a fork inherits none, and a long run of turns
        with no reply looks like too many unsent messages.
        """
        post, session, queued = self._post, self._session, None
        is_long = len(post.earlier) > posts.MAX_UNSENT
        if not (through := session.last_seq if is_long else session.forked_from.seq):
            return False
        posted = [*post.earlier, post.message_id]
        with despite(*NO_ROOM):
            _, queued = await self._caller.events_since(
                session.id, through, lambda event: message_id(event) in posted
            )
        self._caller.read.set(0)
        known = posted[: posted.index(message_id(queued)) + 1] if queued else []
        post.earlier = {key: each for key, each in post.earlier.items() if key not in known}
        return post.message_id in known

    async def _send(self) -> pb.Ack | None:
        if len(self._post.earlier) > posts.MAX_UNSENT:
            problem = f"over {posts.MAX_UNSENT} messages have not arrived: load the messages again"
            raise Fault(Code.RESOURCE_EXHAUSTED, "TOO_LARGE", problem)
        for earlier_id, message in self._post.earlier.items():
            try:
                if (ack := await self._send_one(earlier_id, message)) and not ack.duplicate:
                    self.earlier_turns.add(ack.turn)
            except Fault as fault:
                # The page was told of this when that message was its last.
                if fault.code not in _NEVER_ACCEPTED:
                    raise
        return await self._send_one(self._post.message_id, self._message)

    async def _send_one(self, given_id: str, message: pb.Input) -> pb.Ack | None:
        with despite("COMMAND_ID_REUSED"):
            return await self._commands.submit(command_id(given_id), send={"input": message})
        return None


def _is_same(message: pb.Input, stored: pb.Input) -> bool:
    return message.text == stored.text and [
        file.blob_id or units.blob_id_of(file.data) for file in message.attachments
    ] == [file.blob_id for file in stored.attachments]


def _is_first_version(queued: pb.Event) -> bool:
    is_pages = queued.command_id.startswith(PAGE_COMMAND)
    return not is_pages or queued.command_id == command_id(message_id(queued))
