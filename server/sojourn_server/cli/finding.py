"""`sojourn sessions find`."""

from typing import Any

import click

from sojourn import v1 as pb
from sojourn_server.cli import options
from sojourn_server.cli.filters import note_unknown, session_filters
from sojourn_server.cli.output import brief, exact, note, say, say_json
from sojourn_server.cli.target import Target, targeted
from sojourn_server.cli.words import when


@click.command()
@click.argument("query", metavar="WORDS...", nargs=-1, required=True)
@session_filters
@click.option(
    "--role",
    type=click.Choice(["user", "assistant", "tool", "summary"], case_sensitive=False),
    help="Only the words of this role.",
)
@options.limit_option
@click.option("--page-token", metavar="TOKEN", default="", help="Go on where a search stopped.")
@options.json_option
@targeted
async def find(
    target: Target, query: tuple[str, ...], limit: int, page_token: str, as_json: bool, **only: Any
) -> None:
    """Find the sessions in which one message holds all of these words, newest first.

    Double quotes make a phrase. Only text that was written between --since and --until counts.
    """
    found: list[pb.SessionMatch] = []
    async with target.connect("read") as client:
        while True:
            size = min(limit - len(found), 1000) if limit else 0
            page = await client.search_page(
                " ".join(query), page_size=size, page_token=page_token, **only
            )
            found += page.matches
            # A search of a large store takes a while, so each match is shown as it is found.
            for match in () if as_json else page.matches:
                say(_lines(match))
            for session_id in page.damaged_session_ids:
                note(exact(f"{session_id} is damaged, and was not searched."))
            if not (page_token := page.next_page_token) or 0 < limit == len(found):
                break
        if not found:
            await note_unknown(client, only)
    if page_token:
        note(f"These are the newest {limit}. --page-token {page_token} searches on.")
    if as_json:
        say_json(found)
    elif not found:
        note("No matches.")


def _lines(match: pb.SessionMatch) -> str:
    session, hit = match.session, match.hit
    about = session.id, when(hit.time), session.workflow or session.agent.name, session.owner
    marks = {"rewound": hit.rewound, "similar words": match.by_stems}
    remarks = "".join(f" ({mark})" for mark, holds in marks.items() if holds)
    heading = exact("  ".join(filter(None, about)))
    return f"{heading}\n  {hit.seq} {hit.role}{remarks}: {brief(hit.snippet, 300)}"
