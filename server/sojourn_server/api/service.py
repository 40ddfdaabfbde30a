"""The whole of SessionService, for any transport to serve."""

import re
from collections.abc import Callable
from typing import Any

from sojourn.v1.service_pb2 import DESCRIPTOR

SERVICE = DESCRIPTOR.services_by_name["SessionService"]

Handlers = dict[str, Callable[..., Any]]


def handlers(*areas: object) -> Handlers:
    """By the name of each RPC, the method that serves it. Exactly one area must have it."""
    found = {}
    for method in SERVICE.methods:
        name = re.sub(r"(?<=.)(?=[A-Z])", "_", method.name).lower()
        (found[method.name],) = [getattr(area, name) for area in areas if hasattr(area, name)]
    return found
