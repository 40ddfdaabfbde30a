"""The [prices."PROVIDER:MODEL"] sections."""

from typing import Annotated

import msgspec

from sojourn_server.config.fields import Count, Section

Dollars = Annotated[float, msgspec.Meta(ge=0, le=1e9)]


class Rates(Section, frozen=True):
    """US dollars for a million tokens of each kind."""

    input: Dollars
    output: Dollars
    # Where one of these is left out, its tokens cost what other input or output does.
    cached_input: Dollars | None = None
    cache_write: Dollars | None = None
    reasoning: Dollars | None = None
    # This is for an agent with cache_ttl = "1h", and falls back on cache_write.
    cache_write_1h: Dollars | None = None


class Tier(Rates, frozen=True, kw_only=True):
    """The rates for the whole of a call that has more than `above` input tokens."""

    above: Count


class Price(Rates, frozen=True):
    tiers: tuple[Tier, ...] = ()
    # This many dollars are added to each call.
    call: Dollars = 0
    # These are dollars for each use of one of the provider's own tools.
    hosted_tools: dict[str, Dollars] = {}  # noqa: RUF012

    def __post_init__(self) -> None:
        bounds = [tier.above for tier in self.tiers]
        if bounds != sorted(set(bounds)):
            raise ValueError("tiers must be in rising order of `above`")
