"""What a person is asked to decide."""

import contextlib
import json
from collections.abc import Callable, Iterable, Mapping

import sojourn
from sojourn import v1 as pb
from sojourn_server.cli.narrator import Voice
from sojourn_server.cli.options import parse_arguments
from sojourn_server.cli.output import exact, exact_lines, note
from sojourn_server.cli.words import call_text, outage_text

_CALL_ANSWERS = "y approves, n denies, n: WHY says why, e: JSON approves with other arguments."
_TEXT_ANSWERS = "y approves, n denies, n: WHY says why."
_DOUBT_ANSWERS = "retry runs it again, done: RESULT or failed: WHY tells the model."


def needs_person(wait: pb.Wait) -> bool:
    return wait.WhichOneof("kind") in ("review", "reconcile")


async def subject(client: sojourn.AsyncClient, session_id: str, wait: pb.Wait) -> str:
    """Returns the whole call or text under review, since nobody should approve it unseen."""
    if wait.HasField("reconcile"):
        return call_text(wait.reconcile.call)
    if wait.review.stage == pb.GUARD_STAGE_TOOL:
        return call_text(wait.review.call)
    if wait.review.stage == pb.GUARD_STAGE_CHECK:
        answer = wait.review.answer_json
        text = json.loads(answer) if answer.startswith('"') else answer
        return f"the answer of {wait.step}: {text}"
    if wait.review.stage == pb.GUARD_STAGE_OUTPUT:
        try:
            return f"the reply: {(await client.session(session_id).held_reply(wait)).text}"
        except (sojourn.PermissionDeniedError, sojourn.NotFoundError) as error:
            return f"a reply that cannot be shown: {error.message}"
    owner = client.session(wait.child_session_id or session_id)
    async with contextlib.aclosing(owner.events(wait.review.subject_seq - 1)) as events:
        event = await anext(events)
    return f"the message: {event.turn_queued.input.text or event.turn_steered.input.text}"


async def explain(client: sojourn.AsyncClient, session_id: str, waits: Iterable[pb.Wait]) -> None:
    """Says on stderr what is waited for, and which command answers it."""
    for wait in waits:
        is_outage = wait.HasField("outage")
        note(outage_text(wait.outage) if is_outage else f"Waiting: {exact(wait.reason)}")
        if needs_person(wait):
            verbs = "approve|deny" if wait.HasField("review") else "result|retry"
            note(f"  {exact_lines(await subject(client, session_id, wait))}")
            note(f"  sojourn reviews {verbs} {session_id} {wait.id}")


class Questions:
    """Puts a session's waits to the user, one at a time."""

    def __init__(
        self,
        client: sojourn.AsyncClient,
        session: sojourn.AsyncSession,
        say: Callable[[Voice, str], None],
    ) -> None:
        self.asked: pb.Wait | None = None
        """The wait that the user was last asked about, while it is pending."""
        self._client = client
        self._session = session
        self._say = say

    async def ask(self, waits: Mapping[str, pb.Wait]) -> None:
        if self.asked and self.asked.id in waits:
            return
        self.asked = None
        if not (wait := next(filter(needs_person, waits.values()), None)):
            return
        about = exact_lines(await subject(self._client, self._session.id, wait))
        if wait.HasField("reconcile"):
            self._say("question", f"Did this take effect? {about}\n  {_DOUBT_ANSWERS}")
        else:
            answers = _CALL_ANSWERS if wait.review.HasField("call") else _TEXT_ANSWERS
            asking = f"{exact(wait.reason)}\n  " if wait.step else ""
            self._say("question", f"Approve {about}\n  {asking}{answers}")
        self.asked = wait

    async def answer(self, wait: pb.Wait, line: str) -> bool:
        """Answers the wait if the line is an answer, and says whether it was.

        Only these exact forms count, so that "yes, but..." approves nothing.
        """
        verb, _, rest = (part.strip() for part in line.partition(":"))
        match wait.WhichOneof("kind"), verb.lower(), rest:
            case "review", "y" | "yes", "":
                await self._session.approve(wait)
            case "review", "n" | "no", comment:
                await self._session.deny(wait, comment=comment)
            case "review", "e" | "edit", arguments:
                await self._session.approve(wait, arguments=parse_arguments(arguments))
            case "reconcile", "retry", "":
                await self._session.retry_tool(wait)
            case "reconcile", "done" | "failed" as outcome, result:
                await self._session.give_result(wait, result or outcome, is_error=outcome != "done")
            case _:
                return False
        return True
