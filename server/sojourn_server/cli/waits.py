"""What a person is asked to decide."""

import contextlib

import sojourn
from sojourn import v1 as pb
from sojourn_server.cli.words import call_text


def needs_person(wait: pb.Wait) -> bool:
    return wait.WhichOneof("kind") in ("review", "reconcile")


async def subject(client: sojourn.AsyncClient, session_id: str, wait: pb.Wait) -> str:
    """The call, message or reply in question, whole: nobody should approve what they cannot see."""
    if wait.HasField("reconcile"):
        return call_text(wait.reconcile.call)
    if wait.review.stage == pb.GUARD_STAGE_TOOL:
        return call_text(wait.review.call)
    if wait.review.stage == pb.GUARD_STAGE_OUTPUT:
        try:
            return f"the reply: {(await client.session(session_id).held_reply(wait)).text}"
        except (sojourn.PermissionDeniedError, sojourn.NotFoundError) as error:
            return f"a reply that cannot be shown: {error.message}"
    owner = client.session(wait.child_session_id or session_id)
    async with contextlib.aclosing(owner.events(wait.review.subject_seq - 1)) as events:
        event = await anext(events)
    return f"the message: {event.turn_queued.input.text or event.turn_steered.input.text}"
