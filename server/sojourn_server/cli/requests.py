"""`sojourn sessions request`."""

import click

from sojourn import v1 as pb
from sojourn_server.cli import options
from sojourn_server.cli.output import exact, note, say_json, write_body
from sojourn_server.cli.target import Target, targeted

_GAPS = {
    pb.REQUEST_GAP_CONTEXT: "what context providers added was not recorded (see record_context)",
    pb.REQUEST_GAP_CREDENTIALS: "credentials from the config are hidden",
    pb.REQUEST_GAP_UNCONFIRMED: "it is as planned, and nothing records that it was sent",
    pb.REQUEST_GAP_REDACTED: "a message has been redacted since",
    pb.REQUEST_GAP_NO_RECORD: "the call has no record, so today's config stands in",
    pb.REQUEST_GAP_ENCODER: "this server writes it otherwise than the one that sent it",
    pb.REQUEST_GAP_UNGUARDED: "the start of a paused reply was not recorded",
}


@click.command()
@options.session_argument
@click.argument("seq", type=click.IntRange(1, 2**63 - 1))
@click.option(
    "--number",
    type=click.IntRange(1, 2**32 - 1),
    metavar="N",
    help="Which request, where the call took several. By default the last.",
)
@options.json_option
@targeted
async def request(
    target: Target, session_id: str, seq: int, number: int | None, as_json: bool
) -> None:
    """Print what the model was sent for the reply, summary, plan or verdict at a position.

    The body goes to stdout, and stderr says whether it is exact.
    """
    async with target.connect("read") as client:
        sent = await client.session(session_id).model_request(seq, number=number)
    if as_json:
        about = {name: getattr(sent, name) for name in ("began_seq", "purpose", "number", "count")}
        gaps = [pb.RequestGap.Name(gap) for gap in sent.gaps]
        verdict = {"model": sent.model, "exact": sent.exact, "gaps": gaps}
        return say_json(about | verdict | {"body": sent.body.decode(errors="replace")})
    write_body(sent.body)
    which = f"Request {sent.number} of {sent.count}" if sent.count > 1 else "The request"
    why = "; ".join(_GAPS.get(gap, "for a reason that needs a newer Sojourn") for gap in sent.gaps)
    judged = "is exact" if sent.exact else f"is not exact: {why}"
    return note(exact(f"{which} to {sent.model} ({sent.purpose}) {judged}."))
