"""Estimates what a schema costs to compile and to apply, before the validator is given it.

The validator is native code that nothing can interrupt. The estimates are in nanoseconds, and come
from the schema and the value alone, so the same value always gets the same answer.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from sojourn_server.core.pattern_effort import PatternEffort, effort_of
from sojourn_server.slices import paced, pause

MAX_PARTS = 10_000
"""The most subschemas in a schema, and the most that may apply to one value."""
MOST_TO_COMPILE = 100_000_000
MOST_TO_CHECK = 50_000_000

_KEYWORD, _PART, _REFERENCE, _FRACTION = 15, 1000, 10_000, 1000
_ERROR, _COPY = 5000, 100
_IN_PLACE = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else")
_DEPENDENT = ("dependentSchemas", "dependencies")
_OF_ITEMS = ("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains")
_OF_OTHERS = ("additionalProperties", "unevaluatedProperties")
_UNEVALUATED = {"unevaluatedProperties", "unevaluatedItems"}
_ANCHORS = ("$anchor", "$dynamicAnchor", "$id", "id")
_LISTS = ("required", "dependentRequired", "dependencies")
# This stands for a draft's own schema, which is the only outside one that a reference can reach.
_DRAFT: dict[str, Any] = {"required": [""] * 100}
_DRAFT |= {"items": _DRAFT, "additionalProperties": _DRAFT}

Schema = dict[str, Any]


@dataclass(slots=True, eq=False)
class _Part:
    """One subschema."""

    fixed: int = 0
    fractions: int = 0
    comparisons: int = 0
    """How often it goes through the whole of its value."""
    wording: int = _ERROR
    """To make its errors."""
    patterns: list[PatternEffort] = field(default_factory=list)
    key_patterns: list[PatternEffort] = field(default_factory=list)
    in_place: list["_Part"] = field(default_factory=list)
    of_items: list["_Part"] = field(default_factory=list)
    of_keys: list["_Part"] = field(default_factory=list)
    of_all: list["_Part"] = field(default_factory=list)
    of_others: list["_Part"] = field(default_factory=list)
    of_named: dict[str, list["_Part"]] = field(default_factory=dict)


@dataclass(slots=True)
class Effort:
    verdict: float = 0
    """To learn whether the value fits. The validator tries each subschema once on each value."""
    first_reason: float = 0
    """To find one thing that is wrong. For this it follows every path."""
    reasons: float = 0
    """To list all that is wrong, at worst. Each error holds a copy of its value."""
    backtracked: int = 0
    """How many matches may backtrack."""
    rematched: int = 0
    """The same, while it lists what is wrong."""


class Outline:
    """Which parts of a schema apply where. Raises ValueError if it costs too much for any value."""

    def __init__(self, schema: Schema) -> None:
        self._parts: dict[int, _Part] = {}
        self._unread: list[tuple[Schema, _Part]] = []
        self._patterns: dict[str, PatternEffort] = {}
        self._targets: dict[str, list[Any]] = {}
        self._to_compile = 0.0
        self._schema = schema
        objects = list(_objects_in(schema))
        self._named = [each for each, _ in paced(objects) if _names_of(each)]
        self._passes = max(passes for _, passes in objects)
        (self._root,) = self._parts_of(schema)
        while self._unread:
            pause()
            self._read(*self._unread.pop())
            if len(self._parts) > MAX_PARTS:
                raise ValueError(f"it has more than {MAX_PARTS} parts")
            if self._to_compile > MOST_TO_COMPILE:
                raise ValueError("its patterns and references would take too long to compile")
        spread: dict[_Part, int] = {}
        widest = max(_spread(part, spread) for part in paced(self._parts.values()))
        if widest * self._passes > MAX_PARTS:
            raise ValueError(f"it applies more than {MAX_PARTS} parts to one value")
        self._slight_size = self._find_slight_size()

    def _find_slight_size(self) -> int:
        """The size up to which any value is cheap, which spares most calls the estimate."""
        if self._targets or any(pattern.backtracks for pattern in self._patterns.values()):
            return 0
        # Without references a part meets each value at most once.
        each = sum(
            p.fixed + p.wording + 100 * p.fractions * _FRACTION for p in self._parts.values()
        )
        each += len(self._parts) * sum(round(p.to_match(1)) for p in self._patterns.values())
        return MOST_TO_CHECK // (each * self._passes)

    def effort(self, value: Any, size: int) -> Effort:
        """`size` is its length as JSON. Counting stops once the verdict costs too much."""
        if size <= self._slight_size:
            return Effort()
        effort, pending = Effort(), [(value, _Place({self._root: 1}, None))]
        while pending and effort.verdict <= MOST_TO_CHECK:
            pause()
            value, place = pending.pop()
            place.charge(effort, value, self._passes)
            if type(value) is list and value:
                items = place.inner(effort, "items")
                pending += [(item, items) for item in value]
            elif type(value) is dict:
                keys = place.inner(effort, "keys")
                for key, item in paced(value.items()):
                    pending += (key, keys), (item, place.inner(effort, "values", key))
                    if effort.verdict > MOST_TO_CHECK:
                        break
        return effort

    def _parts_of(self, *schemas: Any) -> list[_Part]:
        found = []
        for given in schemas:
            for schema in given if isinstance(given, list) else [given]:
                if isinstance(schema, dict | bool):
                    if id(schema) not in self._parts:
                        part = self._parts[id(schema)] = _Part(_KEYWORD)
                        self._unread += [(schema, part)] if isinstance(schema, dict) else []
                    found.append(self._parts[id(schema)])
        return found

    def _read(self, schema: Schema, part: _Part) -> None:
        get, parts_of = schema.get, self._parts_of
        references = [r for r in map(get, ("$ref", "$dynamicRef", "$recursiveRef")) if r]
        part.in_place = parts_of(
            *map(get, _IN_PLACE),
            *(each for key in _DEPENDENT for each in _table(get(key)).values()),
            *(self._targets_of(str(reference)) for reference in references),
        )
        part.of_items = parts_of(*map(get, _OF_ITEMS))
        part.of_keys = parts_of(get("propertyNames"))
        part.of_all = parts_of(*_table(get("patternProperties")).values())
        part.of_others = parts_of(*map(get, _OF_OTHERS))
        part.of_named = {k: parts_of(v) for k, v in paced(_table(get("properties")).items())}
        part.key_patterns = [self._pattern(key) for key in paced(_table(get("patternProperties")))]
        if isinstance(pattern := get("pattern"), str):
            part.patterns.append(self._pattern(pattern))
        members = given if isinstance(given := get("enum"), list) else []
        # Strings alone are looked up in a set.
        compared = 0 if all(type(member) is str for member in members) else len(members)
        listed = sum(len(str(get(key))) // 8 for key in _LISTS if key in schema)
        part.fixed = _KEYWORD * (len(schema) + listed + compared + len(part.of_named) // 4)
        part.fractions = int(isinstance(get("multipleOf"), float))
        whole = isinstance(get("const"), dict | list) or bool(compared)
        part.comparisons = whole + bool(get("uniqueItems"))
        quoted = [get(key) for key in ("enum", "const", "not", "pattern") if key in schema]
        part.wording = _ERROR * (1 + listed) + 10 * len(str(quoted))
        self._to_compile += _PART + 10 * len(part.in_place) + _KEYWORD * len(members)

    def _pattern(self, pattern: str) -> PatternEffort:
        if pattern not in self._patterns:
            self._patterns[pattern] = effort_of(pattern)
            self._to_compile += self._patterns[pattern].to_compile
        return self._patterns[pattern]

    def _targets_of(self, reference: str) -> list[Any]:
        """All that a reference may stand for, whichever base it is read against."""
        if reference not in self._targets:
            base, _, fragment = unquote(reference).partition("#")
            wanted = fragment if fragment and fragment[0] != "/" else base.rpartition("/")[2]
            found = [
                each
                for each in paced(self._named)
                if (wanted in _names_of(each) if wanted else "$id" in each or "id" in each)
            ]
            found += [] if wanted or any(e is self._schema for e in found) else [self._schema]
            for step in fragment.split("/")[1:]:
                found = [_inside(each, step) for each in paced(found)]
            found = [each for each in found if each is not None]
            self._targets[reference] = found or ([_DRAFT] if "json-schema.org" in base else [])
            if not self._targets[reference]:
                # A relative address such as ".." names no resource by its last part.
                self._targets[reference] = [self._schema, *self._named] if base else []
            self._to_compile += _REFERENCE + _PART * len(self._named)
        return self._targets[reference]


class _Place:
    """The values that the same parts apply to, with the number of paths that lead to each part."""

    def __init__(self, entries: dict[_Part, int], outer: "_Place | None") -> None:
        self.paths = paths = _with_parts_in_place(entries)
        self._inner: dict[tuple[str, str | None], _Place] = {}
        self.names = {name for part in paced(paths) for name in part.of_named}
        self.patterns = [pattern for part in paths for pattern in part.patterns]
        self._fixed = sum(part.fixed for part in paths)
        self._fractions = sum(part.fractions for part in paths)
        self._wording = sum(part.wording * count for part, count in paths.items())
        self._repeats = max(paths.values(), default=0)
        # What an outer part copies or compares includes this value.
        self.copies: int = sum(paths.values()) + (outer.copies if outer else 0)
        self.comparisons: int = sum(part.comparisons for part in paths)
        self.comparisons += outer.comparisons if outer else 0

    def charge(self, effort: Effort, value: Any, passes: int) -> None:
        cost: float = self._fixed + self.comparisons * _COPY
        length = len(value) if type(value) is str else 0
        if length or value == "":
            cost += length * (len(self.paths) / 8 + self.comparisons)
            for pattern in self.patterns:
                cost += pattern.to_match(length)
                effort.backtracked += pattern.backtracks * passes
                effort.rematched += pattern.backtracks * passes * self._repeats
        elif self._fractions and type(value) in (int, float):
            digits = value.bit_length() // 3 if type(value) is int else 0 if value < 1e15 else 300
            cost += self._fractions * _FRACTION * (1 + digits // 5)
        elif type(value) in (dict, list):
            cost += _KEYWORD * len(value) * len(self.paths) / 4
        effort.verdict += (cost := cost * passes)
        effort.first_reason += cost * self._repeats
        effort.reasons += cost * self._repeats + self._wording + self.copies * (_COPY + length)

    def inner(self, effort: Effort, kind: str, key: str | None = None) -> "_Place":
        name = kind, key if key in self.names else None
        if name not in self._inner:
            entries: Counter[_Part] = Counter()
            for part, count in paced(self.paths.items()):
                if kind == "values":
                    found = part.of_all + part.of_named.get(key or "", part.of_others)
                else:
                    found = part.of_items if kind == "items" else part.of_keys
                for each in found:
                    entries[each] += count
            place = self._inner[name] = _Place(entries, self)
            if kind == "keys":
                place.patterns += [pattern for part in self.paths for pattern in part.key_patterns]
            # This bounds the estimate's own work too.
            effort.verdict += _COPY * (len(self.paths) + len(place.paths) + len(place.names))
        return self._inner[name]


def _with_parts_in_place(entries: dict[_Part, int]) -> dict[_Part, int]:
    """Counts the paths to each part. A path that returns to a part ends there."""
    order: dict[_Part, None] = {}
    seen: set[_Part] = set()

    def visit(part: _Part) -> None:
        if part not in seen:
            seen.add(part)
            for each in paced(part.in_place):
                visit(each)
            order[part] = None

    for entry in entries:
        visit(entry)
    paths, counts = {}, Counter(entries)
    for part in paced(reversed(order)):
        paths[part] = min(counts[part], MOST_TO_CHECK)
        for each in part.in_place:
            counts[each] += paths[part]
    return paths


def _spread(part: _Part, known: dict[_Part, int]) -> int:
    """How many parts apply to a value through this one, counting each as often as it is reached."""
    if part not in known:
        known[part] = 1
        known[part] = min(1 + sum(_spread(each, known) for each in paced(part.in_place)), 2**32)
    return known[part]


def _objects_in(schema: Schema) -> Iterator[tuple[Schema, int]]:
    """Each with how often it is applied: to learn what is unevaluated takes a second pass."""
    pending: list[tuple[Any, int]] = [(schema, 1)]
    for value, passes in paced(pending):
        if isinstance(value, dict):
            if value.keys() & _UNEVALUATED and value.keys() & {*_IN_PLACE, *_DEPENDENT, "contains"}:
                passes *= 2
            yield value, passes
        inner = value.values() if isinstance(value, dict) else value
        pending += [(each, passes) for each in inner if isinstance(each, dict | list)]


def _names_of(schema: Schema) -> list[str]:
    names = (name for name in map(schema.get, _ANCHORS) if isinstance(name, str))
    return [unquote(name).rstrip("#").rpartition("/")[2].rpartition("#")[2] for name in names]


def _inside(holder: Any, step: str) -> Any:
    if isinstance(holder, list):
        return holder[int(step)] if step.isdecimal() and int(step) < len(holder) else None
    return _table(holder).get(step.replace("~1", "/").replace("~0", "~"))


def _table(value: Any) -> Schema:
    return value if isinstance(value, dict) else {}
