"""Names the tools that request options ask a provider to run, so that lists of tools bind them."""

import re
from collections.abc import Container, Iterator, Mapping
from typing import Any

WEB_SEARCH = "web_search"
FREE = frozenset({"web_fetch", "mcp", "tool_search"})
"""Their providers charge only for the tokens that these add."""
_SEARCH_FIELDS = ("web_search_options", "search_parameters", "enable_search")
_LISTS = ("tools", "mcp_servers", "plugins")
FIELDS = frozenset({*_SEARCH_FIELDS, *_LISTS})
BESIDE_TOOLS = frozenset({"tool_choice", "parallel_tool_calls", "max_tool_calls", "container"})
"""A provider refuses these fields in a request that has no tools."""
_LABELS = ("name", "server_label", "mcp_server_name")
NAMING_FIELDS = frozenset({*_LABELS, "type"})
_PLAIN = re.compile(r"[\w.:-]+")
_DECORATION = re.compile(r"^\w+:|_preview|(_\d{4}_?\d\d_?\d\d)$")


def names_in(body: Mapping[str, Any]) -> Iterator[str]:
    if any(body.get(field, False) is not False for field in _SEARCH_FIELDS):
        yield WEB_SEARCH
    for field in _LISTS:
        if isinstance(entries := body.get(field), list):
            yield from filter(None, (_name(field, entry) for entry in entries))


def only(body: Mapping[str, Any], allowed: Container[str]) -> dict[str, Any]:
    """The same options, without the tools that are not allowed."""
    kept = dict(body)
    for field in () if WEB_SEARCH in allowed else _SEARCH_FIELDS:
        if kept.get(field) is not False:
            kept.pop(field, None)
    for field in _LISTS:
        if isinstance(entries := kept.get(field), list) and entries:
            kept[field] = [e for e in entries if not (name := _name(field, e)) or name in allowed]
            if not kept[field]:
                del kept[field]
    return kept


def is_plain(value: object) -> bool:
    return isinstance(value, str) and _PLAIN.fullmatch(value) is not None


def _name(field: str, entry: Any) -> str:
    """It is empty for what is no tool. A version is left out, so that a name outlasts it."""
    if not isinstance(entry, dict):
        # A name is stored in each session's spec, and an address may hold a key.
        return "" if field == "plugins" else str(entry) if is_plain(str(entry)) else field
    if field == "plugins":
        searches = entry.get("id") == "web" and entry.get("enabled") is not False
        return WEB_SEARCH if searches else ""
    if isinstance(entry.get("function"), dict):
        entry = entry["function"]
    if label := next(filter(None, map(entry.get, _LABELS)), None):
        return str(label)
    return _DECORATION.sub("", str(entry.get("type") or next(iter(entry), ""))) or field
