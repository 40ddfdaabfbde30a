"""`sojourn sessions update`."""

import asyncio
import dataclasses
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from typing import IO, Any

import click

import sojourn
from sojourn import v1 as pb
from sojourn_server.cli import options
from sojourn_server.cli.filters import session_filters
from sojourn_server.cli.output import exact, note, say, say_json
from sojourn_server.cli.target import Target, targeted

_AT_ONCE = 16
_SECONDS_BETWEEN_NOTES = 2
_RESETTABLE = ("instructions", *pb.Profile.DESCRIPTOR.fields_by_name, "output_schema")


def revision_text(agent: pb.AgentSpec) -> str:
    """What `sessions show` says of a spec. An end user is shown no model, and nothing of this."""
    if not agent.profile.model:
        return ""
    return f"{agent.revision or 'unknown'}{' (pinned)' if _is_pinned(agent) else ''}"


def _is_pinned(agent: pb.AgentSpec) -> bool:
    return agent.pin if agent.HasField("pin") else not agent.revision


def _text(_: click.Context, __: click.Parameter, file: IO[bytes] | None) -> str | None:
    if file is None:
        return None
    if not (text := options.decode(file.read(), "the file of instructions").strip()):
        raise click.BadParameter("it is empty")
    return text


@click.command()
@click.argument("session_ids", metavar="[SESSION]...", nargs=-1)
@session_filters
@click.option("--all", "everything", is_flag=True, help="Every session, with no filter.")
@click.option("--pin/--unpin", default=None, help="Keep the spec as it is, or follow the config.")
@click.option("--set-agent", metavar="NAME", help="Take up this agent, and keep the overrides.")
@click.option("--set-model", metavar="PROVIDER:MODEL", help="Override the model.")
@click.option(
    "--set-instructions",
    metavar="FILE",
    type=click.File("rb"),
    callback=_text,
    help="Override the instructions with this file's text.",
)
@click.option(
    "--reset",
    metavar="SETTING",
    type=click.Choice(_RESETTABLE),
    multiple=True,
    help="Drop an override, such as instructions or model. Can be repeated.",
)
@click.option("--lift-restrictions", is_flag=True, help="Give back all that clients took away.")
@click.option("--dry-run", is_flag=True, help="Name the sessions, and change nothing.")
@options.json_option
@targeted
async def update(
    target: Target,
    session_ids: tuple[str, ...],
    everything: bool,
    pin: bool | None,
    set_agent: str | None,
    set_model: str | None,
    set_instructions: str | None,
    reset: tuple[str, ...],
    lift_restrictions: bool,
    dry_run: bool,
    as_json: bool,
    **filters: Any,
) -> None:
    """Pin, unpin or change sessions: those named, those that the filters find, or all.

    A filter passes by workflows, and children unless it is --parent. It is safe to run again.
    """
    if sum(map(bool, (session_ids, everything, any(filters.values())))) != 1:
        raise click.UsageError("choose the sessions in one way: by id, by filters, or with --all")
    if "" in (set_agent, set_model):
        raise click.UsageError("--set-agent and --set-model cannot be empty")
    given = {"pin": pin, "agent": set_agent, "model": set_model, "instructions": set_instructions}
    change: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    change |= {"reset": reset} if reset else {}
    change |= {"lift_restrictions": True} if lift_restrictions else {}
    if not change:
        raise click.UsageError("say what to change, as with --unpin or --set-model")
    async with target.connect("read" if dry_run else "act") as client:
        run = _Run(client, change, dry_run, quiet=as_json)
        await run.over(_named(client, session_ids) if session_ids else _found(client, filters))
    run.report(as_json)


async def _named(client: sojourn.AsyncClient, ids: tuple[str, ...]) -> AsyncIterator[pb.Session]:
    # All are read first, so that a mistyped id changes nothing.
    for session in [await client.get_session(each) for each in dict.fromkeys(ids)]:
        yield session


async def _found(
    client: sojourn.AsyncClient, filters: Mapping[str, Any]
) -> AsyncIterator[pb.Session]:
    async for session in client.list_sessions(order="creation", full=True, **filters):
        if not session.workflow and (filters["parent"] or not session.HasField("parent")):
            yield session


@dataclasses.dataclass
class _Run:
    client: sojourn.AsyncClient
    change: Mapping[str, Any]
    dry_run: bool
    quiet: bool
    updated: int = 0
    unchanged: int = 0
    refused: int = 0
    chosen: list[str] = dataclasses.field(default_factory=list)
    """The sessions of a dry run, where they are printed at the end."""
    inferred: Counter[str] = dataclasses.field(default_factory=Counter)
    """By setting, the sessions of release 0.1.0 in which it now counts as overridden."""
    _noted: float = dataclasses.field(default_factory=time.monotonic)

    async def over(self, sessions: AsyncIterator[pb.Session]) -> None:
        working: set[asyncio.Task[None]] = set()
        try:
            async for session in sessions:
                if len(working) == _AT_ONCE:
                    ended, working = await asyncio.wait(working, return_when="FIRST_COMPLETED")
                    await asyncio.gather(*ended)
                working.add(asyncio.create_task(self._visit(session)))
            await asyncio.gather(*working)
        except BaseException:
            for task in working:
                task.cancel()
            await asyncio.gather(*working, return_exceptions=True)
            if self.updated and not self.dry_run:
                note(f"Stopped early. {self._counts()}")
            raise

    async def _visit(self, session: pb.Session) -> None:
        if not self._would_change(session.agent):
            self.unchanged += 1
        elif not self.dry_run:
            await self._update(session)
        else:
            self.updated += 1
            if self.quiet:
                self.chosen.append(session.id)
            else:
                say(exact(f"{session.id}  {session.agent.name}  {revision_text(session.agent)}"))
        if (now := time.monotonic()) - self._noted >= _SECONDS_BETWEEN_NOTES:
            self._noted = now
            note(f"So far: {self._counts()}")

    def _would_change(self, agent: pb.AgentSpec) -> bool:
        """A session that is seen to be as it should is not woken. Some changes cannot be seen."""
        own = {name: getattr(agent.profile, name, agent.instructions) for name in agent.overridden}
        own["pin"] = _is_pinned(agent)
        return any(own.get(name) != value for name, value in self.change.items())

    async def _update(self, session: pb.Session) -> None:
        try:
            await self.client.session(session.id).update(keep_overrides=True, **self.change)
            self.updated += 1
            if not session.agent.revision and "pin" in self.change:
                now = (await self.client.get_session(session.id)).agent
                self.inferred.update({*now.overridden} - {*session.agent.overridden, *self.change})
        except sojourn.SojournError as error:
            is_general = isinstance(error, sojourn.UnavailableError | sojourn.UnauthenticatedError)
            if is_general or error.reason == "MISSING_SCOPE":
                raise
            note(exact(f"{session.id}: {error.message}"))
            self.refused += 1

    def _counts(self) -> str:
        verb = "would be updated" if self.dry_run else "updated"
        refused = f", {self.refused} refused" if self.refused else ""
        return f"{self.updated} {verb}, {self.unchanged} needed no change{refused}."

    def report(self, as_json: bool) -> None:
        if as_json:
            counts = {name: getattr(self, name) for name in ("updated", "unchanged", "refused")}
            say_json(counts | ({"dry_run": self.chosen} if self.dry_run else {}))
        else:
            say(f"Sessions: {self._counts()}")
        for name, count in sorted(self.inferred.items()):
            kept = f"Sessions of release 0.1.0 that keep their own {name}: {count}."
            note(f"{kept} If no client set that, add --reset {name}.")
        if self.refused:
            sys.exit(1)
