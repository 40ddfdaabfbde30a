"""`sojourn replay`."""

import asyncio
import contextlib
import dataclasses
import logging
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

import sojourn
from sojourn_server.cli import options, output
from sojourn_server.cli.connection import Security, security_options, server_option
from sojourn_server.cli.logs import log_to_stderr
from sojourn_server.config import load
from sojourn_server.errors import StartupError
from sojourn_server.replay import run
from sojourn_server.replay.errors import ReplayError
from sojourn_server.replay.report import Report, TurnReport

EXIT_DIFFERS = 1
EXIT_INCOMPLETE = 3


class _CannotBegin(click.ClickException):
    """A script can tell this from a difference."""

    exit_code = 2


def _workers(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, list[str]]:
    sources: dict[str, list[str]] = {}
    for name, _equals, source in (each.partition("=") for each in given):
        if not (name and source):
            raise click.BadParameter("write it as NAME=MODULE:FUNCTION or NAME=FILE.json")
        sources.setdefault(name, []).append(source)
    return sources


@click.command()
@click.argument("recordings", metavar="FILE...", nargs=-1, required=True)
@click.option("--config", metavar="FILE", help="The config to test.  [default: sojourn.toml]")
@server_option("Export sessions from this server. Each FILE is then a session's id.")
@click.option("--model", metavar="PROVIDER:MODEL", help="The model of every agent and turn.")
@click.option(
    "--turn",
    "turns",
    type=click.IntRange(1),
    metavar="N",
    multiple=True,
    help="Replay only this turn. Can be repeated.",
)
@click.option(
    "--ignore",
    metavar="TOOL.ARGUMENT",
    multiple=True,
    help="An argument that may differ, or output.FIELD of a typed answer. Can be repeated.",
)
@click.option("--judge", metavar="MODULE:FUNCTION", help="A function that judges each turn.")
@click.option("--judge-model", metavar="PROVIDER:MODEL", help="A model that judges each turn.")
@click.option("--criteria", metavar="TEXT", help="What that model judges by.")
@click.option(
    "--worker",
    "workers",
    metavar="NAME=MODULE:FUNCTION",
    multiple=True,
    callback=_workers,
    help="A tool that the workers of NAME offer, or a JSON file of them. Can be repeated.",
)
@options.secret_option
@click.option("--tenant", metavar="NAME", help="The tenant to replay as.")
@click.option(
    "--jobs",
    type=click.IntRange(1, run.MAX_JOBS),
    metavar="N",
    default=1,
    show_default=True,
    help="How many turns to replay at once.",
)
@click.option("--allow-skips", is_flag=True, help="Pass although some turns cannot be replayed.")
@options.json_option
@security_options
def replay(
    recordings: tuple[str, ...], config: str | None, server: str | None, as_json: bool, **given: Any
) -> None:
    """Run the turns of exported sessions against the present config, and show what differs.

    Models are asked, but no tool runs: each call is answered from the recording.

    The exit status is 1 if calls, an outcome or a judge's verdict differ, or if a turn could not
    be finished. It is 2 if the replay cannot begin, and 3 if turns were skipped.
    """
    log_to_stderr(logging.WARNING)
    access = Security(**{each.name: given.pop(each.name) for each in dataclasses.fields(Security)})
    named = click.get_current_context().get_parameter_source("server")
    if named is not ParameterSource.COMMANDLINE and any(map(_is_file, recordings)):
        server = None

    async def replayed() -> Report:
        chosen, loaded = run.Options(**given), load(config)
        sessions = await (_exported(server, access, recordings) if server else _read(recordings))
        return await run.replay(sessions, loaded, chosen, (lambda _: None) if as_json else _say)

    try:
        # What users' modules print must not pass for the report.
        with contextlib.redirect_stdout(sys.stderr):
            report = asyncio.run(replayed())
    except (ReplayError, StartupError) as error:
        raise _CannotBegin(str(error)) from None
    if as_json:
        turns = list(map(_as_json, report.turns))
        output.say_json(
            {"passed": report.passed, "turns": turns, "judge_usage": report.judge_usage}
        )
    else:
        output.say(report.summary)
    if not report.passed:
        sys.exit(EXIT_DIFFERS if report.failed else EXIT_INCOMPLETE)


def _is_file(name: str) -> bool:
    return name == "-" or os.path.exists(name)  # noqa: PTH110 - Path raises for a long name.


async def _read(names: tuple[str, ...]) -> list[run.Session]:
    for name in names:
        if not _is_file(name):
            raise ReplayError(f"there is no file {name}. To name a session, give --server")
    return [
        await (run.read(sys.stdin.buffer, "stdin") if name == "-" else run.read(Path(name), name))
        for name in names
    ]


async def _exported(server: str, access: Security, ids: tuple[str, ...]) -> list[run.Session]:
    sessions = []
    try:
        async with sojourn.AsyncClient(server, **access.keywords()) as client:
            for session_id in ids:
                with tempfile.TemporaryFile() as file:
                    await client.session(session_id).export(file, children=False)
                    file.seek(0)
                    sessions.append(await run.read(file, session_id))
    except sojourn.SojournError as error:
        raise ReplayError(access.explain(error)) from None
    return sessions


def _say(turn: TurnReport) -> None:
    output.say(str(turn))


def _as_json(turn: TurnReport) -> dict[str, Any]:
    return {"status": turn.status, **dataclasses.asdict(turn)}
