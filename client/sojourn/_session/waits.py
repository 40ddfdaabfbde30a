"""Answering what a turn waits for. Each method takes a `pb.Wait` or its id."""

from collections.abc import Mapping
from typing import Any

from sojourn import v1 as pb
from sojourn._messages import Secrets, build, optional_json, to_json
from sojourn._session.base import SessionBase
from sojourn._tools import result_command
from sojourn.adapter import result_of


class Waits(SessionBase):
    async def reviews(self) -> list[pb.Wait]:
        """Returns the pending reviews."""
        return [wait for wait in (await self._remote.state()).waits if wait.HasField("review")]

    async def approve(
        self,
        wait: pb.Wait | str,
        *,
        arguments: Mapping[str, Any] | None = None,
        answer: Any = None,
        comment: str = "",
        reviewer: str = "",
        secrets: Secrets = None,
    ) -> None:
        """Approves a call, a message, a reply or an answer.

        `arguments` replace those of a call, and `answer` replaces that of a workflow's step.
        """
        await self._review(wait, pb.DECISION_APPROVE, comment, reviewer, arguments, secrets, answer)

    async def deny(self, wait: pb.Wait | str, *, comment: str = "", reviewer: str = "") -> None:
        """Denies a call, a message, a reply or an answer. The model is shown the comment."""
        await self._review(wait, pb.DECISION_DENY, comment, reviewer, None)

    async def _review(
        self,
        wait: pb.Wait | str,
        decision: Any,
        comment: str,
        reviewer: str,
        arguments: Any,
        secrets: Secrets = None,
        answer: Any = None,
    ) -> None:
        review = build(
            pb.ReviewCommand,
            wait_id=_id(wait),
            decision=decision,
            comment=comment,
            reviewer=reviewer,
            arguments_json=optional_json("arguments", arguments),
            answer_json=optional_json("answer", answer),
        )
        await self._remote.submit(secrets=secrets, review=review)

    async def held_reply(self, wait: pb.Wait | str) -> pb.AssistantMessage:
        """Returns the whole reply that an output guard holds for this review."""
        held: pb.GetHeldReplyResponse = await self._remote.ask("GetHeldReply", wait_id=_id(wait))
        if held.whole_blob_id:
            held.reply.ParseFromString(await self._remote.read_blob(held.whole_blob_id))
        return held.reply

    async def give_result(
        self, wait: pb.Wait | str, result: Any, *, is_error: bool = False
    ) -> None:
        """Says how a call under reconciliation turned out, as text or a JSON value."""
        command = result_command(_id(wait), result_of(result))
        command.is_error = is_error
        await self._remote.submit(tool_result=command)

    async def questions(self) -> list[pb.Wait]:
        """Returns the pending questions for the user."""
        return [wait for wait in (await self._remote.state()).waits if wait.HasField("question")]

    async def answer(self, wait: pb.Wait | str, answer: Any) -> None:
        """Answers a question with text, or with a JSON value where the question has a schema."""
        text = answer if isinstance(answer, str) else to_json("the answer", answer)
        await self._remote.submit(answer=build(pb.AnswerCommand, wait_id=_id(wait), text=text))

    async def decline(self, wait: pb.Wait | str) -> None:
        """Says that the user will not answer a question."""
        await self._remote.submit(answer=build(pb.AnswerCommand, wait_id=_id(wait), decline=True))

    async def give_secrets(self, wait: pb.Wait | str, secrets: Mapping[str, str]) -> None:
        """Brings the secrets that a call waits for. The rest of its turn can use them too."""
        await self._remote.give_secrets(_id(wait), secrets, was_seen=not isinstance(wait, str))

    async def retry_tool(self, wait: pb.Wait | str) -> None:
        """Runs a call under reconciliation again, with the same idempotency key."""
        await self._remote.submit(retry_tool=build(pb.RetryToolCommand, wait_id=_id(wait)))


def _id(wait: pb.Wait | str) -> str:
    return wait if isinstance(wait, str) else wait.id
