"""Reads what a server offers. A faulty tool is set aside, and spoils no other."""

import contextlib
import itertools
import json
from dataclasses import dataclass
from typing import Any

import jsonschema_rs
from mcp import Client, types
from mcp.shared.exceptions import MCPError

from sojourn_server.core import patterns, schemas
from sojourn_server.slices import paced, sliced
from sojourn_server.text import shorten

MAX_TOOLS = 5000
MAX_PAGES = 1000
_OLDER_DRAFTS = [f"http://json-schema.org/draft-0{number}/schema#" for number in (7, 4)]
_FAULT = "sojourn/fault"
_CURSOR_REFUSED = (types.INVALID_PARAMS, types.INVALID_REQUEST, types.INTERNAL_ERROR, 0)


@dataclass(frozen=True, slots=True)
class Listing:
    tools: list[types.Tool]
    """In order of name, so that a reordered list does not spoil a provider's cache."""
    instructions: str
    has_resources: bool


async def read_listing(client: Client) -> Listing:
    tools = await _all_pages(client)
    has_resources = client.server_capabilities.resources is not None
    return Listing([tools[n] for n in sorted(tools)], client.instructions or "", has_resources)


def fault_of(tool: types.Tool) -> str | None:
    """Why a listed tool cannot be offered."""
    return (tool.meta or {}).get(_FAULT)


async def _all_pages(client: Client) -> dict[str, types.Tool]:
    """An empty cursor is valid, but many servers end their list with one, so it is only tried."""
    tools: dict[str, types.Tool] = {}
    cursor: str | None = None
    followed: set[str] = set()
    for _ in range(MAX_PAGES):
        try:
            page = await client.list_tools(cursor=cursor)
        except MCPError as error:
            if cursor == "" and error.code in _CURSOR_REFUSED:
                return tools
            raise
        known = len(tools)
        tools.update((tool.name, tool) for tool in page.tools)
        if len(tools) > MAX_TOOLS:
            break
        cursor = page.next_cursor
        if cursor is None or (cursor in followed and len(tools) == known):
            return tools
        followed.add(cursor)
    raise ValueError(f"its list runs past {MAX_TOOLS} tools or {MAX_PAGES} pages")


async def sift(message: Any, call_next: Any) -> dict[str, Any]:
    """Puts a marker in each faulty tool's place, or the SDK would refuse the whole list."""
    result: dict[str, Any] = await call_next(message)
    if message.method == "tools/list" and isinstance(result.get("tools"), list):
        result["tools"] = await sliced(_fit_all, result["tools"])
    return result


def _fit_all(tools: list[Any]) -> list[dict[str, Any]]:
    """A list that is too long is refused anyway, so the rest of it need not be read."""
    offered = (tool for tool in paced(tools) if not _is_for_an_app(tool))
    return [_fit(tool) for tool in itertools.islice(offered, MAX_TOOLS + 1)]


def _is_for_an_app(tool: Any) -> bool:
    """The MCP Apps extension marks the tools that only a server's own page may call."""
    match tool:
        case {"_meta": {"ui": {"visibility": [*callers]}}}:
            return "model" not in callers
    return False


def _fit(tool: Any) -> dict[str, Any]:
    name = tool.get("name") if isinstance(tool, dict) else None
    if not (name and isinstance(name, str)):
        return _marker(shorten(json.dumps(tool), 100), "it has no name")
    try:
        schema = _schema(tool.get("inputSchema") or {})
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        return _marker(name, shorten(" ".join(str(error).split()), 200))
    except RecursionError:
        return _marker(name, "its schema is nested too deeply")
    about = tool.get("description") or tool.get("title") or ""
    hints = tool.get("annotations")
    read_only = isinstance(hints, dict) and hints.get("readOnlyHint") is True
    return {
        "name": name,
        "description": about if isinstance(about, str) else json.dumps(about),
        "inputSchema": schema,
        "annotations": {"readOnlyHint": read_only},
    }


def _marker(name: str, fault: str) -> dict[str, Any]:
    return {"name": name, "inputSchema": {"type": "object"}, "_meta": {_FAULT: fault}}


def _checkable(schema: dict[str, Any]) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        schemas.Checker(schema)
        return schema
    # The server checks its own arguments, so a pattern in its own dialect is left to it.
    schema = dict(patterns.without_unreadable(schema))
    try:
        schemas.Checker(schema)
    except ValueError:
        # Older revisions of the protocol named no draft, so a schema may be in an earlier one.
        for draft in _OLDER_DRAFTS:
            with contextlib.suppress(ValueError):
                schemas.Checker(older := {"$schema": draft} | schema)
                return older
        raise
    return schema


def _schema(given: Any) -> dict[str, Any]:
    if not isinstance(given, dict) or given.get("type", "object") != "object":
        raise ValueError("its arguments are not an object")
    # Go and Java write null for a list or a table that is empty.
    stated = {key: value for key, value in given.items() if value is not None}
    schema = _checkable({"type": "object", "properties": {}} | stated)
    # The protocol wants an object for each property, where JSON Schema also allows a boolean.
    for key, kind in schema["properties"].items():
        if isinstance(kind, bool):
            schema["properties"][key] = {} if kind else {"not": {}}
    return schema
