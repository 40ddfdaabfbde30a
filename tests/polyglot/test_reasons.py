"""docs/clients.md is the one list of the reasons that a client can meet."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
NAME = r"[A-Z][A-Z_]{2,}"
MAKERS = ("Code", "at_limit")
OTHER_CAPITALS = {"GET", "OPTIONS", "POST", "REQUEST", "USER", "UTC"}


def reasons_in_source():
    """Reasons pass through helpers, so this takes every such word of a module that makes faults."""
    for path in (ROOT / "server").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        if any(isinstance(node, ast.Name) and node.id in MAKERS for node in nodes):
            texts = (str(node.value) for node in nodes if isinstance(node, ast.Constant))
            yield from (text for text in texts if re.fullmatch(NAME, text))


def test_the_page_lists_every_reason_and_no_other():
    tables = (ROOT / "docs/clients.md").read_text().partition("\n## Reasons\n")[2]
    first_cells = re.findall(r"^\|([^|]*)\|", tables, re.MULTILINE)
    listed = set(re.findall(f"`({NAME})`", "".join(first_cells)))
    assert listed == set(reasons_in_source()) - OTHER_CAPITALS
