"""`sojourn memories`."""

import click

from sojourn_server.cli.options import ListingGroup, json_option
from sojourn_server.cli.output import say, say_json, say_table
from sojourn_server.cli.target import Target, targeted
from sojourn_server.cli.words import when

_scope_option = click.option(
    "--scope", help="session/ID, owner/OWNER, agent/NAME or metadata/KEY/VALUE."
)


@click.group(cls=ListingGroup)
def memories() -> None:
    """List and erase what agents remember."""


@memories.command("list")
@_scope_option
@json_option
@targeted
async def list_(target: Target, scope: str | None, as_json: bool) -> None:
    """List memories, oldest first."""
    async with target.connect("read") as client:
        found = [memory async for memory in client.memories(scope or "")]
    if as_json:
        return say_json(found)
    rows = ((each.id, each.scope, when(each.create_time), each.text) for each in found)
    return say_table("MEMORY SCOPE CREATED TEXT", rows, empty="No memories.")


@memories.command()
@click.argument("memory_id", metavar="[MEMORY]", required=False)
@_scope_option
@json_option
@targeted
async def delete(target: Target, memory_id: str | None, scope: str | None, as_json: bool) -> None:
    """Erase one memory, or all of one scope."""
    if (memory_id is None) == (scope is None):
        raise click.UsageError("give either MEMORY or --scope")
    async with target.connect("read") as client:
        count = await client.delete_memories(id=memory_id, scope=scope)
    if memory_id and not count:
        raise click.ClickException(f"there is no memory {memory_id!r}")
    return say_json({"deleted": count}) if as_json else say(f"Deleted {count}.")
