"""The names by which the model calls tools."""

import hashlib
import re
from collections.abc import Container

from sojourn_server.errors import StartupError

RESERVED = frozenset(
    {"read_result", "load_skill", "remember", "recall", "forget", "stop_loop", "handoff"}
)
_MAX_LENGTH = 64
# What every provider accepts.
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")


def check_name(name: str) -> None:
    if name in RESERVED:
        raise StartupError(f"tools.{name}: this name belongs to a built-in tool; choose another")
    if not _NAME.fullmatch(name):
        raise StartupError(
            f"tools.{name}: a tool's name is up to {_MAX_LENGTH} of A-Z, a-z, 0-9, _ and -, "
            "and starts with a letter or _"
        )


def mcp_name(server: str, prefix: str, tool: str, taken: Container[str]) -> str:
    """The prefix and the tool's own name; where that is unfit or taken, a digest is added.

    Sessions outlive lists, and an approval names its tool. So the name depends on the config and
    this tool alone, and never passes to another because a list changed or a server was down.
    """
    name = prefix + tool
    if _NAME.fullmatch(name) and name not in taken:
        return name
    digest = hashlib.sha256(ascii((server, tool)).encode()).hexdigest()[:8]
    stem = re.sub(r"[^A-Za-z0-9_-]|^(?=[0-9-])", "_", name)
    return f"{stem[: _MAX_LENGTH - len(digest) - 1]}_{digest}"
