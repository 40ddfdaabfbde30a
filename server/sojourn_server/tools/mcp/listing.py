"""Reads a server's list of tools, and leaves out those that are invalid."""

import functools
import logging
from typing import Any

import jsonschema_rs
from mcp import Client, types

from sojourn_server.core import schemas
from sojourn_server.text import shorten

MAX_TOOLS = 5000
MAX_PAGES = 1000

log = logging.getLogger(__name__)


async def list_tools(client: Client) -> list[types.Tool]:
    """Lists the tools by name, so that a reordered list does not spoil a provider's cache."""
    tools: dict[str, types.Tool] = {}
    cursor = None
    for _ in range(MAX_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools.update((tool.name, tool) for tool in page.tools)
        if len(tools) > MAX_TOOLS:
            break
        if (cursor := page.next_cursor) is None:
            return [tools[name] for name in sorted(tools)]
    raise ValueError(f"its list runs past {MAX_TOOLS} tools or {MAX_PAGES} pages")


async def sift(server: str, message: Any, call_next: Any) -> dict[str, Any]:
    """Removes faulty tools from a list, as middleware, or the SDK would refuse the whole list."""
    result: dict[str, Any] = await call_next(message)
    if message.method == "tools/list" and isinstance(result.get("tools"), list):
        result["tools"] = [fit for tool in result["tools"] if (fit := _fit(server, tool))]
    return result


def _fit(server: str, tool: Any) -> dict[str, Any] | None:
    try:
        fit = {key: tool[key] for key in ("name", "description", "annotations") if tool.get(key)}
        fit["inputSchema"] = _schema(tool.get("inputSchema") or {})
        types.Tool.model_validate(fit, strict=True)
    except (ValueError, TypeError, AttributeError, jsonschema_rs.ReferencingError) as error:
        name = tool.get("name") if isinstance(tool, dict) else tool
        _warn_once(server, shorten(str(name), 200), shorten(" ".join(str(error).split()), 200))
        return None
    return fit


def _schema(given: dict[str, Any]) -> dict[str, Any]:
    schema: dict[str, Any] = {"type": "object", "properties": {}} | given
    if schema["type"] != "object":
        raise ValueError("its arguments are not an object")
    schemas.validator_of(schema)
    return schema


# Lists are read again and again, so the cache keeps a warning from repeating.
@functools.lru_cache(maxsize=MAX_TOOLS)
def _warn_once(server: str, tool: str, problem: str) -> None:
    log.warning("mcp.%s: the tool %r is left out as invalid: %r", server, tool, problem)
