"""`sojourn usage`."""

import datetime
from typing import Any

import click

from sojourn import v1 as pb
from sojourn_server.cli.options import json_option
from sojourn_server.cli.output import note, say_json, say_table
from sojourn_server.cli.target import Target, targeted
from sojourn_server.cli.words import money

_KEYS = ("tenant", "owner", "day", "agent", "model", "purpose")
_CALLS = ("calls", "estimated_calls", "unpriced_calls")
_TOKENS = ("input", "output", "cached_input", "cache_write", "reasoning")


def _keys(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> list[str]:
    keys = [key for each in given for key in each.lower().replace(",", " ").split()]
    for key in set(keys).difference(_KEYS):
        raise click.BadParameter(f"{key!r} is none of {', '.join(_KEYS)}")
    return list(dict.fromkeys(keys))


def _time(_: click.Context, option: click.Parameter, text: str | None) -> datetime.datetime | None:
    if text is None:
        return None
    try:
        time = datetime.datetime.fromisoformat(text.strip().upper())
        if option.name == "until" and len(text.strip()) <= len("2026-03-31"):
            time += datetime.timedelta(1)
        return time.astimezone(datetime.UTC) if time.tzinfo else time.replace(tzinfo=datetime.UTC)
    except (ValueError, OverflowError):
        raise click.BadParameter("write it as 2026-03-31, or 2026-03-31T09:00+01:00") from None


@click.command()
@click.option(
    "--by",
    metavar="KEY",
    multiple=True,
    callback=_keys,
    help="Give a row for each tenant, owner, day, agent, model or purpose. Can be repeated.",
)
@click.option("--since", metavar="TIME", callback=_time, help="The first day, or a time. In UTC.")
@click.option("--until", metavar="TIME", callback=_time, help="The last day, or a time. In UTC.")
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
        totals = [total async for total in client.usage(by, **only) if total.calls]
    keys = [key for key in _KEYS if totals and totals[0].HasField(key)]  # type: ignore[arg-type]
    if as_json:
        return say_json([_as_json(total, keys) for total in totals])
    header = " ".join([*keys, "calls estimated input output cost"]).upper()
    say_table(header, (_cells(total, keys) for total in totals), empty="No model calls.")
    if unpriced := sum(total.unpriced_calls for total in totals):
        note(f"Calls with no known price: {unpriced:,}. The config's [prices] can give models one.")
    return None


def _as_json(total: pb.UsageTotal, keys: list[str]) -> dict[str, Any]:
    row = {name: getattr(total, name) for name in (*keys, *_CALLS)}
    row |= {f"{kind}_tokens": getattr(total.usage, f"{kind}_tokens") for kind in _TOKENS}
    known = total.usage.cost_nanos / 1e9
    return row | {"cost": total.cost if total.HasField("cost") else None, "known_cost": known}


def _cells(total: pb.UsageTotal, keys: list[str]) -> list[str]:
    used = total.usage
    counts = total.calls, total.estimated_calls, used.input_tokens, used.output_tokens
    names = (getattr(total, key) or "-" for key in keys)
    return [*names, *(f"{count:,}" for count in counts), money(used)]
