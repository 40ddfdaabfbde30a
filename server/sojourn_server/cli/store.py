"""`sojourn store`."""

import asyncio
import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

import click

from sojourn_server.cli import output
from sojourn_server.cli.options import config_options
from sojourn_server.config import Config, load
from sojourn_server.errors import StartupError
from sojourn_server.store import Damaged, StoreError
from sojourn_server.store.database import Row
from sojourn_server.store.maintenance import backup as backups
from sojourn_server.store.maintenance import restore as restoring
from sojourn_server.store.maintenance import verify as verification
from sojourn_server.store.maintenance.audit import Flaw
from sojourn_server.store.maintenance.progress import Advance
from sojourn_server.store.maintenance.view import open_view
from sojourn_server.store.meter import BY_TENANT

_REDRAWS = 200
_CLEAR_LINE = "\r\x1b[K"


@click.group()
def store() -> None:
    """Back up, restore, verify, size and copy the store."""


@store.command()
@click.argument("file", type=click.Path(path_type=Path))
@config_options
def backup(file: Path, config: str | None, store: str | None) -> None:
    """Write a SQLite store to FILE, which must be new. A server may be running."""
    with _loaded(config, store) as loaded:
        backups.backup(loaded, file, _bar)
    output.say(f"Wrote {file}: {file.stat().st_size:,} bytes.")


@store.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--replace", "over_data", is_flag=True, help="Set aside the data that is there.")
@click.option("--despite-damage", is_flag=True, help="Take a backup that has damaged data.")
@config_options
def restore(file: Path, config: str | None, store: str | None, **consent: bool) -> None:
    """Verify the backup FILE, and make it the store. No server may be running.

    All that has happened since the backup is forgotten, deletions too.
    """
    with _loaded(config, store) as loaded:
        tally, place, kept = asyncio.run(restoring.restore(loaded, file, _bar, _report, **consent))
    output.say(f"Restored. Sessions: {tally.sessions:,}. Events: {tally.events:,}.")
    output.say(f"The store is {place}.")
    if kept:
        output.say(f"The earlier store is now {kept}. Deletions do not reach it.")
    if tally.flaws:
        output.say("Run `sojourn store verify --rebuild` before you start a server.")


@store.command()
@click.option("--rebuild", is_flag=True, help="Mend what is derived. No server may be running.")
@config_options
def verify(rebuild: bool, config: str | None, store: str | None) -> None:
    """Fold every journal, and compare it with all that is derived from it.

    A server may be running. The exit status is 1 if a fault remains.
    """
    with _loaded(config, store) as loaded:
        tally = asyncio.run(verification.verify(loaded, _bar, _report, rebuild=rebuild))
    output.say(
        f"Sessions: {tally.sessions:,}. Events: {tally.events:,}. Blobs: {tally.blobs:,}. "
        f"Faults: {tally.flaws:,}."
        + (f" Salvaged sessions: {tally.salvaged:,}." if tally.salvaged else "")
        + (f" Mended: {tally.mended:,}." if rebuild else "")
    )
    sys.exit(1 if tally.flaws > tally.mended else 0)


@store.command()
@config_options
def size(config: str | None, store: str | None) -> None:
    """Show the bytes that count toward each tenant's max_stored_bytes. A server may be running."""

    async def read(loaded: Config) -> list[Row]:
        async with open_view(loaded) as view:
            if view.version < 2:
                raise StartupError("this store has no counts yet: start a server on it once")
            return await view.fetch(BY_TENANT)

    with _loaded(config, store) as loaded:
        for tenant, stored in asyncio.run(read(loaded)):
            output.say(f"{int(stored):>15,}  {output.exact(tenant)}")


@store.command()
@click.argument("url")
@config_options
def copy(url: str, config: str | None, store: str | None) -> None:
    """Copy a SQLite store to the empty PostgreSQL store at URL: all of it, or nothing.

    No server may be running on either.
    """
    with _loaded(config, store) as loaded:
        # This import needs the PostgreSQL extra, so the other commands must not make it.
        from sojourn_server.store.maintenance import copy as copying

        counts = asyncio.run(copying.copy(loaded, url, _bar))
    tables = ("sessions", "events", "blobs", "memories", "tombstones")
    output.say(" ".join(["Copied.", *(f"{name.title()}: {counts[name]:,}." for name in tables)]))


@contextlib.contextmanager
def _loaded(config: str | None, store: str | None) -> Iterator[Config]:
    try:
        yield load(config, store=store)
    except (StartupError, StoreError, Damaged) as error:
        raise click.ClickException(str(error)) from None


@contextlib.contextmanager
def _bar(label: str, size: int) -> Iterator[Advance]:
    with click.progressbar(
        length=size,
        label=f"{label:<8}",
        file=sys.stderr,
        hidden=not (size and sys.stderr.isatty()),
        update_min_steps=size // _REDRAWS + 1,
    ) as bar:
        yield bar.update
        bar.update(size)  # for the steps since the last redraw


def _report(flaw: Flaw, mended: bool) -> None:
    if sys.stderr.isatty():
        click.echo(_CLEAR_LINE, nl=False, err=True)
    verdict = "mended" if mended else "mendable" if flaw.mend else "damaged"
    output.say(output.exact(f"{verdict:<10}{flaw.place}: {flaw.problem}"))
