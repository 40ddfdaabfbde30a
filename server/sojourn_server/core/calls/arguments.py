"""Reads a call's arguments as its schema declares them, so that every check sees what will run.

Only what the schema rules out is ever changed, and only where there is one way to read it: "5" for
a number, JSON inside a string, or null for a field that may be left out. Defaults are filled in.
"""

import contextlib
import decimal
import functools
from typing import Any

import msgspec

from sojourn import v1 as pb
from sojourn_server.caches import sized_cache
from sojourn_server.core import schemas
from sojourn_server.core.draft import Draft
from sojourn_server.slices import paced, pause

MAX_ARGUMENTS_BYTES = 8 * 1024 * 1024
_MAX_DEPTH = 128
_ROOM_FOR_DEFAULTS = 64 * 1024
_ROOM_PER_BYTE = 64

Schema = dict[str, Any]

# Numbers are held as decimals, so that they keep their digits when they are written again.
_decode = msgspec.json.Decoder(float_hook=decimal.Decimal).decode
_decode_schema = sized_cache(lambda text: 25 * len(text))(_decode)
_encode = msgspec.json.Encoder(decimal_format="number").encode
_KINDS = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    decimal.Decimal: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}
_AN_OBJECT = {"type": "object"}
_EVERY_KIND = frozenset().union(*_KINDS.values())


class _TooMuch(Exception):
    """Filling in the defaults would take far more than the arguments do."""


def note_readings(draft: Draft, reply: pb.AssistantMessage) -> None:
    """Adds to each call how it is read. The model's own words stay, since it is sent them again."""
    if draft.state.agent.name not in draft.policy.config.agents:
        return
    rules = draft.policy.tools_of(draft.state)
    for call in paced(reply.tool_calls):
        if (rule := rules.get(call.name)) and not call.incomplete:
            reading = read(call.arguments_json, rule.definition.parameters_json)
            call.read_arguments_json = "" if reading == call.arguments_json else reading


def read(arguments_json: str, schema_json: str) -> str:
    """Returns the text itself where nothing changes, or where it cannot be read."""
    try:
        return _read(arguments_json, schema_json)
    except _TooMuch:
        return arguments_json


def unfilled(arguments_json: str, schema_json: str) -> str | None:
    """Says why the defaults could not be filled in. Such a call must not pass the guards."""
    try:
        if '"default"' in schema_json:
            _read(arguments_json, schema_json)
    except _TooMuch:
        return "they nest too deeply, or leave too much to defaults: send fewer objects at once"
    return None


def _read(text: str, schema_json: str) -> str:
    if len(text) > MAX_ARGUMENTS_BYTES or schemas.has_too_many_values(text):
        return text
    fits = schemas.problem_with(text, schema_json) is None and text.lstrip().startswith("{")
    if fits and '"default"' not in schema_json:
        return text
    try:
        given, schema = _decode(text), _decode_schema(schema_json or "{}")
    except (msgspec.MsgspecError, ArithmeticError, RecursionError):
        return text
    room = min(_ROOM_FOR_DEFAULTS + _ROOM_PER_BYTE * len(text), MAX_ARGUMENTS_BYTES)
    reader = _Reader(schema, room, mends=not fits)
    value = reader.value(given, [schema, _AN_OBJECT], 0)
    if not reader.changed:
        return text
    # A default that its own schema refuses, as hand-written ones may be, is taken out again.
    if reader.filled and (faults := schemas.faulty_places(_encode(value), schema_json)):
        reader.take_back(value, faults)
    reading = _encode(value).decode()
    return text if fits and schemas.problem_with(reading, schema_json) else reading


class _Reader:
    def __init__(self, root: Any, room: int, *, mends: bool) -> None:
        self.changed = False
        self.filled: set[tuple[int, str]] = set()
        self._root, self._room, self._mends = root, room, mends
        self._kinds: dict[int, frozenset[str]] = {}

    def value(self, value: Any, rules: list[Any], depth: int) -> Any:
        """Reads a value that must satisfy each of these schemas."""
        pause()
        if self._mends and isinstance(value, str):
            value = self._unwrapped(value, self._allowed(rules))
        if not isinstance(value, dict | list) or not any(isinstance(r, dict) and r for r in rules):
            return value
        if depth > _MAX_DEPTH:
            raise _TooMuch
        binding = self._binding(value, rules)
        if isinstance(value, dict):
            return self._object(value, binding, depth)
        return [self.value(item, _of_item(binding, i), depth + 1) for i, item in enumerate(value)]

    def take_back(self, value: Any, places: list[list[str | int]]) -> None:
        for place in paced(places):
            holder = value
            with contextlib.suppress(LookupError):
                for step in place:
                    if (id(holder), step) in self.filled:
                        del holder[step]
                        break
                    holder = holder[step]

    def _unwrapped(self, text: str, allowed: frozenset[str]) -> Any:
        if "string" in allowed:
            return text
        value: Any = text
        with contextlib.suppress(msgspec.MsgspecError, ArithmeticError, RecursionError):
            while isinstance(value, str) and not schemas.has_too_many_values(value):
                word = value.strip().lower()
                value = _decode(word if word in ("true", "false") else value)
        if allowed.isdisjoint(_kinds_of(value)):
            return text
        self.changed = True
        return value

    def _object(self, given: Schema, binding: list[Schema], depth: int) -> Schema:
        required = {key for rule in binding for key in _listed(rule.get("required"))}
        value = {}
        for key, item in given.items():
            rules = _of_key(binding, key)
            if item is None and key not in required and "null" not in self._allowed(rules):
                self.changed = True
            else:
                value[key] = self.value(item, rules, depth + 1)
        for rule in binding:
            for key, field in _table(rule.get("properties")).items():
                self._spend(1)
                if key not in value and key not in required:
                    self._fill(value, key, field, depth)
        return value

    def _fill(self, value: Schema, key: str, field: Any, depth: int) -> None:
        holders = [each for each in self._binding(None, [field]) if "default" in each]
        # The default of a secret is a row of stars.
        if not holders or any(each.get("writeOnly") for each in holders):
            return
        # In a nested object such as a patch, null would turn "leave it" into "erase it".
        if (default := holders[0]["default"]) is None and depth:
            return
        if not self._allowed([field]).isdisjoint(_kinds_of(default)):
            self._spend(len(key) + len(_encode(default)))
            value[key], self.changed = default, True
            self.filled.add((id(value), key))

    def _spend(self, amount: int) -> None:
        pause()
        self._room -= amount
        if self._room < 0:
            raise _TooMuch

    def _binding(self, value: Any, rules: list[Any]) -> list[Schema]:
        """These schemas, what they refer to, and of each choice the only option that can fit."""
        found: dict[int, Schema] = {}
        queue = list(rules)
        for rule in queue:
            if not isinstance(rule, dict) or id(rule) in found:
                continue
            found[id(rule)] = rule
            queue += self._parts(rule)
            for options in _choices(rule) if value is not None else ():
                self._spend(len(options))
                fitting = [option for option in options if self._may_fit(value, option)]
                queue += fitting if len(fitting) == 1 else ()
        self._spend(len(queue))
        return list(found.values())

    def _may_fit(self, value: Any, option: Any) -> bool:
        if self._allowed([option]).isdisjoint(_kinds_of(value)):
            return False
        for rule in self._binding(None, [option]) if isinstance(value, dict) else ():
            fields = _table(rule.get("properties"))
            self._spend(len(value))
            if any(key not in value for key in _listed(rule.get("required"))):
                return False
            if rule.get("additionalProperties") is False and value.keys() - fields.keys():
                return False
            for key, item in value.items():
                if isinstance(item, str) and item not in (_members(fields.get(key)) or [item]):
                    return False
        return True

    def _allowed(self, rules: list[Any]) -> frozenset[str]:
        """The kinds of JSON value that all of these schemas admit."""
        return functools.reduce(frozenset.intersection, map(self._admitted, rules), _EVERY_KIND)

    def _admitted(self, rule: Any, depth: int = 0) -> frozenset[str]:
        if not isinstance(rule, dict) or depth > _MAX_DEPTH:
            return frozenset() if rule is False else _EVERY_KIND
        if id(rule) in self._kinds:
            return self._kinds[id(rule)]
        pause()
        kinds = self._kinds[id(rule)] = _EVERY_KIND  # This ends a loop of references.
        if named := rule.get("type"):
            kinds &= {named} if isinstance(named, str) else set(_listed(named))
            kinds |= {"integer"} if "number" in kinds else set()
        if members := _members(rule):
            kinds &= frozenset().union(*map(_kinds_of, members))
        for part in self._parts(rule):
            kinds &= self._admitted(part, depth + 1)
        for options in _choices(rule):
            kinds &= frozenset().union(*(self._admitted(each, depth + 1) for each in options))
        self._kinds[id(rule)] = kinds
        return kinds

    def _parts(self, rule: Schema) -> list[Any]:
        parts = list(_listed(rule.get("allOf")))
        if isinstance(reference := rule.get("$ref"), str) and reference.partition("/")[0] == "#":
            target = self._root
            for step in reference.split("/")[1:]:
                target = _table(target).get(step.replace("~1", "/").replace("~0", "~"))
            parts.append(target)
        return parts


def _kinds_of(value: Any) -> set[str]:
    whole = isinstance(value, decimal.Decimal) and value == value.to_integral_value()
    return _KINDS[int if whole else type(value)]


def _of_key(binding: list[Schema], key: str) -> list[Any]:
    rules = []
    for rule in binding:
        if key in (fields := _table(rule.get("properties"))):
            rules.append(fields[key])
        elif "additionalProperties" in rule and "patternProperties" not in rule:
            rules.append(rule["additionalProperties"])
    return rules


def _of_item(binding: list[Schema], index: int) -> list[Any]:
    rules = []
    for rule in binding:
        if index < len(first := _listed(rule.get("prefixItems") or rule.get("items"))):
            rules.append(first[index])
        elif isinstance(rule.get("items"), dict):
            rules.append(rule["items"])
    return rules


def _choices(rule: Schema) -> list[list[Any]]:
    return [options for key in ("anyOf", "oneOf") if (options := _listed(rule.get(key)))]


def _members(rule: Any) -> list[Any]:
    rule = _table(rule)
    return [rule["const"]] if "const" in rule else _listed(rule.get("enum"))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _table(value: Any) -> Schema:
    return value if isinstance(value, dict) else {}
