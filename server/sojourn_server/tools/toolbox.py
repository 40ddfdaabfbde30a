"""Every tool that the config names."""

from collections.abc import Iterable, Mapping
from types import MappingProxyType

from sojourn_server.config import Config
from sojourn_server.errors import Fault
from sojourn_server.tools.tool import Tool


class Toolbox:
    def __init__(self, config: Config) -> None:
        python: dict[str, Tool] = {}
        if config.tools:
            from sojourn_server.tools.python import python_tool

            python = {n: python_tool(n, tool, config.folder) for n, tool in config.tools.items()}
        self.tools: Mapping[str, Tool] = MappingProxyType(python)

    async def start(self) -> None:
        pass

    async def close(self) -> None:
        pass

    def missing(self, sources: Iterable[str]) -> Fault | None:
        return None
