"""An agent's request settings, for work that goes on with a model or a config that it has left."""

import re
from collections.abc import Collection
from typing import Any, Self

from msgspec.structs import asdict

from sojourn.text import without_credentials
from sojourn_server.config import hosted
from sojourn_server.config.agents import Agent, provider_of

SECRET_FIELD = re.compile(
    r"(authorization|authentication|headers|password|secret|credentials?|connection.?string"
    r"|(api|access|account|private|secret|subscription).?key"
    r"|(^|(authorization|access|auth|api|bearer|refresh|security|session).?)token)$",
    re.IGNORECASE,
)
_MIN_KEY_LENGTH = 16
_WORDS = re.compile(r"[a-z]{1,15}([-_.][a-z]{1,15})*")
# These say who may see or keep a conversation, so a request must not go without them.
_DATA_FIELDS = ("store", "provider", "inference_geo")


class Carried(Agent, frozen=True, dict=True):
    """It is the present section in all that concerns access."""

    earlier: Agent | None = None
    """Whose request options it has. With None, a model that it does not name gets none."""

    @classmethod
    def for_former_model(cls, agent: Agent) -> Self:
        return cls(**asdict(agent))

    @classmethod
    def of(cls, earlier: Agent, present: Agent, context: tuple[Any, ...]) -> Self:
        allowed = present.allowed_providers
        kept: dict[str, Any] = {
            "earlier": earlier,
            "fallback_models": tuple(
                m for m in earlier.fallback_models if provider_of(m) in allowed
            ),
            "cache_ttl": earlier.cache_ttl,
            "context_window": earlier.context_window,
            "context": context,
        }
        return cls(**asdict(present) | kept)

    def extra_bodies(self, model: str) -> list[dict[str, Any]]:
        present = super().extra_bodies(model)
        if self.earlier is None and model in (self.model, *self.fallback_models):
            return present
        earlier = self.earlier.extra_bodies(model) if self.earlier else []
        following = hosted.FIELDS
        if not _hosted_in(earlier) <= _hosted_in(present):
            # These may count on the tool that is gone.
            following |= hosted.BESIDE_TOOLS
        kept = [
            {key: value for key, value in body.items() if not _grants(key, value, following)}
            for body in earlier
        ]
        following |= {*_DATA_FIELDS}
        return kept + [
            {key: value for key, value in body.items() if _grants(key, value, following)}
            for body in present
        ]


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
