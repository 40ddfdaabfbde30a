"""Calls language models: one file per wire dialect, and everything else written once."""

from sojourn_server.models.prompt import (
    ModelError,
    Overflow,
    PolicyStop,
    Rejected,
    Sink,
    Unseen,
)
from sojourn_server.models.router import Models
from sojourn_server.models.truncation import Truncated

__all__ = [
    "ModelError",
    "Models",
    "Overflow",
    "PolicyStop",
    "Rejected",
    "Sink",
    "Truncated",
    "Unseen",
]
