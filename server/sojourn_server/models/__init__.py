"""Calls language models: one file per wire dialect, and everything else written once."""

from sojourn_server.models.prompt import Entry, ModelError, Overflow, Prompt, Rejected, Sink, Unseen
from sojourn_server.models.router import Models

__all__ = ["Entry", "ModelError", "Models", "Overflow", "Prompt", "Rejected", "Sink", "Unseen"]
