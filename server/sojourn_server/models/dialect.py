"""What a wire dialect must supply, and what all of them share in writing a request."""

import enum
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import msgspec

from sojourn import v1 as pb
from sojourn_server.config.agents import Agent
from sojourn_server.config.credentials import credentials_in
from sojourn_server.config.providers import Provider
from sojourn_server.core.context.prompt import LastRequest, Prompt
from sojourn_server.core.context.standing import Instructions, ToolList
from sojourn_server.models.arguments import renamed
from sojourn_server.models.content import Json, arguments_of, by_wire_name, wire_name
from sojourn_server.models.history import Encoder, lay_out
from sojourn_server.models.options import (
    can_run_tools,
    extra_fields,
    merged,
    quotable_parts,
    tool_key,
)
from sojourn_server.models.reader import Reader
from sojourn_server.models.tool_schemas import mended
from sojourn_server.models.writing import Body, Encoded, Run, body_of, escaped, items_of
from sojourn_server.slices import paced, sliced
from sojourn_server.text import valid


class Remedy(enum.Enum):
    """A change that may get a refused request accepted."""

    DROP_SCHEMA = enum.auto()
    DROP_REASONING = enum.auto()
    DROP_SUMMARY = enum.auto()
    DROP_INCLUDE = enum.auto()
    DROP_PLAIN_REASONING = enum.auto()
    PDF_AS_IMAGE = enum.auto()
    BLANK_REASONING = enum.auto()
    PLACEHOLDER_SIGNATURE = enum.auto()


class _Declared(NamedTuple):
    """A list of tools as one dialect writes it."""

    items: Encoded
    aliases: dict[str, dict[str, str]]
    """By each tool that has any, the names on the wire of the properties that were renamed."""
    variant: str


def _declared(tools: ToolList, dialect: "type[Dialect]", plain_names: bool) -> _Declared:
    items, aliases = [], {}
    for tool in paced(tools):
        schema, renames = mended(tool.parameters_json, plain_names)
        about = {"description": tool.description} if tool.description else {}
        items.append(dialect.declaration(wire_name(tool.name), schema, about))
        if renames:
            aliases[tool.name] = renames
    return _Declared(Encoded(items_of(items)), aliases, f" {aliases}" if aliases else "")


def _escaped(instructions: Instructions) -> Encoded:
    return Encoded(escaped(valid(instructions.text)))


class Dialect(Encoder):
    """Writes one request."""

    path: ClassVar[str]
    reader: ClassVar[type[Reader]]
    key_header: ClassVar[str] = "authorization"
    headers: ClassVar[dict[str, str]] = {}
    no_tool_choice: ClassVar[str | Json] = "none"
    # Each remedy has a pattern for the refusals that call for it. They are tried in order.
    symptoms: ClassVar[dict[Remedy, str]]

    def __init__(
        self, provider: Provider, prompt: Prompt, model: str, remedies: frozenset[Remedy]
    ) -> None:
        self.provider = provider
        self.prompt = prompt
        self.model = model
        # A reload can give a provider another dialect, while sessions keep their encoded messages.
        self.variant = f"{self.api} {model}"
        self.remedies = remedies
        self.own_ids = {}
        self.unfinished: Sequence[Json] = ()
        """The start of a paused reply, as the latest body has it."""
        self.extra, self.hosted_tools = extra_fields(provider, prompt, model)
        if prompt.settings is not None:
            self.add_settings(prompt.settings)
        if prompt.is_probe and can_run_tools(self.extra, self.hosted_tools):
            # A probe repeats the conversation, so a hosted tool could repeat what it has done. The
            # tools stay declared, because they may be what the provider refuses.
            self.extra["tool_choice"] = self.no_tool_choice
        # Claude refuses odd property names, whichever dialect a gateway speaks for it.
        plain_names = self.api == "anthropic" or "claude" in model.lower()
        self._declared = prompt.tool_list.made(_declared, type(self), plain_names)
        self.variant += self._declared.variant
        wanted = prompt.output_schema_json and Remedy.DROP_SCHEMA not in remedies
        self.schema = self.enforceable(prompt.output_schema_json) if wanted else None

    def add_settings(self, agent: Agent) -> None:
        """Puts what the dialect reads of an agent into `extra`, which the record keeps."""

    @abstractmethod
    def enforceable(self, schema_json: str) -> Json | None:
        """Returns the output schema in the provider's form, or None if it cannot enforce it."""

    @staticmethod
    @abstractmethod
    def declaration(name: str, schema: msgspec.Raw, about: Json) -> Json: ...

    @abstractmethod
    def fields(self, history: Sequence[object]) -> Json: ...

    @property
    def secrets(self) -> list[str]:
        """The credentials that the config's options put in the body, as an error may quote them."""
        credentials = credentials_in([self.extra, self.hosted_tools])
        return [part for credential in credentials for part in quotable_parts(credential)]

    def body(self, unfinished: Sequence[Json] = ()) -> Body:
        self.unfinished, reasoning = unfinished, Remedy.DROP_REASONING not in self.remedies
        prompt = self.prompt
        last = None if prompt.is_probe else prompt.last_request
        history: list[object] = [lay_out(prompt.entries, self, reasoning, last or LastRequest())]
        history += (msgspec.Raw(msgspec.json.encode(message)) for message in unfinished)
        head = {"model": self.model.partition(":")[2], "stream": True}
        return body_of(merged(head | self.fields(history), self.extra))

    def instructions(self) -> Run | None:
        """Their JSON string, unless they are blank."""
        if not (text := self.prompt.instructions) or text.isspace():
            return None
        standing, rest = self.prompt.split_instructions()
        return Run(b'"', standing.made(_escaped), *escaped(valid(rest)), b'"')

    def bodies(self, reader: Reader) -> Iterator[Body]:
        """Gives each request that one reply takes. The reader must have had the one before."""
        yield self.body()
        reader.check_finished()

    async def ask(
        self, reader: Reader, exchange: Callable[[Body], Awaitable[None]]
    ) -> pb.AssistantMessage:
        """Has `exchange` feed the reader with the response to each request, and gives the reply."""
        bodies = self.bodies(reader)
        while isinstance(
            step := await sliced(lambda: next(bodies, None) or self.reply(reader)), Body
        ):
            await exchange(step)
        return step

    def reply(self, reader: Reader) -> pb.AssistantMessage:
        message = reader.message(self.prompt.tool_list)
        for call in paced(message.tool_calls):
            if aliases := self._declared.aliases.get(call.name):
                originals = {alias: name for name, alias in aliases.items()}
                call.arguments_json = renamed(call.arguments_json, originals)
        return message

    def arguments(self, call: pb.ToolCall) -> str:
        """Returns an earlier call's arguments, under the names that the model knows."""
        return renamed(arguments_of(call), self._declared.aliases.get(call.name, {}))

    def unreported_uses(self) -> Sequence[str]:
        """The uses of hosted tools to pay for, where a reply does not say what was used."""
        return ()

    def tools(self) -> list[Any]:
        """The agent's own tools, and then the config's, which lose where a name is shared."""
        own = [self._declared.items] if self.prompt.tools else []
        taken = self.prompt.tool_list.made(by_wire_name) if self.hosted_tools else ()
        return [*own, *(tool for tool in self.hosted_tools if tool_key(tool) not in taken)]

    def settings(self, **wire_names: str) -> Json:
        """Returns the profile's fields that are set, each under the wire name given for it."""
        present = self.prompt.profile.ListFields()
        return {wire_names[f.name]: value for f, value in present if f.name in wire_names}

    def tool_choice(self) -> tuple[str, str]:
        """Returns the mode ("none", "required", "tool", or "" by default) and the tool's name."""
        choice = self.prompt.profile.tool_choice
        if choice in ("none", "required"):
            return choice, ""
        if choice not in ("", "auto") and choice in self.prompt.tool_list.names:
            return "tool", wire_name(choice)
        return "", ""
