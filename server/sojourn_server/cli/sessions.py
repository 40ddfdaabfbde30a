"""`sojourn sessions`."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import IO, Any

import click
import grpc

import sojourn
from sojourn import SojournError, enum_word
from sojourn import v1 as pb
from sojourn_server.cli import finding, options, output, owners, remarks, requests, rewinds, updates
from sojourn_server.cli.cancel import cancel
from sojourn_server.cli.filters import note_unknown, session_filters
from sojourn_server.cli.narrator import Narrator, PlainScreen
from sojourn_server.cli.output import brief, note, say, say_facts, say_json, say_table
from sojourn_server.cli.run import print_turn, reply_options
from sojourn_server.cli.target import Target, targeted
from sojourn_server.cli.watcher import Watcher, on_session
from sojourn_server.cli.words import (
    awaits_worker,
    call_of,
    call_text,
    outage_among,
    outage_facts,
    outage_text,
    tokens,
    when,
    worker_text,
)

_id_option = click.option("--id", "new_id", metavar="ID", help="The id to give it.")


@click.group(
    cls=options.ListingGroup,
    commands=[
        cancel,
        finding.find,
        owners.set_owner,
        remarks.annotate,
        remarks.feedback,
        requests.request,
        *rewinds.COMMANDS,
        updates.update,
    ],
)
def sessions() -> None:
    """List, find, read, cancel, retry, rewind, copy and delete sessions."""


@sessions.command("list")
@session_filters
@click.option("--order", type=click.Choice(["creation", "activity"], case_sensitive=False))
@options.limit_option
@click.option("--page-token", metavar="TOKEN", default="", help="Go on where a listing stopped.")
@options.json_option
@targeted
async def list_(target: Target, limit: int, page_token: str, as_json: bool, **filters: Any) -> None:
    """List sessions, newest first, or an owner's by activity."""
    found: list[pb.Session] = []
    async with target.connect("read") as client:
        while True:
            size = min(limit - len(found), 1000) if limit else 0
            page = await client.session_page(
                page_size=size, page_token=page_token, full=True, **filters
            )
            found += page.sessions
            if not (page_token := page.next_page_token) or 0 < limit == len(found):
                break
        if not found:
            await note_unknown(client, filters)
        if not as_json:
            found = [await _whole(client, each) for each in found]
    if page_token:
        note(f"These are the newest {limit}. --limit 0 shows all.")
        note(f"--page-token {page_token} shows the next.")
    if as_json:
        return say_json(found)
    rows = (
        (
            each.id,
            enum_word(pb.SessionStatus, each.status),
            each.workflow or each.agent.name,
            when(each.activity_time if filters["owner"] or each.brief else each.update_time),
            brief(_latest(each), 60),
        )
        for each in found
    )
    return say_table("SESSION STATUS AGENT UPDATED LATEST", rows, empty="No sessions.")


async def _whole(client: sojourn.AsyncClient, listed: pb.Session) -> pb.Session:
    """An end user's listing is always brief, and so lacks the latest reply."""
    with contextlib.suppress(sojourn.NotFoundError):
        return await client.get_session(listed.id) if listed.brief else listed
    return listed


def _latest(state: pb.Session) -> str:
    if wait := outage_among(state.waits):
        return outage_text(wait.outage)
    latest = state.last_result.failure.message or state.last_result.text
    return ": ".join(filter(None, (state.annotations.get("title"), latest)))


@sessions.command()
@options.session_argument
@reply_options
@targeted
async def retry(
    target: Target, session_id: str, wait: bool, no_stream: bool, as_json: bool
) -> None:
    """Go on from a turn that failed, and print the reply as `sojourn run` does.

    A turn that waits for its model's provider asks it again now.
    """
    async with target.connect("stay" if wait else "act") as client:
        session = client.session(session_id)
        await print_turn(target, client, session, session.stream_retry, wait, no_stream, as_json)


@sessions.command()
@options.session_argument
@options.json_option
@targeted
async def show(target: Target, session_id: str, as_json: bool) -> None:
    """Show a session and its conversation. With --json, its state only."""
    async with target.connect("read") as client:
        session = client.session(session_id)
        state = await session.info()
        if as_json:
            return say_json(state)
        say_facts(
            {
                "session": state.id,
                "status": enum_word(pb.SessionStatus, state.status),
                "agent": f"{state.agent.name} ({state.agent.profile.model})".removesuffix(" ()"),
                "revision": updates.revision_text(state),
                "overrides": ", ".join(state.agent.overridden),
                "created": when(state.create_time),
                "updated": when(state.update_time),
                "events": state.last_seq,
                "tokens": tokens(state.usage),
                "metadata": ", ".join(map("=".join, sorted(state.metadata.items()))),
                "owner": state.owner,
                "title": brief(state.annotations.get("title", ""), 300),
                "forked from": state.forked_from.session_id,
                "parent": ", ".join(state.parent.ancestors[-1:]),
                "children": ", ".join(state.child_session_ids),
                "waits": ", ".join(wait.id for wait in state.waits),
                "background": ", ".join(f"{c.name} ({c.id})" for c in state.background_calls),
                **_call_facts(state.waits),
                **outage_facts(state.waits),
                "loops": ", ".join(str(loop.number) for loop in state.loops),
            }
        )
        say("")
        return await _tell(session.events())


def _call_facts(waits: Sequence[pb.Wait]) -> dict[str, str]:
    questions = (brief(wait.question.text) for wait in waits if wait.HasField("question"))
    unserved = (worker_text(wait.worker) for wait in waits if awaits_worker(wait))
    return {"questions": " ".join(questions), "workers": " ".join(dict.fromkeys(unserved))}


@sessions.command()
@options.session_argument
@options.json_option
@targeted
async def calls(target: Target, session_id: str, as_json: bool) -> None:
    """List the background calls that have not ended, oldest first."""
    async with target.connect("read") as client:
        state = await (session := client.session(session_id)).info()
        if as_json:
            return say_json(list(state.background_calls))
        waits = await _waits_by_call(session, state)
    rows = ((c.id, _standing(waits.get(c.id)), brief(call_text(c))) for c in state.background_calls)
    return say_table("ID STATUS CALL", rows, empty="No background calls.")


async def _waits_by_call(session: sojourn.AsyncSession, state: pb.Session) -> dict[str, pb.Wait]:
    """A subagent's call waits for whatever its child, or one below that, waits for."""
    waits = [wait for wait in state.waits if not wait.turn and not wait.worker.worker_id]
    found = {call_of(wait).id: wait for wait in waits if not wait.child_session_id}
    of_child = {wait.id.partition("/")[0]: wait for wait in waits if wait.child_session_id}
    async with contextlib.aclosing(session.events()) as events:
        while of_child and (event := await anext(events, None)):
            order = event.order_given.order
            if order.call_id and order.child_session_id in of_child:
                found[order.call_id] = of_child.pop(order.child_session_id)
    return found


def _standing(wait: pb.Wait | None) -> str:
    return f"waiting ({wait.WhichOneof('kind') or 'for others'})" if wait else "running"


@sessions.command("cancel-call")
@options.session_argument
@click.argument("call_id", metavar="CALL")
@on_session
async def cancel_call(session: sojourn.AsyncSession, call_id: str) -> None:
    """End a background call, and withdraw its review. The model hears with its next message."""
    await session.cancel_call(call_id)


async def _tell(events: AsyncIterator[pb.Event]) -> None:
    narrator = Narrator(PlainScreen(aside=output.write))
    async for event in events:
        narrator.event(event)


@sessions.command()
@options.session_argument
@click.option(
    "-n",
    "--events",
    "count",
    type=click.IntRange(0),
    metavar="N",
    default=20,
    help="Begin this many events before the end.  [default: 20]",
)
@click.option("-f", "--follow/--no-follow", default=True, help="Follow is the default.")
@options.json_option
@targeted
async def tail(target: Target, session_id: str, count: int, follow: bool, as_json: bool) -> None:
    """Show the latest events, then new ones until Ctrl-C. With --json, one event a line."""
    async with target.connect("read") as client:
        session = client.session(session_id)
        after = max((await session.info()).last_seq - count, 0)
        live = follow and not target.private
        if as_json:
            async for event in session.events(after, follow=live):
                say_json(event, indent=None)
        elif live:
            await Watcher(session, PlainScreen(aside=output.write), after, target.timers).follow()
        else:
            await _tell(session.events(after))
    if follow:
        note("No server is running, so there is nothing to follow.")


@sessions.command()
@options.session_argument
@options.json_option
@targeted
async def transcript(target: Target, session_id: str, as_json: bool) -> None:
    """Print the conversation as Markdown."""
    async with target.connect("read") as client:
        entries = await client.session(session_id).transcript()
    if as_json:
        names = ("role", "text", "rewound", "event")
        say_json([{name: getattr(each, name) for name in names} for each in entries])
    else:
        output.write(entries.markdown())


@sessions.command()
@options.session_argument
@click.argument("query", nargs=-1, required=True)
@options.limit_option
@options.json_option
@targeted
async def search(
    target: Target, session_id: str, query: tuple[str, ...], limit: int, as_json: bool
) -> None:
    """Find the messages that hold all of these words. Double quotes make a phrase."""
    async with target.connect("read") as client:
        hits = await options.newest(client.session(session_id).search(" ".join(query)), limit)
    if as_json:
        return say_json(hits)
    rows = ((hit.seq, when(hit.time), _speaker(hit), brief(hit.snippet, 300)) for hit in hits)
    return say_table("POSITION TIME ROLE TEXT", rows, empty="No matches.")


def _speaker(hit: pb.SearchHit) -> str:
    return f"{hit.role} (rewound)" if hit.rewound else hit.role


@sessions.command()
@click.argument("session_ids", metavar="SESSION...", nargs=-1, required=True)
@options.json_option
@targeted
async def delete(target: Target, session_ids: tuple[str, ...], as_json: bool) -> None:
    """Stop sessions and erase all that they stored. If one is missing, none is erased."""
    doomed = list(dict.fromkeys(session_ids))
    async with target.connect("read") as client:
        for session_id in doomed:
            try:
                await client.get_session(session_id)
            except SojournError as error:
                # A damaged session exists, and deleting is all that can be done with it.
                if error.code != grpc.StatusCode.DATA_LOSS:
                    raise
        for session_id in doomed:
            await client.delete_session(session_id)
    if as_json:
        return say_json({"deleted": doomed})
    return say("\n".join(f"Deleted {session_id}." for session_id in doomed))


@sessions.command()
@options.session_argument
@click.argument("position", type=click.IntRange(1, 2**63 - 1))
@options.json_option
@targeted
async def redact(target: Target, session_id: str, position: int, as_json: bool) -> None:
    """Remove the message at a position for good, also from forks."""
    async with target.connect("read") as client:
        response = await client.session(session_id).redact(position)
    if as_json:
        return say_json(response)
    for each in response.redactions:
        listed: dict[str, Sequence[object]] = {
            "Redacted events": each.redacted.seqs,
            "Events that repeat some of it": each.redacted.quoting_seqs,
            "Sessions that may have been told of it": each.related_session_ids,
            "Memories written since": each.memory_ids,
        }
        lines = (f"  {name}: {', '.join(map(str, of))}" for name, of in listed.items() if of)
        say("\n".join([each.session_id, *lines]))
    return None


@sessions.command()
@options.session_argument
@click.option("--at", metavar="POSITION|ANCHOR", help="The last event to copy.  [default: all]")
@_id_option
@options.owner_option
@options.json_option
@targeted
async def fork(
    target: Target,
    session_id: str,
    at: str | None,
    new_id: str | None,
    owner: str | None,
    as_json: bool,
) -> None:
    """Copy a session, and print the copy's id."""
    point = int(at) if at and at.isdecimal() else at
    async with target.connect("act") as client:
        copy = await client.session(session_id).fork(point, id=new_id, owner=owner)
        await _say_new(copy, as_json)


async def _say_new(session: sojourn.AsyncSession, as_json: bool) -> None:
    if as_json:
        say_json(await session.info())
    else:
        say(session.id)


@sessions.command()
@options.session_argument
@click.argument("file", default="-", type=click.Path(dir_okay=False, allow_dash=True))
@click.option("--children/--no-children", default=True, help="Include the sessions under it.")
@targeted
async def export(target: Target, session_id: str, file: str, children: bool) -> None:
    """Write a session and its children to FILE or to stdout, for `import` on any server."""
    if os.isatty(1) and file == "-":
        raise click.UsageError("an export is binary: give a FILE, or redirect stdout")
    if not Path(file).parent.is_dir():
        raise click.ClickException(f"there is no folder {Path(file).parent}")
    async with target.connect("read") as client:
        sink = output.stdout.buffer if file == "-" else file
        await client.session(session_id).export(sink, children=children)
    output.stdout.flush()


def _spooled(context: click.Context, _: click.Parameter, file: IO[bytes]) -> IO[bytes]:
    """Copies a pipe to a file first, since the export that fills it may be holding the store."""
    if file.seekable():
        return file
    spool = context.with_resource(contextlib.closing(tempfile.TemporaryFile()))  # noqa: SIM115
    shutil.copyfileobj(file, spool)
    spool.seek(0)
    return spool


@sessions.command("import")
@click.argument("file", type=click.File("rb"), callback=_spooled)
@_id_option
@options.json_option
@targeted
async def import_(target: Target, file: IO[bytes], new_id: str | None, as_json: bool) -> None:
    """Create a session from an export, and print its id. FILE can be "-" for stdin."""
    async with target.connect("act") as client:
        await _say_new(await client.import_session(file, id=new_id), as_json)
