"""What an agent under test has: `add`, or the instructions and tools of a working agent.

An agent's size says which. At 0 it has only `add`. Each unit above that is 20 KB of instructions
and 60 tools.
"""

import functools
import random
from collections.abc import Awaitable, Callable
from typing import Any

Tool = Callable[..., Awaitable[Any]]

INSTRUCTION_BYTES, TOOLS, PAGE_BYTES, PAGES = 20_000, 60, 8_000, 320
_WORDS = """
    the a of to and in is for that with on as it by or from when each every only not before after
    account order invoice customer ticket file branch record report policy refund address status
    read write check list find update send close open review explain confirm quote compare keep
    newest pending shipped private missing exact short whole 2048 17 v3 "draft" user's café
""".split()  # noqa: SIM905


def prose(seed: str, size: int) -> str:
    """`size` bytes of lines, with the quotes and accents that give an encoder work in real text."""
    choose = random.Random(seed).choices
    lines = (" ".join(choose(_WORDS, k=12)).capitalize() for _ in range(size // 40 + 1))
    return ".\n".join(lines).encode()[: size - 1].decode(errors="ignore") + "."


def instructions(size: int) -> str:
    return prose("instructions", size * INSTRUCTION_BYTES) if size else ""


@functools.cache
def pages() -> list[str]:
    """The results of tools. They differ, so that no store or cache can keep one for all."""
    return [f"Page {page:03}. {prose(str(page), PAGE_BYTES - 10)}" for page in range(PAGES)]


def tools(size: int) -> list[Tool]:
    return [_reader(f"read_{index}") for index in range(size * TOOLS)] or [add]


async def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def _reader(name: str) -> Tool:
    async def read(source: str, page: int, query: str = "", exact: bool = False) -> str:
        return pages()[page]

    read.__name__ = read.__qualname__ = name
    read.__doc__ = prose(name, 240)
    return read


def __getattr__(name: str) -> Tool:
    """Lets a config name any of the tools, as in "benchmarks.tool:read_7"."""
    if not name.startswith("read_"):
        raise AttributeError(name)
    return _reader(name)
