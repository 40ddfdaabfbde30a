"""Rewrites the loose regular expressions that JavaScript allows, and that schemas often hold."""

import re
from collections.abc import Callable
from typing import Any

import jsonschema_rs

from sojourn_server.core.pattern_effort import effort_of
from sojourn_server.slices import pause

_Node = dict[str, Any]

# JavaScript reads these as the plain character. Others refuse them, or see a word's edge.
_NEEDLESS = r"\\(?P<plain>[<>]|[^\0-\x7f])"
_PIECE = re.compile(
    rf"(?P<set>\[(?:\\.|[^\]\\])*\]?)|{_NEEDLESS}"
    r"|\\[pPux]\{\w[\w=]*\}|\\.|\{\d+(?:,\d*)?\}|(?P<brace>[{}])",
    re.DOTALL,
)
_IN_SET = re.compile(
    rf"(?P<before>-(?=\\[dDsSwW]))|(?P<after>\\[dDsSwW])-|{_NEEDLESS}|\\.", re.DOTALL
)
_QUICK_TO_COMPILE = 1_000_000
_VALUES = ("const", "enum", "default", "examples")
_TABLES = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")


def portable(pattern: str) -> str:
    """Escapes a dash beside a class such as \\w and a lone brace, and drops needless escapes."""
    return _PIECE.sub(_piece, pattern)


def with_portable(schema: Any) -> Any:
    """The schema with each of its patterns made portable."""
    return _rewritten(schema, _make_portable)


def without_unreadable(schema: Any) -> Any:
    """The schema with each unreadable or slow pattern turned into a description."""
    return _rewritten(schema, _describe_unreadable)


def with_terse_choices(schema: Any) -> Any:
    """The schema with each choice doubly negated, so that its error holds none of its options'."""
    return _rewritten(schema, _make_terse)


def _make_terse(node: _Node) -> None:
    for key in ("anyOf", "oneOf"):
        if isinstance(node.get(key), list) and isinstance(parts := node.get("allOf", []), list):
            node["allOf"] = [*parts, {"not": {"not": {key: node.pop(key)}}}]


def _rewritten(schema: Any, change: Callable[[_Node], None]) -> Any:
    pause()
    if isinstance(schema, list):
        return [_rewritten(each, change) for each in schema]
    if not isinstance(schema, dict):
        return schema
    node = dict(schema)
    for key, value in schema.items():
        # A table's keys are names, so a property may well be called "enum" or "pattern".
        if key in _TABLES and isinstance(value, dict):
            node[key] = {name: _rewritten(kind, change) for name, kind in value.items()}
        elif key not in _VALUES:
            node[key] = _rewritten(value, change)
    change(node)
    return node


def _make_portable(node: _Node) -> None:
    if isinstance(pattern := node.get("pattern"), str):
        node["pattern"] = portable(pattern)
    if isinstance(table := node.get("patternProperties"), dict):
        node["patternProperties"] = {portable(key): kind for key, kind in table.items()}


def _describe_unreadable(node: _Node) -> None:
    notes = []
    if isinstance(pattern := node.get("pattern"), str) and not _is_readable(pattern):
        notes.append(f"It must match the regular expression {node.pop('pattern')}")
    table = node.get("patternProperties")
    if isinstance(table, dict) and not all(map(_is_readable, table)):
        notes.append(f"Further keys may match: {' or '.join(node.pop('patternProperties'))}")
        node.pop("additionalProperties", None)
    if notes:
        node["description"] = "\n".join(map(str, filter(None, [node.get("description"), *notes])))


def _is_readable(pattern: str) -> bool:
    if effort_of(pattern).to_compile > _QUICK_TO_COMPILE:
        return False
    try:
        jsonschema_rs.validator_for({"pattern": portable(pattern)})
    except ValueError:
        return False
    return True


def _piece(found: re.Match[str]) -> str:
    if found["set"]:
        return _IN_SET.sub(_in_set, found[0])
    return f"\\{found[0]}" if found["brace"] else found["plain"] or found[0]


def _in_set(found: re.Match[str]) -> str:
    if found["before"] or found["after"]:
        return f"{found['after'] or ''}\\-"
    return found["plain"] or found[0]
