"""What a person is asked to decide."""

import contextlib
import json
import shlex
from collections.abc import Iterable

import sojourn
from sojourn import v1 as pb
from sojourn.choices import choice_lines
from sojourn_server.cli.output import exact, exact_lines, note
from sojourn_server.cli.words import call_of, call_text, outage_text

FOR_ANOTHER = "Waiting for someone else, such as a reviewer."
_VERBS = {
    "review": "approve|deny",
    "reconcile": "result|retry",
    "question": "answer|decline",
    "secret": "give-secrets",
}


def needs_person(wait: pb.Wait) -> bool:
    """An end user is told the names of only those secrets that they can give."""
    kind = wait.WhichOneof("kind")
    return bool(wait.secret.names) if kind == "secret" else kind in _VERBS


def secret_options(*waits: pb.Wait) -> str:
    """Returns the options that bring what these waits lack, each after a space."""
    names = dict.fromkeys(name for wait in waits for name in wait.secret.names)
    return "".join(f" --secret {exact(shlex.quote(name))}" for name in names)


def command_for(session_id: str, wait: pb.Wait) -> str:
    verbs = _VERBS[wait.WhichOneof("kind") or ""]
    return f"sojourn reviews {verbs} {session_id} {wait.id}{secret_options(wait)}"


def choices_shown(wait: pb.Wait) -> list[str]:
    """Returns what a question takes for an answer, as lines. Other waits have none."""
    schema_json = wait.question.schema_json
    form = [f"The answer is JSON that fits {schema_json}"] if schema_json else []
    return list(map(exact, (*choice_lines(wait.question.choices), *form)))


async def subject(client: sojourn.AsyncClient, session_id: str, wait: pb.Wait) -> str:
    """Returns the whole call or text under review, since nobody should approve it unseen."""
    if wait.HasField("question"):
        return wait.question.text
    if wait.review.command:
        return f"{call_text(wait.review.call)}\nruns: {wait.review.command}"
    if not wait.HasField("review") or wait.review.stage == pb.GUARD_STAGE_TOOL:
        return call_text(call_of(wait))
    if wait.review.stage == pb.GUARD_STAGE_CHECK:
        answer = wait.review.answer_json
        text = json.loads(answer) if answer.startswith('"') else answer
        return "\n".join([f"the answer of {wait.step}: {text}", *_evidence(wait.review)])
    if wait.review.stage == pb.GUARD_STAGE_OUTPUT:
        try:
            return f"the reply: {(await client.session(session_id).held_reply(wait)).text}"
        except (sojourn.PermissionDeniedError, sojourn.NotFoundError) as error:
            return f"a reply that cannot be shown: {error.message}"
    owner = client.session(wait.child_session_id or session_id)
    async with contextlib.aclosing(owner.events(wait.review.subject_seq - 1)) as events:
        event = await anext(events)
    return f"the message: {event.turn_queued.input.text or event.turn_steered.input.text}"


def _evidence(review: pb.ReviewWait) -> list[str]:
    try:
        taken = json.loads(review.evidence_json or "{}")
    except ValueError:  # A listing has clipped it.
        return [f"evidence: {review.evidence_json}"]
    return [
        f"{name}:\n{value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
        for name, value in taken.items()
    ]


def is_anothers(wait: pb.Wait) -> bool:
    """Whether this is what an end user is shown of a wait that they cannot answer."""
    is_theirs = needs_person(wait) or wait.client_tool.for_user
    return not (wait.reason or is_theirs or wait.HasField("outage"))


def _waiting(wait: pb.Wait) -> str:
    """An end user is given no reason."""
    if is_anothers(wait):
        return FOR_ANOTHER
    return f"Waiting: {exact(wait.reason)}" if wait.reason else "Waiting for you:"


async def explain(client: sojourn.AsyncClient, session_id: str, waits: Iterable[pb.Wait]) -> None:
    """Says on stderr what is waited for, and which command answers it."""
    for wait in waits:
        is_outage = wait.HasField("outage")
        note(outage_text(wait.outage) if is_outage else _waiting(wait))
        if needs_person(wait):
            note(f"  {exact_lines(await subject(client, session_id, wait))}")
            for line in choices_shown(wait):
                note(f"  {line}")
            note(f"  {command_for(session_id, wait)}")
