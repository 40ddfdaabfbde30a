"""`sojourn run`."""

import asyncio
import contextlib
import functools
import os
import sys
from collections.abc import Awaitable, Callable
from typing import Any

import click

import sojourn
from sojourn import v1 as pb
from sojourn_server.cli.attachments import MAX_INPUT_BYTES, advising_on_charsets, attach_option
from sojourn_server.cli.narrator import CUT_SHORT, STARTED_AGAIN, OutageNotes, PlainScreen
from sojourn_server.cli.options import (
    conversation_options,
    decode,
    json_option,
    secret_option,
    together,
)
from sojourn_server.cli.output import note, say_json, write, write_aside
from sojourn_server.cli.pending import NoWorkerError, Trail, note_pending
from sojourn_server.cli.target import Target, open_session, targeted
from sojourn_server.cli.waits import explain, secret_options
from sojourn_server.cli.watcher import activity_on, server_works
from sojourn_server.cli.words import source_lines, words

EXIT_WAITING = 3
_EXIT_CUT_SHORT = 4
_CANCEL_SECONDS = 5

reply_options = together(
    click.option(
        "--wait", is_flag=True, help="Wait for others to answer, and for background calls."
    ),
    click.option(
        "--no-stream", is_flag=True, help="Print only the final answer, once it is whole."
    ),
    json_option,
)


def _message(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> str:
    if not given and not sys.stdin.isatty():
        given = ("-",)
    parts = [read_stdin() if part == "-" else decode(os.fsencode(part), "TEXT") for part in given]
    return " ".join(parts)


def read_stdin() -> str:
    with click.open_file("-", "rb") as stdin:
        data = stdin.read(MAX_INPUT_BYTES + 1)
    if len(data) > MAX_INPUT_BYTES:
        raise click.ClickException("stdin holds more than 32 MiB, the most that a request can")
    return decode(data, "stdin").rstrip("\n")


text_argument = click.argument("text", nargs=-1, callback=_message)


@click.command()
@text_argument
@conversation_options
@attach_option
@secret_option
@reply_options
@targeted
async def run(
    target: Target,
    text: str,
    session_id: str | None,
    agent: str | None,
    owner: str | None,
    model: str | None,
    attachments: list[pb.Attachment | str],
    secrets: dict[str, str],
    wait: bool,
    no_stream: bool,
    as_json: bool,
) -> None:
    """Send one message, and stream the reply to stdout.

    A "-" in TEXT stands for stdin, which is also read where there is no TEXT. Ctrl-C cancels the
    turn. The exit status is 1 if the turn fails or is cancelled, 3 if it waits for someone, and 4
    if the reply is cut short.
    """
    if not (text.strip() or attachments):
        raise click.UsageError("there is nothing to send: give TEXT, or pipe it in")
    async with target.connect("stay" if wait else "act", model) as client:
        session = await open_session(client, session_id, agent, model, owner)
        start = functools.partial(
            session.stream, text, attachments=attachments, model=model, secrets=secrets
        )
        with advising_on_charsets():
            await print_turn(
                target, client, session, start, wait, no_stream, as_json, is_new=not session_id
            )


async def print_turn(
    target: Target,
    client: sojourn.AsyncClient,
    session: sojourn.AsyncSession,
    start: Callable[..., sojourn.AsyncStream[Any]],
    wait: bool,
    no_stream: bool,
    as_json: bool,
    *,
    is_new: bool = False,
) -> None:
    """Prints the reply of the stream that `start` opens, and exits by how the turn stands."""
    screen = PlainScreen()
    outages = OutageNotes(screen)

    def on_outage(wait: pb.Wait | None) -> None:
        outages.tell(wait)
        if wait:
            target.timers.watch(session.id, wait)

    def on_update(update: pb.Update) -> None:
        trail.take(update)
        activity.take(update)

    trail, failure = Trail(meets_workers=wait or not target.private), None
    stream = start(until_done=wait, on_outage=on_outage, on_update=on_update)
    try:
        with activity_on(screen) as activity:
            reply = await _read(session, stream, None if as_json or no_stream else screen)
    except sojourn.TurnFailedError as error:
        reply, failure = error.reply, error
    except NoWorkerError:
        waits = tuple(each for each in (await session.info()).waits if each.turn)
        reply = sojourn.Reply(trail.turn, "waiting", "", waits=waits)
    state = await session.info() if trail.calls or reply.waits else pb.Session(id=session.id)
    if as_json:
        say_json(_summary(state, reply, failure))
    elif reply.status == "completed":
        screen.write(reply.text if no_stream else "")
        screen.end_line()
        for line in source_lines(reply.sources):
            screen.say("note", line)
    if is_new and sys.stderr.isatty():
        note(f"Session {session.id}")
    if trail.calls and (wait or target.private):
        # Scripts that ask for the final answer get nothing else on stdout.
        later = PlainScreen(main=write_aside if as_json or no_stream else write)
        await trail.see_through(
            target, session, later, trail.is_unfinished if wait else server_works
        )
        state = await session.info()
    await note_pending(target, client, state)
    if failure:
        raise failure
    await _conclude(client, session.id, reply)


async def _read(
    session: sojourn.AsyncSession, stream: sojourn.AsyncStream[Any], screen: PlainScreen | None
) -> sojourn.Reply[Any]:
    try:
        async with stream:
            if screen is None:
                return await stream.finish()
            async for chunk in stream:
                if chunk.discard:
                    screen.end_line()
                    screen.say("note", STARTED_AGAIN)
                screen.write(chunk)
            return stream.reply
    # After Ctrl-C or a closed pipe, nobody wants the rest of the reply.
    except (asyncio.CancelledError, BrokenPipeError):
        if stream.turn:
            await abandon(session.cancel(stream.turn))
        raise
    finally:
        if screen:
            screen.end_line()


async def abandon(cancelling: Awaitable[None]) -> None:
    """Cancels a turn on the way out, unless the server cannot be reached in good time."""
    with contextlib.suppress(sojourn.SojournError, TimeoutError):
        async with asyncio.timeout(_CANCEL_SECONDS):
            await cancelling


def _summary(
    state: pb.Session, reply: sojourn.Reply[Any], failure: sojourn.SojournError | None
) -> dict[str, Any]:
    return {
        "session_id": state.id,
        "turn": reply.turn,
        "status": reply.status,
        "text": reply.text,
        "output": reply.output,
        "finish_reason": reply.finish_reason,
        "usage": {name: getattr(reply.usage, name) for name in pb.Usage.DESCRIPTOR.fields_by_name},
        "waits": reply.waits,
        "background_calls": list(state.background_calls),
        "sources": reply.sources,
        "model_version": reply.model_version,
        "failure": failure and _failure_summary(failure),
    }


def _failure_summary(failure: sojourn.SojournError) -> dict[str, str]:
    summary = {"reason": failure.reason, "message": failure.message}
    if failure.provider_request_id:
        summary["provider_request_id"] = failure.provider_request_id
    return summary


async def _conclude(
    client: sojourn.AsyncClient, session_id: str, reply: sojourn.Reply[Any]
) -> None:
    if reply.status == "cancelled":
        raise click.ClickException("the turn was cancelled")
    if reply.done:
        if remark := CUT_SHORT.get(words(pb.FinishReason).get(reply.finish_reason, 0)):
            note(remark)
            raise click.exceptions.Exit(_EXIT_CUT_SHORT)
        return
    chat = f"sojourn chat --session {session_id}{secret_options(*reply.waits)}"
    note(f"Turn {reply.turn} is {reply.status}. Go on with: {chat}")
    await explain(client, session_id, reply.waits)
    raise click.exceptions.Exit(EXIT_WAITING)
