"""The request fields that the config adds: the provider's `extra_body`, and then the agent's."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from sojourn.text import without_credentials
from sojourn_server.config import Agent, hosted
from sojourn_server.config.carried import is_url, keys_in_path
from sojourn_server.config.providers import Provider
from sojourn_server.config.storable import SECRET_FIELD
from sojourn_server.core.context.prompt import Prompt
from sojourn_server.models.content import Json
from sojourn_server.text import MIN_SECRET_LENGTH


def layers_of(provider: Provider, agent: Agent | None, model: str) -> list[Json]:
    """Each of these tables is merged over those before it."""
    if agent is None:
        return [provider.extra_body]
    return agent.provider_bodies(model, provider.extra_body) + agent.extra_bodies(model)


def extra_fields(provider: Provider, prompt: Prompt, model: str) -> tuple[Json, list[Any]]:
    """Returns the fields, and apart from them the tools that go beside the agent's own."""
    fields: Json = {}
    tools: dict[str, Any] = {}
    for layer in filter(None, layers_of(provider, prompt.settings, model)):
        fields = merged(fields, layer)
        if isinstance(listed := fields.pop("tools", None), list):
            tools |= {tool_key(tool): tool for tool in listed}
    given = fields | {"tools": list(tools.values())} if tools else fields
    fields = hosted.only(given, prompt.hosted_tools) if given else given
    narrowed = fields != given
    kept: list[Any] = fields.pop("tools", [])
    if narrowed and isinstance(fields.get("tool_choice"), dict):
        # It may force a tool that is gone.
        del fields["tool_choice"]
    if narrowed and "code_execution" not in prompt.hosted_tools:
        fields.pop("container", None)
    if not prompt.agent or (narrowed and not (prompt.tools or can_run_tools(fields, kept))):
        fields = {key: value for key, value in fields.items() if key not in hosted.BESIDE_TOOLS}
    return fields, kept


def can_run_tools(fields: Json, tools: list[Any]) -> bool:
    """Whether the provider may run a tool of its own for a request with these options."""
    return bool(tools or fields.get("mcp_servers"))


def secrets_in(value: Any, secret: bool = False) -> Iterator[str]:
    """Finds the credentials among request options, such as a hosted MCP server's token."""
    if isinstance(value, dict):
        for key, each in value.items():
            yield from secrets_in(each, secret or bool(SECRET_FIELD.search(str(key))))
    elif isinstance(value, list):
        for each in value:
            yield from secrets_in(each, secret)
    elif secret and isinstance(value, str):
        # A header's value may begin with a scheme, which an error can leave out.
        yield from (part for part in (value, *value.split()[1:]) if len(part) >= MIN_SECRET_LENGTH)
    elif isinstance(value, str) and is_url(value):
        yield from keys_in_path(value)


def words_in(value: Any) -> Iterator[str]:
    """The texts in a value, and those of their parts that an error could quote alone."""
    if isinstance(value, dict):
        yield from words_in([*value.values(), *(key for key in value if not str(key).isalpha())])
    elif isinstance(value, list | tuple):
        for each in value:
            yield from words_in(each)
    elif isinstance(value, str):
        parts = (part for part in re.split(r"[\s/?&=@:#]", value) if not part.isalpha())
        yield from (text for text in (value, *parts) if len(text) >= MIN_SECRET_LENGTH)


def masked(value: Any, scrub: Callable[[str], str], secret: bool = False) -> Any:
    """The options without their credentials, however short, and without those in URLs."""
    if isinstance(value, dict):
        return {
            key: masked(each, scrub, secret or bool(SECRET_FIELD.search(str(key))))
            for key, each in value.items()
        }
    if isinstance(value, list | tuple):
        return type(value)(masked(each, scrub, secret) for each in value)
    if not (value and isinstance(value, str)):
        return value
    if secret:
        return "[secret]"
    return scrub(without_credentials(value) if is_url(value) else value)


def merged(under: Json, over: Json) -> Json:
    """Merges tables key by key, unless their `type` differs, since their keys then differ too."""
    result = under | over
    for key, new in over.items():
        if isinstance(old := under.get(key), dict) and isinstance(new, dict):
            retyped = "type" in old and "type" in new and old["type"] != new["type"]
            result[key] = new if retyped else merged(old, new)
    return result


def tool_key(tool: Any) -> str:
    """Returns what tells a declared tool from the others in a request."""
    if not isinstance(tool, dict):
        return str(tool)
    if isinstance(tool.get("function"), dict):
        tool = tool["function"]
    return str(tool.get("name") or tool.get("server_label") or _unnamed_key(tool))


def _unnamed_key(tool: Json) -> str:
    return f" {tool.get('type', tool)} {tool.get('mcp_server_name', '')}"
