"""Looks models up in the catalogue of `genai-prices`, which is slow to import: use a thread."""

from typing import TYPE_CHECKING

from sojourn_server.config.providers import Provider

if TYPE_CHECKING:
    from genai_prices import types

LOCAL_VENDORS = ("ollama", "llama-cpp")
_IDS = {"gemini": "google", "vertex": "google", "bedrock": "anthropic"}


def lists(provider: Provider) -> bool:
    """Whether the catalogue may know this provider. This does not load it."""
    hosted = provider.vendor or provider.base_url.startswith("https:")
    return bool(hosted) and provider.vendor not in LOCAL_VENDORS


def windows(provider: Provider, model: str) -> dict[str, int]:
    """Gives the vendor's whole list as well, since a client may choose any model of it."""
    seller = _seller(provider)
    models = seller.models if seller else ()
    listed = {_prefix(provider) + each.id: each.context_window or 0 for each in models}
    match = entry(provider, model) if model else None
    return listed | {model: match.context_window or 0} if match else listed


def entry(provider: Provider, model: str) -> "types.ModelInfo | None":
    from genai_prices.data_snapshot import get_snapshot

    if (seller := _seller(provider)) is None:
        return None
    name = model.removeprefix(_prefix(provider)).lower()
    return seller.find_model(name, all_providers=get_snapshot().providers)


def _seller(provider: Provider) -> "types.Provider | None":
    from genai_prices.data_snapshot import get_snapshot

    vendor = _IDS.get(provider.vendor, provider.vendor)
    try:
        return get_snapshot().find_provider(None, vendor or None, provider.base_url or None)
    except LookupError:
        return None


def _prefix(provider: Provider) -> str:
    return "anthropic." if provider.vendor == "bedrock" else ""
