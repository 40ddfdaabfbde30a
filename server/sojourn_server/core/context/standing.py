"""The parts of a request that stand from one model call to the next: instructions and tools.

Sessions that have the same ones share one value, which keeps their encoded forms, sizes and hashes.
"""

import functools
from collections.abc import Iterable

from sojourn import v1 as pb
from sojourn_server.caches import Lasting

COPIES = 4
"""Such a part is held as it was given, as its record, and as two dialects write it."""


class Instructions(Lasting):
    def __init__(self, text: str) -> None:
        self.text = text


class ToolList(tuple[pb.ToolDefinition, ...], Lasting):
    sources: frozenset[str] = frozenset()
    """The sections of the config that they come from, where the policy made the list."""

    @staticmethod
    def of(tools: Iterable[pb.ToolDefinition]) -> "ToolList":
        return tools if type(tools) is ToolList else ToolList(tools) or NO_TOOLS

    @functools.cached_property
    def size(self) -> int:
        return sum(tool.ByteSize() for tool in self)

    @functools.cached_property
    def names(self) -> frozenset[str]:
        return frozenset(tool.name for tool in self)


NO_INSTRUCTIONS = Instructions("")
NO_TOOLS = ToolList()
