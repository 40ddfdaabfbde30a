"""The manual's pages, and the code blocks on them."""

import re
import textwrap
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
_FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def prose_of(page):
    return _FENCED.sub("", text_of(page))


class Block(NamedTuple):
    page: str
    language: str
    code: str

    def __str__(self):
        return f"{self.page}: {self.code.splitlines()[0][:60]}"


def blocks_of(page):
    found = _FENCED.findall(text_of(page))
    return [Block(page, language, textwrap.dedent(code)) for language, code in found]


def blocks(page, language):
    return [block.code for block in blocks_of(page) if block.language == language]
