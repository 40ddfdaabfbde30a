"""The names by which the model calls tools."""

import hashlib
import re

from sojourn_server.config import Config
from sojourn_server.config.fields import RESERVED_NAMES, TOOL_NAME
from sojourn_server.errors import StartupError

_IS_RESERVED = "this name belongs to a built-in tool; choose another"
_MAX_LENGTH = 64


def check_name(name: str) -> None:
    if name in RESERVED_NAMES:
        raise StartupError(f"tools.{name}: {_IS_RESERVED}")
    if not TOOL_NAME.fullmatch(name):
        raise StartupError(
            f"tools.{name}: a tool's name is up to {_MAX_LENGTH} of A-Z, a-z, 0-9, _ and -, "
            "and starts with a letter or _"
        )


class McpNames:
    """Names MCP tools: the server's prefix, then the tool's own name.

    Sessions outlive lists, and a review names its tool. So a name follows from the config and the
    tool alone, and never passes to another tool because a list changed or a server was down.
    """

    def __init__(self, config: Config) -> None:
        self._taken = {*RESERVED_NAMES, *config.tools, *config.mcp}
        self._prefixes: dict[str, str] = {}
        for server, section in config.mcp.items():
            prefix = _fit(f"{server}_") if section.prefix is None else section.prefix
            if server in RESERVED_NAMES:
                raise StartupError(f"mcp.{server}: {_IS_RESERVED}")
            if prefix in self._prefixes.values():
                raise StartupError(f"mcp.{server}: another server has the prefix {prefix!r}")
            self._prefixes[server] = prefix

    def prefix(self, server: str) -> str:
        return self._prefixes[server]

    def of(self, server: str, tool: str) -> str:
        """Ends in a digest where the plain name is unfit, taken, or under a longer prefix."""
        prefix = self._prefixes[server]
        name = prefix + tool
        owner = max(filter(name.startswith, self._prefixes.values()), key=len)
        if TOOL_NAME.fullmatch(name) and name not in self._taken and owner == prefix:
            return name
        digest = hashlib.sha256(ascii((server, tool)).encode()).hexdigest()[:8]
        return f"{_fit(name)[: _MAX_LENGTH - len(digest) - 1]}_{digest}"


def _fit(name: str) -> str:
    return re.sub(r"^(?=[0-9-])", "_", re.sub(r"[^A-Za-z0-9_-]", "_", name))
