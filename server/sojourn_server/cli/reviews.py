"""`sojourn reviews`."""

import contextlib
import functools
from collections.abc import Awaitable, Callable
from typing import Any

import click

import sojourn
from sojourn import v1 as pb
from sojourn.choices import chosen
from sojourn_server.cli import options
from sojourn_server.cli.narrator import PlainScreen
from sojourn_server.cli.output import note, say, say_json
from sojourn_server.cli.review_list import listed_waits
from sojourn_server.cli.run import EXIT_WAITING
from sojourn_server.cli.target import Target, targeted
from sojourn_server.cli.waits import command_for, explain, needs_person
from sojourn_server.cli.watcher import seeing_through

# A session with a pending review is not always waiting: it may be running other calls, or paused.
_LIVE = (pb.SESSION_STATUS_RUNNING, pb.SESSION_STATUS_PAUSED, pb.SESSION_STATUS_WAITING)
_RECENT_EVENTS = 1000

_wait_argument = click.argument("wait_id", metavar="WAIT")
_optional_wait_argument = click.argument("wait_id", metavar="[WAIT]", required=False)
_remark_options = options.together(
    click.option("--comment", default="", help="Shown to the model."),
    click.option("--reviewer", metavar="NAME", default="", help="Who decided, for the journal."),
)


@click.group(cls=options.ListingGroup)
def reviews() -> None:
    """List and answer what waits for a person.

    A review is approved, denied or edited, and a question is answered or declined. A call that a
    crash left in doubt takes a result or a retry, and one that lacks secrets is given them. An
    optional WAIT can be left out where the session has only one. The exit status is 3 if an answer
    was taken, but a call now lacks a secret.
    """


@reviews.command("list")
@click.argument("session_id", metavar="[SESSION]", required=False)
@options.json_option
@targeted
async def list_(target: Target, session_id: str | None, as_json: bool) -> None:
    """List the pending reviews, questions, calls in doubt and calls that lack a secret.

    The oldest comes first, and each says whose it is.
    """
    async with target.connect("read") as client:
        ids = [session_id] if session_id else await _with_waits(client)
        pending = [each for id in ids for each in await listed_waits(client, id)]
    pending.sort(key=lambda each: each.start_time.ToNanoseconds() if each.start_time else 0)
    if as_json:
        say_json([each.as_json() for each in pending])
    elif pending:
        say("\n".join(each.as_text() for each in pending))
    else:
        note("No reviews.")


async def _with_waits(client: sojourn.AsyncClient) -> list[str]:
    """Lists the sessions with waits, except children, whose parents show the same waits."""
    try:
        found = [each for status in _LIVE async for each in client.list_sessions(status=status)]
    except sojourn.PermissionDeniedError:
        found = await _from_feed(client)
    return list(
        dict.fromkeys(each.id for each in found if each.waits and not each.HasField("parent"))
    )


async def _from_feed(client: sojourn.AsyncClient) -> list[pb.Session]:
    """A reviewer's token cannot list sessions, but it can read the tenant's feed."""
    found: list[pb.Session] = []
    async with contextlib.aclosing(client.watch_sessions(with_waits=True)) as batches:
        while not (batch := await anext(batches)).caught_up:
            found += batch.sessions
    return found


def _answering(command: Callable[..., Awaitable[None]]) -> Callable[..., None]:
    """Runs a command on its session, and tells of the calls that then stop for a secret."""

    @functools.wraps(command)
    async def run(target: Target, session_id: str, **given: Any) -> None:
        async with target.connect("act") as client:
            session = client.session(session_id)
            before = await _secret_waits(session)
            async with seeing_through(target, session, PlainScreen()):
                await command(session, **given)
            after = await _secret_waits(session)
            if new := [wait for id, wait in after.items() if id not in before]:
                note("The answer was taken, but a call cannot run yet.")
                await explain(client, session_id, new)
                raise click.exceptions.Exit(EXIT_WAITING)

    return targeted(run)


async def _secret_waits(session: sojourn.AsyncSession) -> dict[str, pb.Wait]:
    try:
        return {wait.id: wait for wait in (await session.info()).waits if wait.HasField("secret")}
    except sojourn.PermissionDeniedError:  # A token may answer without the right to read.
        return {}


async def _chosen(session: sojourn.AsyncSession, wait_id: str | None, kind: str) -> str:
    if wait_id:
        return wait_id
    waits = list(filter(needs_person, (state := await session.info()).waits))
    if not waits and (ended := await _last_ended(session, state, kind)):
        # The server refuses this answer, and says what became of the wait.
        return ended
    if not (ids := [wait.id for wait in waits if wait.WhichOneof("kind") == kind]):
        other = f". It waits for: {command_for(session.id, waits[0])}" if waits else ""
        raise click.ClickException(f"the session {session.id} has no {kind} wait{other}")
    if len(ids) > 1:
        raise click.ClickException(f"name one of the waits: {', '.join(ids)}")
    return ids[0]


async def _last_ended(session: sojourn.AsyncSession, state: pb.Session, kind: str) -> str | None:
    begun, last = set(), None
    async for event in session.events(max(state.last_seq - _RECENT_EVENTS, 0)):
        if event.wait_started.wait.WhichOneof("kind") == kind:
            begun.add(event.wait_started.wait.id)
        elif event.wait_ended.wait_id in begun:
            last = event.wait_ended.wait_id
    return last


@reviews.command()
@options.session_argument
@_optional_wait_argument
@_remark_options
@options.secret_option
@click.option("--answer", metavar="JSON", help="What a step's answer is to be instead.")
@_answering
async def approve(session: sojourn.AsyncSession, wait_id: str | None, **remarks: Any) -> None:
    """Approve a call, a message, a held reply or a step's answer."""
    if remarks["answer"] is not None:
        remarks["answer"] = options.parse_json(remarks["answer"])
    await session.approve(await _chosen(session, wait_id, "review"), **remarks)


@reviews.command()
@options.session_argument
@_optional_wait_argument
@_remark_options
@_answering
async def deny(session: sojourn.AsyncSession, wait_id: str | None, **remarks: str) -> None:
    """Deny a call, a message, a held reply or a step's answer."""
    await session.deny(await _chosen(session, wait_id, "review"), **remarks)


@reviews.command()
@options.session_argument
@_wait_argument
@click.argument("arguments", type=options.parse_arguments)
@_remark_options
@options.secret_option
@_answering
async def edit(session: sojourn.AsyncSession, wait_id: str, **answer: Any) -> None:
    """Approve a call with other ARGUMENTS, given as a JSON object."""
    await session.approve(wait_id, **answer)


@reviews.command()
@options.session_argument
@_wait_argument
@click.argument("text")
@click.option("--error", is_flag=True, help="The call failed.")
@_answering
async def result(session: sojourn.AsyncSession, wait_id: str, text: str, error: bool) -> None:
    """Tell the model how a call in doubt turned out."""
    await session.give_result(wait_id, text, is_error=error)


@reviews.command()
@options.session_argument
@_wait_argument
@click.argument("text")
@_answering
async def answer(session: sojourn.AsyncSession, wait_id: str, text: str) -> None:
    """Answer a question with text, a choice's number, or JSON where it has a schema."""
    choices = (wait.question.choices for wait in await session.questions() if wait.id == wait_id)
    await session.answer(wait_id, chosen(next(choices, ()), text))


@reviews.command()
@options.session_argument
@_optional_wait_argument
@_answering
async def decline(session: sojourn.AsyncSession, wait_id: str | None) -> None:
    """Say that a question will not be answered."""
    await session.decline(await _chosen(session, wait_id, "question"))


@reviews.command()
@options.session_argument
@_optional_wait_argument
@_answering
async def retry(session: sojourn.AsyncSession, wait_id: str | None) -> None:
    """Run a call in doubt again, with the same idempotency key."""
    await session.retry_tool(await _chosen(session, wait_id, "reconcile"))


@reviews.command("give-secrets")
@options.session_argument
@_optional_wait_argument
@options.secret_option
@_answering
async def give_secrets(
    session: sojourn.AsyncSession, wait_id: str | None, secrets: dict[str, str]
) -> None:
    """Give a call the secrets that it waits for. The rest of its turn can use them too."""
    if not secrets:
        raise click.UsageError("name each secret with --secret NAME")
    await session.give_secrets(await _chosen(session, wait_id, "secret"), secrets)
