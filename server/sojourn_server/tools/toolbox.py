"""Every tool that the config names."""

import asyncio
from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING

from sojourn_server.config import Config
from sojourn_server.tools.names import McpNames
from sojourn_server.tools.python import python_tool
from sojourn_server.tools.stragglers import Stragglers
from sojourn_server.tools.tool import Tool

if TYPE_CHECKING:
    from sojourn_server.tools.mcp.source import McpSource


class Toolbox:
    tools: Mapping[str, Tool]
    """By the name that the model uses. It is never changed: a new MCP list gives a new mapping.

    Python tools come in the config's order, then each MCP server's, by name.
    """

    def __init__(self, config: Config, listed: Callable[[str], None] = lambda _: None) -> None:
        """`listed` is told the name of each MCP server that has listed its tools."""
        self._listed = listed
        self._python: dict[str, Tool] = {}
        self._servers: dict[str, McpSource] = {}
        self.stragglers = Stragglers()
        for name, section in config.tools.items():
            self._python[name] = python_tool(name, section, config.folder, self.stragglers)
        # The MCP SDK is slow to import, so only those who use it wait.
        if config.mcp:
            from sojourn_server.tools.mcp import source

            names = McpNames(config)
            for name in config.mcp:
                self._servers[name] = source.McpSource(
                    name, config, names, partial(self._relist, name)
                )
        self._publish()

    async def start(self) -> None:
        """Connects the MCP servers. One that is down or slow is left to the background."""
        await asyncio.gather(*(server.connection.start() for server in self._servers.values()))

    async def close(self) -> None:
        await asyncio.gather(*(server.close() for server in self._servers.values()))

    def unlisted(self) -> dict[str, str]:
        """The MCP servers that have never listed their tools, each with the cause."""
        return {name: s.connection.cause for name, s in self._servers.items() if s.tools is None}

    def instructions(self) -> dict[str, str]:
        """What each MCP server tells a model about its tools, in the config's order."""
        return {name: s.instructions for name, s in self._servers.items() if s.instructions}

    def problems(self, server: str) -> list[str]:
        """An MCP server's faulty tools, and the patterns of its section that match nothing."""
        return self._servers[server].problems

    def _relist(self, server: str) -> None:
        self._publish()
        self._listed(f"mcp.{server}")

    def _publish(self) -> None:
        tools = dict(self._python)
        for server in self._servers.values():
            for tool in server.tools or ():
                tools.setdefault(tool.definition.name, tool)
        self.tools = MappingProxyType(tools)
