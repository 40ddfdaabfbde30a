"""Rewrites the loose regular expressions that JavaScript allows, and that schemas often hold."""

import re
from typing import Any

_PIECE = re.compile(
    r"(?P<set>\[(?:\\.|[^\]\\])*\]?)|\\[pPux]\{\w[\w=]*\}|\\.|\{\d+(?:,\d*)?\}|(?P<brace>[{}])",
    re.DOTALL,
)
_IN_SET = re.compile(r"(?P<before>-(?=\\[dDsSwW]))|(?P<after>\\[dDsSwW])-|\\.", re.DOTALL)


def portable(pattern: str) -> str:
    """Escapes a dash beside a class such as \\w, and a brace that is no quantifier."""
    return _PIECE.sub(_piece, pattern)


def with_portable(schema: Any) -> Any:
    """The schema with each of its patterns made portable."""
    if isinstance(schema, list):
        return [with_portable(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    node = {k: v if k in ("const", "enum") else with_portable(v) for k, v in schema.items()}
    if isinstance(pattern := node.get("pattern"), str):
        node["pattern"] = portable(pattern)
    if isinstance(table := node.get("patternProperties"), dict):
        node["patternProperties"] = {portable(key): kind for key, kind in table.items()}
    return node


def _piece(found: re.Match[str]) -> str:
    if found["set"]:
        return _IN_SET.sub(_dash, found[0])
    return f"\\{found[0]}" if found["brace"] else found[0]


def _dash(found: re.Match[str]) -> str:
    return f"{found['after'] or ''}\\-" if found["before"] or found["after"] else found[0]
