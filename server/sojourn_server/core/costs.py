"""What tokens cost. Money is counted in billionths of a US dollar, so that sums are exact."""

from collections.abc import Sequence

from sojourn import v1 as pb
from sojourn_server.config.prices import Price, Rates

NANOS = 10**9
"""How many of them make a dollar."""
_NANOS_PER_RATE = NANOS // 10**6


def dollars(usage: pb.Usage) -> float:
    return usage.cost_nanos / NANOS


def add_cost(
    usage: pb.Usage, price: Price | None, *, long_cache: bool = False, uses: Sequence[str] = ()
) -> None:
    """Prices one call's usage in place. With no price it stays unpriced, which is not free.

    `uses` names a hosted tool for each use. Where a fee is unknown, the cost is the known part.
    """
    if price is None:
        return
    read, wrote = usage.input_tokens, usage.output_tokens
    rates: Rates = price
    for tier in price.tiers:
        if read > tier.above:
            rates = tier
    storing = rates.cache_write
    if long_cache and rates.cache_write_1h is not None:
        storing = rates.cache_write_1h
    cached = min(usage.cached_input_tokens, read)
    stored = min(usage.cache_write_tokens, read - cached)
    thought = min(usage.reasoning_tokens, wrote)
    cost = (
        (read - cached - stored) * rates.input
        + cached * (rates.input if rates.cached_input is None else rates.cached_input)
        + stored * (rates.input if storing is None else storing)
        + (wrote - thought) * rates.output
        + thought * (rates.output if rates.reasoning is None else rates.reasoning)
    )
    fees = price.call + sum(price.hosted_tools.get(name, 0) for name in uses)
    usage.cost_nanos = min(round(cost * _NANOS_PER_RATE + fees * NANOS), 2**62)
    usage.priced_tokens = read + wrote if all(name in price.hosted_tools for name in uses) else 0
