"""The manual's pages, and the code blocks on them."""

import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
_FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page, language):
    found = _FENCED.findall(text_of(page))
    return [textwrap.dedent(code) for kind, code in found if kind == language]


def prose_of(page):
    return _FENCED.sub("", text_of(page))
