"""Finds the uses of a provider's own tools for which it may charge, beside the tokens."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from sojourn_server.config import hosted
from sojourn_server.models.history import Slot


def uses_in(slots: Iterable[Slot]) -> Iterator[str]:
    """Gives a tool's name for each use that a reply reports."""
    for wire in (slot.wire for slot in slots if slot.kind == "hosted"):
        kind, name = str(wire.get("type")), ""
        if kind.endswith("_tool_result") and not _kind(wire.get("content")).endswith("_error"):
            name = kind.removesuffix("_tool_result")
        elif kind.endswith("_call") and not _kind(wire.get("action")).endswith("_page"):
            # To open a page or look in one is part of the search that found it.
            name = kind.removesuffix("_call")
        if name and name not in hosted.FREE:
            yield "code_execution" if name.endswith("_code_execution") else name


def possible_uses(fields: Mapping[str, Any], tools: Iterable[Any]) -> list[str]:
    """For a dialect whose replies report none, each tool that is offered counts as used once."""
    own = [tool for tool in tools if _kind(tool) not in ("function", "custom", "mcp")]
    return sorted(set(hosted.names_in({**fields, "tools": own})) - hosted.FREE)


def _kind(part: object) -> str:
    return str(part.get("type")) if isinstance(part, dict) else ""
