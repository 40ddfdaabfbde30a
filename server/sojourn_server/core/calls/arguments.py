"""Reads a call's arguments as its schema declares them, so that every check sees what will run.

Only what the schema rules out is ever changed, and only where there is one way to read it: "5" for
a number, JSON inside a string, or null for a field that may be left out. Defaults are filled in
for the checks, and marked, so that the tool can still tell what was left out.
"""

import contextlib
import decimal
import functools
from typing import Any, NamedTuple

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
Place = tuple[str, ...]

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
_UNREADABLE = (ValueError, ArithmeticError, RecursionError)
_AN_OBJECT = {"type": "object"}
_EVERY_KIND = frozenset().union(*_KINDS.values())


class _TooMuch(Exception):
    """Filling in the defaults would take far more than the arguments do."""


class Reading(NamedTuple):
    arguments_json: str
    left_out_json: str = ""


def note_readings(draft: Draft, reply: pb.AssistantMessage) -> None:
    """Adds to each call how it is read. The model's own words stay, since it is sent them again."""
    if draft.state.agent.name not in draft.policy.config.agents:
        return
    rules = draft.policy.tools_of(draft.state)
    for call in paced(reply.tool_calls):
        if (rule := rules.get(call.name)) and not call.incomplete:
            reading, call.left_out_json = read(call.arguments_json, rule.definition.parameters_json)
            call.read_arguments_json = "" if reading == call.arguments_json else reading


def read(arguments_json: str, schema_json: str) -> Reading:
    """Returns the text itself where nothing changes, or where it cannot be read."""
    try:
        return _read(arguments_json, schema_json)
    except _TooMuch:
        return Reading(arguments_json)


def read_edit(arguments_json: str, call: pb.ToolCall, schema_json: str) -> Reading:
    """A reviewer starts from the filled arguments. A default that they leave stays left out."""
    whole = read(arguments_json, schema_json)
    if not call.left_out_json or schemas.has_too_many_values(whole.arguments_json):
        return whole
    bare = read(_without_defaults(whole.arguments_json, call), schema_json)
    return bare if _same(bare.arguments_json, whole.arguments_json) else whole


def as_given(call: pb.ToolCall) -> pb.ToolCall:
    """The call for whatever runs it. With its defaults, a patch would reset what it left out."""
    if not call.left_out_json:
        return call
    given = _without_defaults(call.arguments_json, call)
    return pb.ToolCall(id=call.id, name=call.name, arguments_json=given)


def has_stale_defaults(call: pb.ToolCall, schema_json: str) -> bool:
    """Whether the tool would now supply other values than the checks have seen."""
    if not call.left_out_json:
        return False
    now = read(as_given(call).arguments_json, schema_json).arguments_json
    seen = call.arguments_json
    return now != seen and not _same(now, read(seen, schema_json).arguments_json)


def _same(one: str, other: str) -> bool:
    with contextlib.suppress(*_UNREADABLE):
        return bool(_decode(one) == _decode(other))
    return False


def _without_defaults(text: str, call: pb.ToolCall) -> str:
    """Takes out each field that the call left out, where it has the value that the call shows."""

    def strip(value: Any, shown: Any, marks: Any) -> None:
        for key, mark in paced(_table(marks).items()):
            step = int(key) if isinstance(value, list) and key.isdecimal() else key
            with contextlib.suppress(LookupError, TypeError):
                if mark is not True:
                    strip(value[step], shown[step], mark)
                elif isinstance(value, dict) and value[step] == shown[step]:
                    del value[step]

    with contextlib.suppress(*_UNREADABLE):
        value = _decode(text)
        shown = value if text == call.arguments_json else _decode(call.arguments_json)
        strip(value, shown, _decode(call.left_out_json))
        return _encode(value).decode()
    return text


def unfilled(arguments_json: str, schema_json: str) -> str | None:
    """Says why the defaults could not be filled in. Such a call must not pass the guards."""
    try:
        if '"default"' in schema_json:
            _read(arguments_json, schema_json)
    except _TooMuch:
        return "they nest too deeply, or leave too much to defaults: send fewer objects at once"
    return None


def _read(text: str, schema_json: str) -> Reading:
    if len(text) > MAX_ARGUMENTS_BYTES or schemas.has_too_many_values(text):
        return Reading(text)
    fits = schemas.problem_with(text, schema_json) is None and text.lstrip().startswith("{")
    if fits and '"default"' not in schema_json:
        return Reading(text)
    try:
        given, schema = _decode(text), _decode_schema(schema_json or "{}")
    except (msgspec.MsgspecError, ArithmeticError, RecursionError):
        return Reading(text)
    room = min(_ROOM_FOR_DEFAULTS + _ROOM_PER_BYTE * len(text), MAX_ARGUMENTS_BYTES)
    reader = _Reader(schema, room, mends=not fits)
    value = reader.value(given, [schema, _AN_OBJECT], ())
    if not reader.changed:
        return Reading(text)
    # A default that its own schema refuses, as hand-written ones may be, is taken out again.
    if reader.filled and (faults := schemas.faulty_places(_encode(value), schema_json)):
        reader.take_back(value, faults)
    reading = _encode(value).decode()
    if fits and schemas.problem_with(reading, schema_json):
        return Reading(text)
    marks: Schema = {}
    for *path, key in paced(reader.filled.values()):
        functools.reduce(lambda table, step: table.setdefault(step, {}), path, marks)[key] = True
    return Reading(reading, _encode(marks).decode() if marks else "")


class _Reader:
    def __init__(self, root: Any, room: int, *, mends: bool) -> None:
        self.changed = False
        self.filled: dict[tuple[int, str | int], Place] = {}
        self._root, self._room, self._mends = root, room, mends
        self._kinds: dict[int, frozenset[str]] = {}

    def value(self, value: Any, rules: list[Any], place: Place) -> Any:
        """Reads a value that must satisfy each of these schemas."""
        pause()
        if self._mends and isinstance(value, str):
            value = self._unwrapped(value, self._allowed(rules))
        if not isinstance(value, dict | list) or not any(isinstance(r, dict) and r for r in rules):
            return value
        if len(place) > _MAX_DEPTH:
            raise _TooMuch
        binding = self._binding(value, rules)
        if isinstance(value, dict):
            return self._object(value, binding, place)
        return [self.value(v, _of_item(binding, i), (*place, str(i))) for i, v in enumerate(value)]

    def take_back(self, value: Any, places: list[list[str | int]]) -> None:
        for place in paced(places):
            holder = value
            with contextlib.suppress(LookupError):
                for step in place:
                    if self.filled.pop((id(holder), step), None):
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

    def _object(self, given: Schema, binding: list[Schema], place: Place) -> Schema:
        required = {key for rule in binding for key in _listed(rule.get("required"))}
        value = {}
        for key, item in given.items():
            rules = _of_key(binding, key)
            if item is None and key not in required and "null" not in self._allowed(rules):
                self.changed = True
            else:
                value[key] = self.value(item, rules, (*place, key))
        for rule in binding:
            for key, field in _table(rule.get("properties")).items():
                self._spend(1)
                if key not in value and key not in required:
                    self._fill(value, key, field, place)
        return value

    def _fill(self, value: Schema, key: str, field: Any, place: Place) -> None:
        holders = [each for each in self._binding(None, [field]) if "default" in each]
        # The default of a secret is a row of stars.
        if not holders or any(each.get("writeOnly") for each in holders):
            return
        # In a nested object such as a patch, a reviewer would read null as "erase it".
        if (default := holders[0]["default"]) is None and place:
            return
        if not self._allowed([field]).isdisjoint(_kinds_of(default)):
            self._spend(len(key) + len(_encode(default)))
            value[key], self.changed = default, True
            self.filled[id(value), key] = (*place, key)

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
