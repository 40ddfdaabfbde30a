"""Turns a page's tools and answers into commands. Posting the same again repeats none of them."""

import contextlib
import uuid
from collections.abc import Iterator
from typing import Any

from sojourn import v1 as pb
from sojourn_server.errors import Code, Fault, invalid
from sojourn_server.transports.http.chat.caller import Caller
from sojourn_server.transports.http.chat.posts import Answer, Post
from sojourn_server.transports.http.chat.transcript import call_id_of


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
        self._claim_ids: dict[str, str] = {}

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
            ack = await self.submit(claim_tool={"wait_id": wait.id})
            self._claim_ids[wait.id] = ack.command_id
            return True
        return False

    async def release(self, wait_id: str) -> None:
        await self.submit(claim_tool={"wait_id": wait_id, "release_of": self._claim_ids[wait_id]})

    async def answer(self, *, may_move_on: bool) -> list[pb.Wait]:
        """Gives the waits that it has answered. Only an open wait takes an answer."""
        answers, found = self._post.answers, []
        for wait in self._session.waits:
            key = call_id_of(wait) if wait.client_tool.for_user else wait.id
            if key in answers:
                found.append((wait, answers[key]))
        if may_move_on and all(answer.is_refusal for _, answer in found):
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
