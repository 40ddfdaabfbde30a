"""Sums over the parts of a budget, which are the fields of `Allowance`."""

from sojourn import v1 as pb
from sojourn_server.core.units import tokens

Amounts = dict[str, int]
"""By field of `Allowance`. A limit or a share does not bind a part that it lacks."""

TOKENS, SUBAGENTS = "tokens", "subagents"


def cost_of(usage: pb.Usage, subagents: int = 0) -> Amounts:
    return {TOKENS: tokens(usage), SUBAGENTS: subagents}


def amounts_of(allowance: pb.Allowance) -> Amounts:
    return {field.name: amount for field, amount in allowance.ListFields()}


def allowance_of(amounts: Amounts) -> pb.Allowance | None:
    return pb.Allowance(**amounts) if amounts else None


def plus(first: Amounts, second: Amounts) -> Amounts:
    # A provider's absurd figure must still fit a snapshot.
    return {
        part: min(first.get(part, 0) + second.get(part, 0), 2**64 - 1) for part in first | second
    }


def minus(limit: Amounts, spent: Amounts) -> Amounts:
    return {part: most - spent.get(part, 0) for part, most in limit.items()}
