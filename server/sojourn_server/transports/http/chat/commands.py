"""Turns what a page has posted into commands. Posting the same again repeats none of them."""

import contextlib
import uuid
from collections.abc import Iterator
from typing import Any

from sojourn import v1 as pb
from sojourn_server.core import units
from sojourn_server.errors import Code, Fault, invalid
from sojourn_server.slices import sliced
from sojourn_server.transports.http.chat.caller import NO_ROOM, Caller
from sojourn_server.transports.http.chat.posts import Answer, Post
from sojourn_server.transports.http.chat.transcript import OURS, call_id_of, command_id, message_id


@contextlib.contextmanager
def despite(*reasons: str) -> Iterator[None]:
    try:
        yield
    except Fault as fault:
        if fault.reason not in reasons:
            raise


def gone(what: str) -> Fault:
    message = f"{what} is not in the conversation, or lies too far back: load the messages again"
    return Fault(Code.NOT_FOUND, "TURN_NOT_FOUND", message)


class Commands:
    def __init__(self, caller: Caller, session: pb.Session, post: Post) -> None:
        self._caller, self._session, self._post = caller, session, post

    async def submit(self, given_id: str = "", **kind: Any) -> pb.Ack:
        command = pb.Command(id=given_id or str(uuid.uuid4()), **kind)
        if command.WhichOneof("kind") not in ("set_client_tools", "cancel", "claim_tool"):
            command.secrets.update(self._post.secrets)
        return await self._caller.submit(self._session.id, command)

    async def offer_tools(self, tools: list[pb.ClientTool]) -> None:
        """The backend's tools stay, and so do the review and the timeout that it gave a tool."""
        present = {tool.name: tool for tool in self._session.agent.client_tools}
        wanted = {name: tool for name, tool in present.items() if not tool.for_user}
        for tool in tools:
            if before := present.get(tool.name):
                tool.needs_review = before.needs_review
                if before.HasField("timeout"):
                    tool.timeout.CopyFrom(before.timeout)
            wanted.setdefault(tool.name, tool)
        if wanted != present:
            await self.submit(set_client_tools={"tools": wanted.values()})

    async def claim(self, wait: pb.Wait) -> bool:
        with despite("ALREADY_CLAIMED", "WAIT_NOT_PENDING"):
            await self.submit(claim_tool={"wait_id": wait.id})
            return True
        return False

    async def answer(self) -> list[pb.Wait]:
        """Gives the waits that it has answered. Only an open wait takes an answer."""
        answers, found = self._post.answers, []
        for wait in self._session.waits:
            key = call_id_of(wait) if wait.client_tool.for_user else wait.id
            if key in answers:
                found.append((wait, answers[key]))
        if self._post.message and all(answer.is_refusal for _, answer in found):
            # The user has moved on, so the model need not reply to that.
            return []
        for wait, answer in found:
            with despite("WAIT_NOT_PENDING"):
                await self._answer(wait, answer)
        return [wait for wait, _ in found]

    async def _answer(self, wait: pb.Wait, answer: Answer) -> None:
        if wait.HasField("question"):
            words = {"decline": True} if answer.is_refusal else {"text": answer.text}
            await self.submit(answer={"wait_id": wait.id, **words})
        elif wait.client_tool.for_user:
            if not wait.client_tool.claimed:
                await self.claim(wait)
            result = {"wait_id": wait.id, "content": answer.text, "is_error": answer.is_refusal}
            await self.submit(tool_result=result)
        elif answer.review or answer.is_refusal:
            review = answer.review or pb.ReviewCommand(decision=pb.DECISION_DENY)
            review.wait_id = wait.id
            await self.submit(review=review)
        else:
            raise invalid("the answer to a review", 'must be like {"approved": true}')

    async def send(self) -> tuple[int, bool]:
        """Gives the message's turn, and whether that is newer than the attach."""
        post, sent = self._post, None
        is_ours = bool(OURS.fullmatch(post.message_id))
        is_known = post.is_edit or post.regenerates or is_ours or await self._is_inherited()
        if not is_known and (sent := await self._send()) and sent.seq > self._session.last_seq:
            return sent.turn, True
        events, queued = await self._find(self._session.last_seq)
        if queued is None:
            # The first try to send it may have been refused, or have never arrived.
            sent = await self._send() if is_known and not is_ours else None
            if sent and sent.seq > self._session.last_seq:
                return sent.turn, True
            raise gone("the message")
        assert post.message
        is_same = (sent and sent.turn == queued.turn) or await sliced(
            _is_same, post.message, queued
        )
        # The AI SDK posts a message again just as it posts an edit, so only the content can tell.
        if is_same and not post.regenerates:
            return queued.turn, False
        rewind = pb.RewindCommand(turn=queued.turn)
        if is_same or (post.regenerates and not post.is_edit and _is_redacted(events, queued)):
            rewind.regenerate = True
        else:
            rewind.input.CopyFrom(post.message)
        ack = await self.submit(command_id(post.message_id, queued.turn), rewind=rewind)
        return ack.turn, True

    async def _find(self, through: int) -> tuple[list[pb.Event], pb.Event | None]:
        return await self._caller.events_since(
            self._session.id, through, lambda event: message_id(event) == self._post.message_id
        )

    async def _is_inherited(self) -> bool:
        """A fork inherits no command's id, so it would take its parent's message for a new one."""
        queued = None
        with despite(*NO_ROOM):
            _, queued = await self._find(self._session.forked_from.seq)
        self._caller.read.set(0)
        return queued is not None

    async def _send(self) -> pb.Ack | None:
        with despite("COMMAND_ID_REUSED"):
            send = {"input": self._post.message}
            return await self.submit(command_id(self._post.message_id), send=send)
        return None


def _is_same(message: pb.Input, queued: pb.Event) -> bool:
    stored = queued.turn_queued.input
    return message.text == stored.text and [
        file.blob_id or units.blob_id_of(file.data) for file in message.attachments
    ] == [file.blob_id for file in stored.attachments]


def _is_redacted(events: list[pb.Event], queued: pb.Event) -> bool:
    """The page still has the words, and must not put them back by accident."""
    return any(queued.seq in event.message_redacted.seqs for event in events)
