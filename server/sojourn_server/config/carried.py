"""An agent's request settings, for work that goes on with a model or a config that it has left."""

import re
from collections.abc import Collection, Mapping
from typing import Any, Self

import msgspec
from msgspec.structs import asdict

from sojourn.text import without_credentials
from sojourn_server.config import hosted
from sojourn_server.config.agents import Agent, provider_of
from sojourn_server.config.storable import SECRET_FIELD, private_in

_MIN_KEY_LENGTH = 16
_WORDS = re.compile(r"[a-z]{1,15}([-_.][a-z]{1,15})*")
# These say who may see or keep a conversation, so a request must not go without them.
_DATA_FIELDS = ("store", "provider", "inference_geo")


class Options(msgspec.Struct, frozen=True, omit_defaults=True):
    """A provider's request fields, or an agent's for one provider, as they may be stored."""

    bodies: tuple[dict[str, Any], ...] = ()
    private: tuple[str, ...] = ()
    """The fields that may hold a key. They are not in `bodies`, and have the config's value."""
    hosted: tuple[str, ...] = ()

    @classmethod
    def of(cls, bodies: list[dict[str, Any]], keys: Collection[str]) -> Self:
        private = {str(place[0]) for body in bodies for place, _ in private_in(body, keys)}
        public = [
            {k: v for k, v in body.items() if k not in private and not _grants(k, v, hosted.FIELDS)}
            for body in bodies
        ]
        return cls(tuple(public), tuple(sorted(private)), tuple(sorted(_hosted_in(bodies))))

    def about_access(self) -> "Options":
        bodies = ({k: v for k, v in body.items() if k in _DATA_FIELDS} for body in self.bodies)
        return Options(tuple(bodies), hosted=self.hosted)

    def under(self, present: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """These options, and over them those of the `present` ones that follow at once."""
        following = hosted.FIELDS
        if not {*self.hosted} <= _hosted_in(present):
            # These may count on the tool that is gone.
            following |= hosted.BESIDE_TOOLS
        kept = [
            {key: value for key, value in body.items() if key not in following}
            for body in self.bodies
        ]
        following |= {*_DATA_FIELDS, *self.private}
        return kept + [
            {key: value for key, value in body.items() if _grants(key, value, following)}
            for body in present
        ]


class Carried(Agent, frozen=True, dict=True):
    """The agent's present section, with some earlier settings. Access is always the present one."""

    earlier: Mapping[str, Options] | None = None
    """By provider, the request options that it has, where those are not the present ones."""
    earlier_of_providers: Mapping[str, Options] = {}
    """The same for the providers' own options."""
    only_for: tuple[str, ...] | None = None
    """Where it is set, any other model gets only the options about access."""

    @classmethod
    def of(cls, present: Agent, **kept: Any) -> Self:
        return cls(**asdict(present) | kept)

    def extra_bodies(self, model: str) -> list[dict[str, Any]]:
        present = super().extra_bodies(model)
        is_named = self.only_for is None or model in self.only_for
        if self.earlier is None and is_named:
            return present
        earlier = (self.earlier or {}).get(provider_of(model), Options())
        if not is_named:
            earlier = earlier.about_access()
        return earlier.under(present)

    def provider_bodies(self, model: str, present: dict[str, Any]) -> list[dict[str, Any]]:
        earlier = self.earlier_of_providers.get(provider_of(model))
        return [present] if earlier is None else earlier.under([present])


def _hosted_in(bodies: list[dict[str, Any]]) -> set[str]:
    return {name for body in bodies for name in hosted.names_in(body)}


def _grants(key: str, value: Any, fields: Collection[str]) -> bool:
    return key in fields or _has_credentials({key: value})


def _has_credentials(value: Any) -> bool:
    if isinstance(value, dict):
        return any(SECRET_FIELD.search(str(k)) or _has_credentials(v) for k, v in value.items())
    if isinstance(value, list | tuple):
        return any(map(_has_credentials, value))
    if not (isinstance(value, str) and is_url(value)):
        return False
    return without_credentials(value, keys_in_path(value)) != value


def is_url(text: str) -> bool:
    return bool(re.fullmatch(r"\w+://\S+", text))


def keys_in_path(url: str) -> list[str]:
    """The parts that could not be guessed. Some hosted MCP servers have no other credential."""
    path = re.split(r"[?#]", url)[0].split("/")[3:]
    return [p for p in path if len(p) >= _MIN_KEY_LENGTH and not _WORDS.fullmatch(p)]
