"""Chooses many sessions and does one thing to each, for `sessions update` and `cancel`."""

import abc
import asyncio
import sys
import time
from collections.abc import AsyncIterator, Mapping
from typing import Any, NamedTuple

import click

import sojourn
from sojourn import v1 as pb
from sojourn_server.cli import options
from sojourn_server.cli.filters import note_unknown, session_filters
from sojourn_server.cli.output import exact, note, say, say_json

_AT_ONCE = 16
_SECONDS_BETWEEN_NOTES = 2

choosing = options.together(
    click.argument("session_ids", metavar="[SESSION]...", nargs=-1),
    session_filters,
    click.option("--all", "everything", is_flag=True, help="Every session, with no filter."),
    click.option("--dry-run", is_flag=True, help="Name the sessions, and change nothing."),
)
"""A command takes `dry_run`, and gives the others to `chosen`."""


class Choice(NamedTuple):
    ids: tuple[str, ...]
    filters: Mapping[str, Any]

    async def sessions(self, client: sojourn.AsyncClient) -> AsyncIterator[pb.Session]:
        if self.ids:
            # All are read first, so that a mistyped id changes nothing.
            for session in [await client.get_session(each) for each in dict.fromkeys(self.ids)]:
                yield session
            return
        async for session in client.list_sessions(order="creation", full=True, **self.filters):
            if not session.workflow and (self.filters["parent"] or not session.HasField("parent")):
                yield session


def chosen(session_ids: tuple[str, ...], everything: bool, **filters: Any) -> Choice:
    # A script's unset variable must not widen the choice.
    for name in (name for name, value in filters.items() if value == ""):
        raise click.UsageError(f"--{name} cannot be empty")
    if sum(map(bool, (session_ids, everything, any(filters.values())))) != 1:
        raise click.UsageError("choose the sessions in one way: by id, by filters, or with --all")
    return Choice(session_ids, filters)


class Run(abc.ABC):
    verb: str
    """What is done to a session, as a past participle."""

    def __init__(self, client: sojourn.AsyncClient, *, dry_run: bool, as_json: bool) -> None:
        self.client = client
        self._dry_run = dry_run
        self._as_json = as_json
        self._done = self._unchanged = self._refused = 0
        # These are the sessions of a dry run, where they are printed at the end.
        self._named: list[str] = []
        self._noted = time.monotonic()

    @abc.abstractmethod
    async def would_change(self, session: pb.Session) -> bool:
        """It wakes no session, and may raise what `change` would."""

    @abc.abstractmethod
    def about(self, session: pb.Session) -> str:
        """What a dry run says of it, after its id and its agent."""

    @abc.abstractmethod
    async def change(self, session: pb.Session) -> None: ...

    def remarks(self) -> list[str]:
        return []

    async def over(self, choice: Choice) -> None:
        working: set[asyncio.Task[None]] = set()
        try:
            async for session in choice.sessions(self.client):
                if len(working) == _AT_ONCE:
                    ended, working = await asyncio.wait(working, return_when="FIRST_COMPLETED")
                    await asyncio.gather(*ended)
                working.add(asyncio.create_task(self._visit(session)))
            await asyncio.gather(*working)
            if not (self._done or self._unchanged or self._refused):
                await note_unknown(self.client, choice.filters)
        except BaseException:
            for task in working:
                task.cancel()
            await asyncio.gather(*working, return_exceptions=True)
            if self._done and not self._dry_run:
                note(f"Stopped early. {self._counts()}")
            raise

    async def _visit(self, session: pb.Session) -> None:
        if await self._try(session) and self._dry_run:
            if self._as_json:
                self._named.append(session.id)
            else:
                say(exact(f"{session.id}  {session.agent.name}  {self.about(session)}"))
        if (now := time.monotonic()) - self._noted >= _SECONDS_BETWEEN_NOTES:
            self._noted = now
            note(f"So far: {self._counts()}")

    async def _try(self, session: pb.Session) -> bool:
        try:
            if not await self.would_change(session):
                self._unchanged += 1
                return False
            if not self._dry_run:
                await self.change(session)
        except sojourn.SojournError as error:
            is_general = isinstance(error, sojourn.UnavailableError | sojourn.UnauthenticatedError)
            if is_general or error.reason == "MISSING_SCOPE":
                raise
            note(exact(f"{session.id}: {error.message}"))
            self._refused += 1
            return False
        self._done += 1
        return True

    def _counts(self) -> str:
        verb = f"would be {self.verb}" if self._dry_run else self.verb
        refused = f", {self._refused} refused" if self._refused else ""
        return f"{self._done} {verb}, {self._unchanged} needed no change{refused}."

    def report(self) -> None:
        if self._as_json:
            counts = {self.verb: self._done, "unchanged": self._unchanged, "refused": self._refused}
            say_json(counts | ({"dry_run": self._named} if self._dry_run else {}))
        else:
            say(f"Sessions: {self._counts()}")
        for remark in self.remarks():
            note(remark)
        if self._refused:
            sys.exit(1)
