"""`sojourn usage`."""

import datetime
from typing import Any

import click

from sojourn import v1 as pb
from sojourn_server.cli import times
from sojourn_server.cli.options import json_option
from sojourn_server.cli.output import note, say_json, say_table
from sojourn_server.cli.target import Target, targeted
from sojourn_server.cli.words import money
from sojourn_server.text import quoted

_KEYS = ("tenant", "owner", "day", "agent", "model", "purpose")
_CALLS = ("calls", "estimated_calls", "unpriced_calls")
_ENDS, _MIDNIGHT = ("since", "until"), datetime.time()
_TOKENS = ("input", "output", "cached_input", "cache_write", "reasoning")


def _keys(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> list[str]:
    keys = [key for each in given for key in each.lower().replace(",", " ").split()]
    for key in set(keys).difference(_KEYS):
        raise click.BadParameter(f"{key!r} is none of {', '.join(_KEYS)}")
    return list(dict.fromkeys(keys))


@click.command()
@click.option(
    "--by",
    metavar="KEY",
    multiple=True,
    callback=_keys,
    help="Give a row for each tenant, owner, day, agent, model or purpose. Can be repeated.",
)
@click.option(
    "--since", metavar="TIME", callback=times.bound, help="The first local day or time, or 2h."
)
@click.option("--until", metavar="TIME", callback=times.bound, help="The last local day or time.")
@click.option("--owner", metavar="NAME", help="Only this owner's calls.")
@click.option("--agent", metavar="NAME", help="Only this agent's calls.")
@click.option("--model", metavar="PROVIDER:MODEL", help="Only the calls to this model.")
@json_option
@targeted
async def usage(target: Target, by: list[str], as_json: bool, **only: Any) -> None:
    """Total the model calls, their tokens and their cost in US dollars.

    Here --tenant keeps only that tenant's calls, and also goes with a server.
    """
    only["tenant"], target.tenant = target.tenant, None
    async with target.connect("read") as client:
        rows = [total async for total in client.usage(by, **only)]
        # Rows by keys cannot show the calls that have no record at all.
        (whole,) = [total async for total in client.usage(**only)] if by else rows
        if (agent := only["agent"]) and not whole.calls:
            (ever,) = [total async for total in client.usage(agent=agent, tenant=only["tenant"])]
            if not ever.calls:
                note(f"No call is recorded for the agent {quoted(agent)}. Check its spelling.")
    totals = [total for total in rows if total.calls or _gap(total)]
    if gap := _gap(whole):
        note(f"Calls before the store's upgrade at {gap} are not recorded: see --since.")
    keys = [key for key in _KEYS if totals and totals[0].HasField(key)]  # type: ignore[arg-type]
    if "day" in by and any(only[end] and only[end].time() != _MIDNIGHT for end in _ENDS):
        note("Rows are days in UTC, and this range cuts one. For whole days: '2026-03-31 UTC'.")
    if as_json:
        return say_json([_as_json(total, keys) for total in totals])
    header = " ".join([*keys, "calls estimated input output cost"]).upper()
    empty = "No model calls are recorded." if gap else "No model calls."
    say_table(header, (_cells(total, keys) for total in totals), empty=empty)
    if unpriced := sum(total.unpriced_calls for total in totals):
        note(f"Calls with no known price: {unpriced:,}. The config's [prices] can give models one.")
    return None


def _gap(total: pb.UsageTotal) -> str | None:
    return total.unrecorded_until.ToJsonString() if total.HasField("unrecorded_until") else None


def _as_json(total: pb.UsageTotal, keys: list[str]) -> dict[str, Any]:
    row = {name: getattr(total, name) for name in (*keys, *_CALLS)}
    row |= {f"{kind}_tokens": getattr(total.usage, f"{kind}_tokens") for kind in _TOKENS}
    known = total.usage.cost_nanos / 1e9
    return row | {
        "cost": total.cost if total.HasField("cost") else None,
        "known_cost": known,
        "unrecorded_until": _gap(total),
    }


def _cells(total: pb.UsageTotal, keys: list[str]) -> list[str]:
    used = total.usage
    counts = total.calls, total.estimated_calls, used.input_tokens, used.output_tokens
    names = (getattr(total, key) or "-" for key in keys)
    cost = f"at least ${used.cost_nanos / 1e9:,.4f}" if _gap(total) else money(used)
    return [*names, *(f"{count:,}" for count in counts), cost]
