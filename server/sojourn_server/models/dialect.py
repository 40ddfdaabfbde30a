"""What a wire dialect must supply, and what all of them share in writing a request."""

import enum
from abc import abstractmethod
from typing import ClassVar

import msgspec

from sojourn_server.config.providers import Provider
from sojourn_server.core.context.prompt import Prompt
from sojourn_server.models.content import Json, wire_name
from sojourn_server.models.history import Encoder, lay_out
from sojourn_server.models.reader import Reader
from sojourn_server.text import valid


class Remedy(enum.Enum):
    """A change that may get a refused request accepted."""

    DROP_SCHEMA = enum.auto()
    DROP_REASONING = enum.auto()
    DROP_SUMMARY = enum.auto()
    BLANK_REASONING = enum.auto()
    PLACEHOLDER_SIGNATURE = enum.auto()


class Dialect(Encoder):
    """Writes one request."""

    path: ClassVar[str]
    reader: ClassVar[type[Reader]]
    key_header: ClassVar[str] = "authorization"
    headers: ClassVar[dict[str, str]] = {}
    # Each remedy has a pattern for the refusals that call for it. They are tried in order.
    symptoms: ClassVar[dict[Remedy, str]]

    def __init__(
        self, provider: Provider, prompt: Prompt, model: str, remedies: frozenset[Remedy]
    ) -> None:
        self.provider = provider
        self.prompt = prompt
        self.model = self.variant = model
        self.remedies = remedies
        self.instructions = "" if prompt.instructions.isspace() else valid(prompt.instructions)
        wanted = prompt.output_schema_json and Remedy.DROP_SCHEMA not in remedies
        self.schema = self.enforceable(prompt.output_schema_json) if wanted else None

    @abstractmethod
    def enforceable(self, schema_json: str) -> Json | None:
        """Returns the output schema in the provider's form, or None if it cannot enforce it."""

    @abstractmethod
    def fields(self, history: list[msgspec.Raw]) -> Json: ...

    def body(self) -> bytes:
        reasoning = Remedy.DROP_REASONING not in self.remedies
        fields = self.fields(lay_out(self.prompt.entries, self, reasoning))
        head = {"model": self.model.partition(":")[2], "stream": True}
        return msgspec.json.encode(head | fields | self.provider.extra_body)

    def settings(self, **wire_names: str) -> Json:
        """Returns the profile's fields that are set, each under the wire name given for it."""
        present = self.prompt.profile.ListFields()
        return {wire_names[f.name]: value for f, value in present if f.name in wire_names}

    def tool_choice(self) -> tuple[str, str]:
        """Returns the mode ("none", "required", "tool", or "" by default) and the tool's name."""
        choice = self.prompt.profile.tool_choice
        if choice in ("none", "required"):
            return choice, ""
        if choice not in ("", "auto") and any(tool.name == choice for tool in self.prompt.tools):
            return "tool", wire_name(choice)
        return "", ""
