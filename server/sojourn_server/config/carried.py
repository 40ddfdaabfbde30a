"""An agent's request settings, for work that goes on with a model or a config that it has left.

A provider's options are one value. A turn has all of those that it began with, or else all of the
present ones, so a key never goes to an address or an account that no config gave it to.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, Self

from msgspec.structs import asdict

from sojourn.text import HIDDEN
from sojourn_server.config import hosted
from sojourn_server.config.agents import Agent, Layers, provider_of
from sojourn_server.config.credentials import credentials_in, is_url, tagged

# These say who may see or keep a conversation, so a request must not go without them.
_DATA_FIELDS = ("store", "provider", "inference_geo")


class Carried(Agent, frozen=True, dict=True):
    """The agent's present section, with some earlier settings. Access is always the present one."""

    only_for: tuple[str, ...] | None = None
    """Where it is set, any other model gets only the agent's options about access."""
    earlier: Mapping[str, Layers] = {}
    """By provider, the options that take the place of the present ones."""
    earlier_only_for: tuple[str, ...] | None = None

    @classmethod
    def of(cls, present: Agent, **kept: Any) -> Self:
        return cls(**asdict(present) | kept)

    def layers(self, model: str, of_provider: dict[str, Any]) -> Layers:
        layers, only_for = self.earlier.get(provider_of(model)), self.earlier_only_for
        if layers is None:
            layers, only_for = super().layers(model, of_provider), self.only_for
        if only_for is None or model in only_for:
            return layers
        about_access = {*hosted.FIELDS, *_DATA_FIELDS, *_with_credentials(tagged(layers))}
        own = ({k: v for k, v in body.items() if k in about_access} for body in layers[1:])
        return [*layers[:1], *own]


def kept(earlier: Layers, present: Layers) -> Layers | None:
    """The stored options with their credentials' values, unless the config has changed access."""
    now = tagged(present)
    fields = {*_with_credentials(earlier), *_with_credentials(now)}
    fields |= {field for body in now for field in _DATA_FIELDS if field in body}
    if any(_values(earlier, field) != _values(now, field) for field in fields):
        return None
    tools = _hosted_tools(now)
    if any(tools[name] != entries for name, entries in _hosted_tools(earlier).items()):
        return None
    values = {tagged(credential): credential for credential in credentials_in(present)}
    return [_filled(body, values) for body in earlier]


def _values(layers: Layers, field: str) -> list[Any]:
    return [body[field] for body in layers if field in body]


def _with_credentials(layers: Layers) -> set[str]:
    """The fields that hold one outside a hosted tool, and the addresses that it may be sent to."""
    fields = [(key, value) for body in layers for key, value in body.items()]
    found = {key for key, value in fields if key not in hosted.FIELDS and HIDDEN in str(value)}
    return found and found | {key for key, value in fields if is_url(value)}


def _hosted_tools(layers: Layers) -> dict[str, list[Any]]:
    found = defaultdict(list)
    for field, entry in _entries(layers):
        # A plugin that is no tool has no name, and may still have a credential.
        names = [*hosted.names_in({field: entry})] or [field] * (HIDDEN in str(entry))
        for name in names:
            found[name].append((field, entry))
    return found


def _entries(layers: Layers) -> Iterator[tuple[str, Any]]:
    for field in sorted(hosted.FIELDS):
        for value in _values(layers, field):
            for entry in ([each] for each in value) if isinstance(value, list) else [value]:
                yield field, entry


def _filled(value: Any, credentials: Mapping[str, Any]) -> Any:
    if isinstance(value, dict):
        return {key: _filled(each, credentials) for key, each in value.items()}
    if isinstance(value, list):
        return [_filled(each, credentials) for each in value]
    return credentials.get(value, value)
