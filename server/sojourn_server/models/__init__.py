"""Calls language models: one file per wire dialect, and everything else written once."""

from sojourn_server.models.prompt import ModelError, Overflow, Rejected, Sink, Unseen
from sojourn_server.models.router import Models

__all__ = ["ModelError", "Models", "Overflow", "Rejected", "Sink", "Unseen"]
