"""An operator's ordinary tools, which an abuser's model calls with bad arguments."""

import ctypes
import threading
from typing import Literal

from pydantic import BaseModel

from sojourn import Context


class Leaf(BaseModel):
    field: str


class All(BaseModel):
    terms: list["All | Some | Neither | Leaf"]
    kind: Literal["all"]


class Some(BaseModel):
    terms: list["All | Some | Neither | Leaf"]
    kind: Literal["some"]


class Neither(BaseModel):
    terms: list["All | Some | Neither | Leaf"]
    kind: Literal["neither"]


def find(where: All | Some | Neither | Leaf) -> str:
    """Finds rows."""
    return "No rows."


def read(words: int) -> str:
    """Reads a document."""
    return "word " * words


def rows(count: int) -> list[dict[str, int]]:
    """Reads a table."""
    return [{"id": index} for index in range(count)]


def fetch(hang: bool) -> str:
    """Fetches a page, from a host that may never answer."""
    if hang:
        threading.Event().wait()
    return "Fetched."


def parse() -> bytes:
    """Parses a file, with a library that has a bug."""
    return ctypes.string_at(0)


def chatter(steps: int, context: Context) -> str:
    """Reports its progress without pause."""
    for step in range(steps):
        context.progress(f"step {step}")
    return "Done."
