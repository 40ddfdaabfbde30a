"""`sojourn worker`. It runs users' code on the SDK, and loads nothing of the server."""

import asyncio
import contextlib
import faulthandler
import logging
import os
import pkgutil
import sys
from pathlib import Path
from typing import Any

import click

import sojourn
from sojourn import forks
from sojourn.adapter import LifespanError
from sojourn.text import describe
from sojourn_server import exits
from sojourn_server.cli.connection import Security, security_options, server_option
from sojourn_server.cli.logs import log_to_stderr
from sojourn_server.cli.output import note

_MAX_SLOTS = 10_000
_LEFTOVER_SECONDS = 5


def _references(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> tuple[str, ...]:
    for reference in given:
        module, _colon, name = reference.partition(":")
        if module.endswith(".py") or not all(map(str.isidentifier, f"{module}.{name}".split("."))):
            raise click.BadParameter(f"write {reference!r} as module:name, such as shop:refund")
    return given


@click.command()
@click.argument("name")
@click.argument(
    "functions", metavar="MODULE:FUNCTION...", nargs=-1, required=True, callback=_references
)
@server_option("The server.", required=True)
@click.option(
    "--slots",
    type=click.IntRange(1, _MAX_SLOTS),
    metavar="N",
    default=32,
    show_default=True,
    help="How many calls to run at once.",
)
@click.option(
    "--lifespan",
    "hooks",
    metavar="MODULE:NAME",
    multiple=True,
    callback=_references,
    help="A hook that opens and closes what the tools share. Can be repeated.",
)
@security_options
def worker(
    name: str,
    functions: tuple[str, ...],
    server: str,
    slots: int,
    hooks: tuple[str, ...],
    **security: Any,
) -> None:
    """Offer functions as the tools of the server's [workers.NAME] section, and run their calls.

    Modules are looked for in the current folder first. SIGTERM or Ctrl-C lets the running calls
    finish, and a second one stops the worker at once.
    """
    log_to_stderr(logging.INFO, "sojourn")
    faulthandler.enable()
    sys.path.insert(0, str(Path.cwd()))
    access = Security(**security)
    try:
        tools, lifespan = list(map(_tool, functions)), list(map(_imported, hooks))
        keywords = access.keywords()
        running = sojourn.Worker(name, tools, server, slots=slots, lifespan=lifespan, **keywords)
    except sojourn.SojournError as error:
        raise click.ClickException(error.message) from None
    _stop_on_signals(running)
    raise click.exceptions.Exit(asyncio.run(_serve(running, access)))


def _imported(reference: str) -> Any:
    try:
        return pkgutil.resolve_name(reference)
    except (Exception, SystemExit) as error:
        raise click.ClickException(f"cannot import {reference!r}: {describe(error)}") from None


def _tool(reference: str) -> sojourn.Tool:
    if isinstance(found := _imported(reference), sojourn.Tool):
        return found
    if not callable(found):
        raise click.ClickException(f"{reference} is a {type(found).__name__}, not a function")
    # A partial or a lambda has no name of its own, and a decorator may have lost it.
    return sojourn.Tool(found, name=reference.replace(":", ".").rpartition(".")[2])


def _stop_on_signals(running: sojourn.Worker) -> None:
    """The second signal does not go through the event loop, which a tool may be blocking."""

    def drain(*_: object) -> None:
        forks.on_stop_signals(stop)
        running.drain()
        _tell("Letting the running calls finish. Another signal stops at once.")

    def stop(number: int, _: object) -> None:
        _tell("Stopped. The server applies on_crash to the calls that were running.")
        os._exit(128 + number)

    forks.on_stop_signals(drain)


def _tell(line: str) -> None:
    """Bypasses sys.stderr, since a signal may come in the middle of a write to that."""
    with contextlib.suppress(OSError):
        os.write(2, f"{line}\n".encode())


async def _serve(running: sojourn.Worker, access: Security) -> int:
    status = 0
    try:
        await running.serve()
    except (sojourn.SojournError, LifespanError) as error:
        status = 1
        note(f"Error: {error if isinstance(error, LifespanError) else access.explain(error)}")
    # Closing the loop waits for every task and pooled thread that a tool has left behind.
    exits.within(_LEFTOVER_SECONDS, status, "a tool has left work running")
    return status
