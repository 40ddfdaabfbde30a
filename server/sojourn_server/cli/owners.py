"""`sojourn sessions set-owner`."""

import click

import sojourn
from sojourn_server.cli.output import exact, note, say
from sojourn_server.cli.target import Target, targeted


@click.command("set-owner")
@click.argument("session_id", metavar="[SESSION", required=False)
@click.argument("owner", metavar="USER]", required=False)
@click.option("--from-label", "key", metavar="KEY", help="Give each to the user in this label.")
@targeted
async def set_owner(
    target: Target, session_id: str | None, owner: str | None, key: str | None
) -> None:
    """Give a session that is nobody's to an end user, or all that have a label. It is for good."""
    if (owner is None) == (key is None) or (key is not None and session_id is not None):
        raise click.UsageError("give either a SESSION and a USER, or --from-label")
    async with target.connect("act") as client:
        if key is not None:
            await _from_label(client, key)
        else:
            await client.session(session_id).set_owner(owner or "")


async def _from_label(client: sojourn.AsyncClient, key: str) -> None:
    given = refused = 0
    async for each in client.list_sessions():
        if each.HasField("parent") or (owner := each.metadata.get(key, "")) in ("", each.owner):
            continue
        try:
            await client.session(each.id).set_owner(owner)
            given += 1
        except (sojourn.UnavailableError, sojourn.PermissionDeniedError):
            raise
        except sojourn.SojournError as error:
            note(exact(f"{each.id}: {error.message}"))
            refused += 1
    say(f"Sessions given an owner: {given}")
    if refused:
        raise click.ClickException(f"sessions left as they were: {refused}")
