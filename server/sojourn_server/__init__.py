"""The Sojourn server, and the types that tools, guards and planners use."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sojourn_server.errors import ConfigRefused, StartupError
    from sojourn_server.hooks import Block, Context, Iteration, Plan, Review
    from sojourn_server.server import Server
    from sojourn_server.tools import Image

__all__ = [
    "Block",
    "ConfigRefused",
    "Context",
    "Image",
    "Iteration",
    "Plan",
    "Review",
    "Server",
    "StartupError",
]

_HOMES = {"Server": "server", "StartupError": "errors", "ConfigRefused": "errors", "Image": "tools"}


def __getattr__(name: str) -> object:
    """Imports on first use, so that `sojourn --help` does not load the server."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES.get(name, 'hooks')}"), name)
