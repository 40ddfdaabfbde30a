"""Mends a tool's schema for providers. Arguments are still validated against the original.

A mended schema never forbids what the original allows. What it loses goes into a description.
"""

import re
from typing import Any, NamedTuple
from urllib.parse import unquote

import msgspec

from sojourn_server.caches import sized_cache
from sojourn_server.core.patterns import portable
from sojourn_server.models.content import Json, digest, json_object
from sojourn_server.slices import pause

_COMBINATORS = ("allOf", "anyOf", "oneOf")
_TABLES = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_NESTED = (
    *_COMBINATORS,
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
    *("not", "if", "then", "else"),
)
_NOT_AT_ROOT = (*_COMBINATORS, "$ref", "not", "enum", "const")
_PLAIN_NAME = re.compile(r"[a-zA-Z0-9_.-]{1,64}")
_PLAIN_REFERENCE = re.compile(r"#(/(\$defs|definitions)/[^/]+)?|[^#].*|#[^/].*")
# Lookaround, named groups, back references and Unicode classes are each refused somewhere.
_RARE_SYNTAX = re.compile(r"\(\?[=!<>P]|\\[1-9kpP]|\[\^\]")


class Mended(NamedTuple):
    schema: msgspec.Raw
    aliases: dict[str, str]  # This gives the name on the wire of each property that was renamed.


@sized_cache(lambda text: 8 * len(text))
def mended(text: str, plain_names: bool) -> Mended:
    mender = _Mender(json_object(text) or {}, plain_names, room=4 * len(text))
    try:
        return Mended(msgspec.Raw(msgspec.json.encode(mender.whole())), mender.aliases)
    except RecursionError:
        return Mended(msgspec.Raw(b'{"type":"object","properties":{}}'), {})


class _Mender:
    def __init__(self, root: Json, plain_names: bool, room: int) -> None:
        self.aliases: dict[str, str] = {}
        self._root = root
        self._plain_names = plain_names
        # Copies of definitions may take this many bytes, or a client's schema could fill memory.
        self._room = room
        self._moved: dict[str, str] = {}
        self._unwritten: list[str] = []

    def whole(self) -> Json:
        schema: Json = self._mend(self._flat_root())
        while self._unwritten:
            reference = self._unwritten.pop()
            target = self._resolve(reference) if self._room > 0 else {}
            self._room -= len(msgspec.json.encode(target))
            moved = self._mend(target)
            schema.setdefault("$defs", {})[self._moved[reference]] = moved
        return schema

    def _flat_root(self) -> Json:
        """Makes the root a plain object, with the properties of all that it combined."""
        kinds: dict[str, dict[bytes, Any]] = {}
        required = self._gather(self._root, kinds, set())
        root = {key: value for key, value in self._root.items() if key not in _NOT_AT_ROOT}
        properties = {name: _any_of(list(found.values())) for name, found in kinds.items()}
        if len(properties) > len(_table(root.get("properties"))):
            root.pop("unevaluatedProperties", None)
        root |= {"type": "object", "properties": properties | _table(root.get("properties"))}
        return root | {"required": required} if required else root

    def _gather(self, node: Any, kinds: dict[str, dict[bytes, Any]], seen: set[int]) -> list[str]:
        """Collects the properties of a node and its branches, and returns those always required."""
        if not isinstance(node, dict) or id(node) in seen:
            return []
        pause()
        seen.add(id(node))
        for name, kind in _table(node.get("properties")).items():
            kinds.setdefault(name, {})[msgspec.json.encode(kind)] = kind
        required = [name for name in _list(node.get("required")) if isinstance(name, str)]
        target = [self._resolve(node["$ref"])] if "$ref" in node else []
        for part in (*target, *_list(node.get("allOf"))):
            required += self._gather(part, kinds, seen)
        for key in ("anyOf", "oneOf"):
            if branches := [self._gather(part, kinds, seen) for part in _list(node.get(key))]:
                shared = set(branches[0]).intersection(*branches)
                required += (name for name in branches[0] if name in shared)
        return list(dict.fromkeys(required))

    def _mend(self, given: Any) -> Any:
        if isinstance(given, list):
            return [self._mend(each) for each in given]
        if not isinstance(given, dict):
            return given
        pause()
        node = dict(given)
        for key in _NESTED:
            if key in node:
                node[key] = self._mend(node[key])
        for key in _TABLES:
            if isinstance(table := node.get(key), dict):
                node[key] = {n: {} if v is True else self._mend(v) for n, v in table.items()}
        _mend_array(node)
        _mend_patterns(node)
        _mend_old_draft(node)
        if self._plain_names:
            self._rename(node)
        if isinstance(reference := node.get("$ref"), str):
            node["$ref"] = self._stable(reference)
        return node

    def _rename(self, node: Json) -> None:
        if isinstance(properties := node.get("properties"), dict):
            node["properties"] = {self._alias(name): kind for name, kind in properties.items()}
        if required := _list(node.get("required")):
            node["required"] = [self._alias(str(name)) for name in required]

    def _alias(self, name: str) -> str:
        if _PLAIN_NAME.fullmatch(name):
            return name
        readable = re.sub(r"[^a-zA-Z0-9_.-]+", "_", name).strip("_")[:57]
        return self.aliases.setdefault(name, f"{readable}_{digest(name, 6)}")

    def _stable(self, reference: str) -> str:
        """Gives a target its own definition, since mending may move or rename the path to it."""
        if _PLAIN_REFERENCE.fullmatch(reference):
            return reference
        if reference not in self._moved:
            self._moved[reference] = f"ref_{digest(reference, 8)}"
            self._unwritten.append(reference)
        return f"#/$defs/{self._moved[reference]}"

    def _resolve(self, reference: object) -> Json:
        node: Any = self._root
        for step in unquote(str(reference)).split("/")[1:]:
            if isinstance(node, list):
                within = step.isdecimal() and len(step) < 10 and int(step) < len(node)
                node = node[int(step)] if within else None
            else:
                node = _table(node).get(step.replace("~1", "/").replace("~0", "~"))
        return _table(node)


def _mend_array(node: Json) -> None:
    """Gives every array one schema for its items, which is the only form that all accept."""
    if isinstance(node.get("items"), list):
        places, rest = node.pop("items"), node.pop("additionalItems", None)
    else:
        places, rest = _list(node.pop("prefixItems", None)), node.get("items")
    if places:
        kinds = [_table(place) for place in places]
        order = ", ".join(str(kind.get("title") or kind.get("type", "value")) for kind in kinds)
        _describe(node, f"The items are, in order: {order}.")
        if rest is False:
            node.setdefault("maxItems", len(places))
        elif node.get("maxItems") != len(places):
            kinds.append(_table(rest))
        distinct = {msgspec.json.encode(kind): kind for kind in kinds}
        node["items"] = _any_of(list(distinct.values())) if all(kinds) else {}
    elif "items" in node or "array" in (node.get("type"), *_list(node.get("type"))):
        node["items"] = _table(rest)


def _mend_patterns(node: Json) -> None:
    if isinstance(pattern := node.get("pattern"), str) and _RARE_SYNTAX.search(pattern):
        _describe(node, f"It must match the regular expression {node.pop('pattern')}")
    elif isinstance(pattern, str):
        node["pattern"] = portable(pattern)
    if any(map(_RARE_SYNTAX.search, _table(node.get("patternProperties")))):
        patterns = node.pop("patternProperties")
        _describe(node, f"Further keys may match: {' or '.join(patterns)}")
        if node.pop("additionalProperties", None) is False:
            node["additionalProperties"] = _any_of(list(patterns.values()))


def _mend_old_draft(node: Json) -> None:
    """Rewrites the forms of draft 4 that providers, which check against 2020-12, refuse."""
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(node.get(flag), bool) and node.pop(flag) and bound in node:
            node[flag] = node.pop(bound)
    node.pop("$schema", None)


def _describe(node: Json, note: str) -> None:
    node["description"] = f"{node.get('description') or ''} {note}".lstrip()


def _any_of(kinds: list[Any]) -> Any:
    return kinds[0] if len(kinds) == 1 else {"anyOf": kinds}


def _table(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
