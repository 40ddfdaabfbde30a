"""The request fields that the config adds: the provider's `extra_body`, and then the agent's."""

import re
from collections.abc import Iterator
from typing import Any

from sojourn_server.config import Agent, hosted
from sojourn_server.config.agents import Layers
from sojourn_server.config.credentials import Credential
from sojourn_server.config.providers import Provider
from sojourn_server.core.context.prompt import Prompt
from sojourn_server.models.content import Json
from sojourn_server.text import MIN_SECRET_LENGTH


def layers_of(provider: Provider, agent: Agent | None, model: str) -> Layers:
    return agent.layers(model, provider.extra_body) if agent else [provider.extra_body]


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


def quotable_parts(credential: Credential) -> Iterator[str]:
    """Its text, and what an error could quote alone, such as a token without its scheme."""
    text = str(credential.value)
    yield text
    parts = (part for part in re.split(r"[\s/?&=@:#]", text) if not part.isalpha())
    yield from (part for part in (*text.split()[1:], *parts) if len(part) >= MIN_SECRET_LENGTH)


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
