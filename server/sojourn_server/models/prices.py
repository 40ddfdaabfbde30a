"""Finds each model's price: in the config, or else in the catalogue of `genai-prices`.

Only the catalogue that the package ships with is read. Nothing is ever fetched.
"""

import asyncio
import logging
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from sojourn_server.config import Config, faults, provider_of
from sojourn_server.config.prices import Price, Tier
from sojourn_server.config.providers import Provider
from sojourn_server.errors import StartupError
from sojourn_server.models import catalogue

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo

# Clients can name any number of models.
MAX_MODELS = 10_000
_RATES = {
    "input": "input_mtok",
    "output": "output_mtok",
    "cached_input": "cache_read_mtok",
    "cache_write": "cache_write_mtok",
    "cache_write_1h": "cache_write_1h_mtok",
    "reasoning": "output_reasoning_mtok",
}
_FEES = {"web_search": "web_searches_kcount", "file_search": "storage_searches_kcount"}

log = logging.getLogger(__name__)


class Prices:
    def __init__(self, providers: Mapping[str, Provider], configured: Mapping[str, Price]) -> None:
        self._providers = {name: each for name, each in providers.items() if catalogue.lists(each)}
        self._configured = {"demo:echo": Price(0, 0), **configured}
        self._entries: dict[str, ModelInfo | None] = {}
        # A listed price can change with the date or the time of day, so it holds for one minute.
        self._current: dict[str, tuple[int, Price | None]] = {}

    def load(self, config: Config) -> None:
        """Loads the catalogue if a configured model needs it, so that no turn waits for that."""
        for check in config.checks.values():
            self._has_price(check.judge)
        limits = config.tenant_defaults, *config.tenants.values()
        has_quota = any(each.cost_per_period or each.owner_cost_per_period for each in limits)
        for name, agent in config.agents.items():
            for model in (agent.model, *agent.fallback_models):
                if self._has_price(model):
                    continue
                if has_quota and not agent.max_session_cost:
                    log.warning(
                        "agents.%s: %r has no price, so no tenant with a quota in money can use it",
                        name,
                        model,
                    )
                with faults.apart():
                    if agent.max_session_cost:
                        raise StartupError(
                            f"agents.{name}: max_session_cost needs a price for {model!r}: "
                            f'add a [prices."{model}"] section'
                        )

    def _has_price(self, model: str) -> bool:
        """It blocks while it reads the catalogue."""
        name, _, bare = model.partition(":")
        if model in self._configured or name in self._configured:
            return True
        if name in self._providers and model not in self._entries:
            self._entries[model] = catalogue.entry(self._providers[name], bare)
        return bool((entry := self._entries.get(model)) and listed_price(entry))

    async def of(self, model: str) -> Price | None:
        name = provider_of(model)
        if price := self._configured.get(model) or self._configured.get(name):
            return price
        if name not in self._providers:
            return None
        minute = int(time.time()) // 60
        if (current := self._current.get(model)) and current[0] == minute:
            return current[1]
        if model not in self._entries:
            bare = model.partition(":")[2]
            found = await asyncio.to_thread(catalogue.entry, self._providers[name], bare)
            if len(self._entries) >= MAX_MODELS:
                self._entries, self._current = {}, {}
            self._entries[model] = found
        entry = self._entries[model]
        self._current[model] = minute, (price := listed_price(entry) if entry else None)
        return price


def listed_price(entry: "ModelInfo") -> Price | None:
    listed = entry.get_prices(datetime.now(UTC))
    rates = {ours: getattr(listed, theirs) for ours, theirs in _RATES.items()}
    if rates["input"] is None or rates["output"] is None:
        # The catalogue writes a free model and one whose price it lacks in the same way.
        return Price(0, 0) if entry.id.endswith(":free") else None
    bounds = sorted({tier.start for rate in rates.values() for tier in getattr(rate, "tiers", ())})
    fees = {ours: getattr(listed, theirs) for ours, theirs in _FEES.items()}
    return Price(
        **_rates_above(rates, -1),
        tiers=tuple(Tier(**_rates_above(rates, bound), above=bound) for bound in bounds),
        call=float(getattr(listed, "requests_kcount") or 0) / 1000,  # noqa: B009
        hosted_tools={name: fee / 1000 for name, fee in _rates_above(fees, -1).items()},
    )


def _rates_above(rates: Mapping[str, Any], bound: int) -> dict[str, float]:
    """The catalogue has tiers for each kind of token, where the config has them for the call."""
    found = {}
    for name, rate in rates.items():
        if rate is not None:
            reached = [tier.price for tier in getattr(rate, "tiers", ()) if tier.start <= bound]
            found[name] = float(reached[-1] if reached else getattr(rate, "base", rate))
    return found
