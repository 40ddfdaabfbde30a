"""`sojourn erase`."""

import sys

import click

from sojourn import v1 as pb
from sojourn_server.cli import options
from sojourn_server.cli.output import say, say_json
from sojourn_server.cli.target import Target, targeted


@click.command()
@click.option("--owner", "owners", metavar="NAME", multiple=True, help="An end user.")
@options.metadata_option("One label of sessions.")
@click.option("--dry-run", is_flag=True, help="Only say what would be erased.")
@click.option("--yes", is_flag=True, help="Do not ask first.")
@options.json_option
@targeted
async def erase(
    target: Target,
    owners: tuple[str, ...],
    metadata: dict[str, str],
    dry_run: bool,
    yes: bool,
    as_json: bool,
) -> None:
    """Erase the sessions and memories of one owner or one label."""
    if len(owners) + len(metadata) != 1:
        raise click.UsageError("give either one --owner or one --metadata")
    owner = owners[0] if owners else None
    if not (dry_run or yes or sys.stdin.isatty()):
        raise click.UsageError("there is no terminal to ask at: give --yes or --dry-run")
    async with target.connect("read") as client:
        if target.guessed:
            raise click.UsageError("this config can have several tenants: name one with --tenant")
        if not (dry_run or yes):
            found = await client.erase(owner=owner, metadata=metadata, dry_run=True)
            click.confirm(f"Erase {_amount(found)} for good?", abort=True, err=True)
        found = await client.erase(owner=owner, metadata=metadata, dry_run=dry_run)
    if as_json:
        return say_json(found)
    lines = [f"{'Would erase' if dry_run else 'Erased'} {_amount(found)}."]
    lines += (f"  {session_id}" for session_id in found.session_ids)
    if unnamed := found.sessions - len(found.session_ids):
        lines.append(f"  and {unnamed:,} more")
    if found.kept_session_ids:
        lines.append("These forks have another value of the label, and are kept:")
        lines += (f"  {session_id}" for session_id in found.kept_session_ids)
    return say("\n".join(lines))


def _amount(found: pb.EraseResponse) -> str:
    sessions = "session" if found.sessions == 1 else "sessions"
    memories = "memory" if found.memories == 1 else "memories"
    return f"{found.sessions:,} {sessions} and {found.memories:,} {memories}"
