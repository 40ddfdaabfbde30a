"""`sojourn sessions update`."""

from collections import Counter
from collections.abc import Mapping
from typing import IO, Any

import click

import sojourn
from sojourn import v1 as pb
from sojourn_server.cli import bulk, options
from sojourn_server.cli.target import Target, targeted

_RESETTABLE = ("instructions", *pb.Profile.DESCRIPTOR.fields_by_name, "output_schema")


def revision_text(session: pb.Session) -> str:
    """What `sessions show` says of a spec. An end user is shown no model, and nothing of this."""
    if not (agent := session.agent).profile.model:
        return ""
    pins = {"pinned": _is_pinned(agent), "pinned by its agent": session.pinned_by_agent}
    marks = ", ".join(mark for mark, holds in pins.items() if holds)
    return f"{agent.revision or 'unknown'} ({marks})".removesuffix(" ()")


def _is_pinned(agent: pb.AgentSpec) -> bool:
    return agent.pin if agent.HasField("pin") else not agent.revision


def _text(_: click.Context, __: click.Parameter, file: IO[bytes] | None) -> str | None:
    if file is None:
        return None
    if not (text := options.decode(file.read(), "the file of instructions").strip()):
        raise click.BadParameter("it is empty")
    return text


@click.command()
@bulk.choosing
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
@options.json_option
@targeted
async def update(
    target: Target,
    pin: bool | None,
    set_agent: str | None,
    set_model: str | None,
    set_instructions: str | None,
    reset: tuple[str, ...],
    lift_restrictions: bool,
    dry_run: bool,
    as_json: bool,
    **choosing: Any,
) -> None:
    """Pin, unpin or change sessions: those named, those that the filters find, or all.

    A filter passes by workflows, and children unless it is --parent. It is safe to run again.
    """
    choice = bulk.chosen(**choosing)
    if "" in (set_agent, set_model):
        raise click.UsageError("--set-agent and --set-model cannot be empty")
    given = {"pin": pin, "agent": set_agent, "model": set_model, "instructions": set_instructions}
    change: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    if both := sorted(change.keys() & set(reset)):
        raise click.UsageError(f"--set-{both[0]} does not go with --reset {both[0]}")
    change |= {"reset": reset} if reset else {}
    change |= {"lift_restrictions": True} if lift_restrictions else {}
    if not change:
        raise click.UsageError("say what to change, as with --unpin or --set-model")
    async with target.connect("read" if dry_run else "act") as client:
        await (run := _Updates(client, change, dry_run=dry_run, as_json=as_json)).over(choice)
    run.report()


class _Updates(bulk.Run):
    verb = "updated"

    def __init__(self, client: sojourn.AsyncClient, change: Mapping[str, Any], **how: bool) -> None:
        super().__init__(client, **how)
        self._change = change
        # By setting, this counts the sessions of release 0.1.0 that now have it as an override.
        self._inferred = Counter[str]()

    async def would_change(self, session: pb.Session) -> bool:
        agent = session.agent
        own = {name: getattr(agent.profile, name, agent.instructions) for name in agent.overridden}
        own["pin"] = _is_pinned(agent)
        if all(own.get(name) == value for name, value in self._change.items()):
            return False
        handle = self.client.session(session.id)
        return bool(await handle.update(keep_overrides=True, dry_run=True, **self._change))

    def about(self, session: pb.Session) -> str:
        return revision_text(session)

    async def change(self, session: pb.Session) -> None:
        await self.client.session(session.id).update(keep_overrides=True, **self._change)
        if not session.agent.revision and "pin" in self._change:
            now = (await self.client.get_session(session.id)).agent
            self._inferred.update({*now.overridden} - {*session.agent.overridden, *self._change})

    def remarks(self) -> list[str]:
        return [
            f"Sessions of release 0.1.0 that keep their own {name}: {count}. "
            f"If no client set that, add --reset {name}."
            for name, count in sorted(self._inferred.items())
        ]
