"""Every tool that the config names."""

import asyncio
from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING

from sojourn_server.config import Config, faults
from sojourn_server.heirlooms import Heirlooms
from sojourn_server.tools.names import McpNames, check_name
from sojourn_server.tools.python import python_tool
from sojourn_server.tools.stragglers import Stragglers
from sojourn_server.tools.threads import Threads
from sojourn_server.tools.tool import Tool

if TYPE_CHECKING:
    from sojourn_server.tools.mcp.link import Link
    from sojourn_server.tools.mcp.source import McpSource


class Toolbox:
    tools: Mapping[str, Tool]
    """By the name that the model uses. It is never changed: a new MCP list gives a new mapping.

    Python tools come in the config's order, then each MCP server's, by name.
    """

    def __init__(
        self,
        config: Config,
        listed: Callable[[str], None] = lambda _: None,
        earlier: "Toolbox | None" = None,
    ) -> None:
        """`listed` is told the name of each MCP server that has listed its tools.

        What is as in `earlier` keeps its threads or its connections.
        """
        self._listed = listed
        self._python: dict[str, Tool] = {}
        self._servers: dict[str, McpSource] = {}
        self.stragglers: Stragglers = earlier.stragglers if earlier else Stragglers()
        self.threads: Heirlooms[Threads] = Heirlooms(
            {name: section.python for name, section in config.tools.items()},
            earlier.threads if earlier else None,
        )
        for name, section in config.tools.items():
            threads = self.threads.get(name, partial(Threads, name))
            with faults.apart():
                check_name(name)
                self._python[name] = python_tool(
                    name, f"tools.{name}", section, config.folder, self.stragglers, threads
                )
        self.links: Heirlooms[Link] = Heirlooms({}, None)
        if config.mcp:
            with faults.apart():
                self._add_servers(config, earlier)
        self._publish()

    def _add_servers(self, config: Config, earlier: "Toolbox | None") -> None:
        # The MCP SDK is slow to import, so only those who use it wait.
        from sojourn_server.tools.mcp.link import Link, settings_of
        from sojourn_server.tools.mcp.source import McpSource

        settings = {name: settings_of(name, config) for name in config.mcp}
        self.links = Heirlooms(settings, earlier.links if earlier else None)
        names = McpNames(config)
        for name in config.mcp:
            with faults.apart():
                link = self.links.get(name, partial(Link, name, config))
                relist = partial(self._relist, name)
                self._servers[name] = McpSource(name, config, names, link, relist)

    async def start(self) -> None:
        """Connects the MCP servers. One that is down or slow is left to the background."""
        self.links.own()
        await asyncio.gather(*(server.start() for server in self._servers.values()))

    async def close(self) -> None:
        for server in self._servers.values():
            server.stop()
        await asyncio.gather(*(link.close() for link in self.links.disown()))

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
