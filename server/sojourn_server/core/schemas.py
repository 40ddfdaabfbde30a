"""JSON and JSON Schema, for arguments and typed answers. Nothing here fetches a reference."""

import contextlib
import hashlib
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jsonschema_rs
import msgspec

from sojourn import v1 as pb
from sojourn_server.caches import sized_cache
from sojourn_server.core.effort import MOST_TO_CHECK, Outline
from sojourn_server.core.formats import FORMATS
from sojourn_server.core.patterns import with_portable, with_terse_choices
from sojourn_server.errors import invalid
from sojourn_server.slices import in_pieces, pause
from sojourn_server.text import shorten, start_and_end, valid

MAX_JSON_BYTES = 256 * 1024
MAX_VALUES = 100_000
"""A model takes at least two tokens for each, and none can write twice as many at once."""
# The more strings a pattern may backtrack on, the fewer steps it gets for each.
_BACKTRACK_LIMITS = (300_000, 10_000, 300)
_BACKTRACK = 30
_Fault = tuple[list[str | int], str]
_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)


def parse(text: str) -> Any:
    """Raises ValueError for anything but strict JSON. Integers of any size stay exact."""
    pause()
    try:
        return msgspec.json.decode(text)
    except (msgspec.MsgspecError, RecursionError) as error:
        raise ValueError(str(error)) from None


def as_json(schema: Mapping[str, Any] | str) -> str:
    """A config gives a schema as a table, or as JSON text."""
    return schema if isinstance(schema, str) else msgspec.json.encode(schema).decode()


def object_schema(**properties: Mapping[str, object]) -> str:
    """The schema of an object with just these properties. Those with no default are required."""
    required = [key for key, schema in properties.items() if "default" not in schema]
    schema = {"type": "object", "properties": properties, "required": required}
    return as_json(schema | {"additionalProperties": False})


def check_json(field: str, text: str) -> None:
    if len(text.encode()) > MAX_JSON_BYTES:
        raise invalid(field, "is larger than 256 KiB")
    try:
        parse(text or "null")
    except ValueError as error:
        raise invalid(field, f"is not JSON: {error}") from None


def has_too_many_values(text: str) -> bool:
    """Counts without parsing, by the commas and brackets that stand outside strings."""
    if len(text) <= MAX_VALUES:
        return False
    count, quoted, escaped = 0, False, False
    for piece in in_pieces(text, 2**16):
        piece = piece[escaped:].replace("\\\\", "")
        escaped = piece.endswith("\\")
        stretches = piece.replace('\\"', "").split('"')
        count += sum(map("".join(stretches[quoted::2]).count, ",[{"))
        if count > MAX_VALUES:
            return True
        quoted ^= len(stretches) % 2 == 0
    return False


class Checker:
    """A schema that is ready for use. Raises ValueError or ReferencingError if it cannot be."""

    def __init__(self, schema: Any, *, formats: bool = False) -> None:
        if not isinstance(schema, dict):
            raise ValueError("it must be an object")
        try:
            self._schema = with_portable(schema)
            self._outline = Outline(self._schema)
        except RecursionError:
            raise ValueError("it is nested too deeply") from None
        self._formats = {"validate_formats": True, "formats": FORMATS} if formats else {}
        self._validators: dict[tuple[int, bool], jsonschema_rs.Validator] = {}
        self._validator(_BACKTRACK_LIMITS[0])

    def faults(self, value: Any, size: int) -> Iterator[_Fault]:
        """What is wrong and where. Where all of it would take too long, it gives the first."""
        try:
            effort = self._outline.effort(value, size)
        except RecursionError:
            raise ValueError("its schema is nested too deeply") from None
        room = MOST_TO_CHECK - effort.verdict
        limits = [n for n in _BACKTRACK_LIMITS if effort.backtracked * n * _BACKTRACK <= room]
        if not limits:
            raise ValueError("it is too large for so intricate a schema: send less at once")
        if (validator := self._validator(limits[0])).is_valid(value):
            return
        pause()
        room = MOST_TO_CHECK - effort.rematched * limits[0] * _BACKTRACK
        if effort.reasons <= room:
            yield from ((e.instance_path, e.message) for e in validator.iter_errors(value))
        else:
            first = self._first_fault(value, limits[0]) if effort.first_reason <= room else None
            yield first or ([], "it does not fit, and is too intricate to say where")

    def _first_fault(self, value: Any, backtrack_limit: int) -> _Fault | None:
        with contextlib.suppress(ValueError, jsonschema_rs.ReferencingError):
            validator = self._validator(backtrack_limit, terse=True)
            try:
                validator.validate(value)
            except jsonschema_rs.ValidationError as error:
                if error.schema_path[-1:] == ["not"]:
                    return error.instance_path, "it has none of the forms that are allowed there"
                if not str(error.schema_path[-1:]).startswith("['unevaluated"):
                    return error.instance_path, start_and_end(error.message, 400)
        return None

    def _validator(self, backtrack_limit: int, *, terse: bool = False) -> jsonschema_rs.Validator:
        if (key := (backtrack_limit, terse)) not in self._validators:
            schema = with_terse_choices(self._schema) if terse else self._schema
            options: dict[str, Any] = {
                "pattern_options": jsonschema_rs.FancyRegexOptions(backtrack_limit),
                **self._formats,
            }
            pause()
            self._validators[key] = jsonschema_rs.validator_for(schema, offline=True, **options)
        pause()
        return self._validators[key]


def _weight(schema_json: str) -> int:
    """About what its checker takes, where a compiled pattern can outweigh all the rest."""
    return 100 * len(schema_json) + 2**18 * schema_json.count('"pattern')


@sized_cache(_weight)
def _checker(schema_json: str, formats: bool) -> Checker:
    return Checker(parse(schema_json or "{}"), formats=formats)


def check_schema(field: str, schema_json: str) -> None:
    check_json(field, schema_json)
    try:
        _checker(schema_json, False)
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        raise invalid(field, f"is not a usable JSON Schema: {_first_line(error)}") from None


def problem_with(text: str, schema_json: str, *, formats: bool = False) -> str | None:
    """Why this JSON text does not fit the schema, in words for the model."""
    if has_too_many_values(text):
        return f"it holds more than {MAX_VALUES} values"
    try:
        value = parse(text)
    except ValueError as error:
        return f"it is not JSON ({error})"
    try:
        faults = list(itertools.islice(_checker(schema_json, formats).faults(value, len(text)), 5))
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        return f"it cannot be checked ({_first_line(error)})"
    found = (shorten(f"at /{'/'.join(map(str, path))}: {why}", 500) for path, why in faults)
    return "; ".join(found) or None


def faulty_places(encoded: bytes, schema_json: str) -> list[list[str | int]]:
    """The path to each part of a value that does not fit the schema."""
    try:
        faults = _checker(schema_json, False).faults(parse(encoded.decode()), len(encoded))
        return [path for path, _ in faults]
    except (ValueError, jsonschema_rs.ReferencingError):
        return []


def _first_line(error: Exception) -> str:
    return shorten(valid(str(error).partition("\n")[0]), 500)


def unfenced(text: str) -> str:
    """Models that cannot enforce a schema like to wrap their JSON in Markdown."""
    fenced = _FENCED.fullmatch(text.strip())
    return (fenced[1] if fenced else text).strip()


def fingerprint(call: pb.ToolCall) -> str:
    """A digest that is equal for calls with one name and arguments, however they are spelled."""
    arguments = (text := call.arguments_json).encode()
    with contextlib.suppress(ValueError, RecursionError):
        if not has_too_many_values(text):
            arguments = msgspec.json.encode(_whole(parse(text)), order="sorted")
    return hashlib.sha256(call.name.encode() + b"\0" + arguments).hexdigest()


def _whole(value: Any) -> Any:
    """The value with each whole float as an integer, so that 20.0 equals 20."""
    pause()
    if isinstance(value, dict):
        return {key: _whole(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_whole(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
