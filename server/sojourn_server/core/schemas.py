"""JSON and JSON Schema, for arguments and typed answers. Nothing here fetches a reference."""

import hashlib
import itertools
import re
from collections.abc import Mapping
from typing import Any

import jsonschema_rs
import msgspec

from sojourn import v1 as pb
from sojourn_server.caches import sized_cache
from sojourn_server.core.formats import FORMATS
from sojourn_server.core.patterns import with_portable
from sojourn_server.errors import invalid
from sojourn_server.text import shorten, valid

MAX_JSON_BYTES = 256 * 1024
_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)


def parse(text: str) -> Any:
    """Raises ValueError for anything but strict JSON. Integers of any size stay exact."""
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


def _weight(schema_json: str) -> int:
    """About what its validator takes, where a compiled pattern can outweigh all the rest."""
    return 100 * len(schema_json) + 2**18 * schema_json.count('"pattern')


@sized_cache(_weight)
def _validator(schema_json: str, formats: bool) -> jsonschema_rs.Validator:
    schema = parse(schema_json)
    if not isinstance(schema, dict):
        raise ValueError("it must be an object")
    return validator_of(schema, formats=formats)


def validator_of(schema: dict[str, Any], *, formats: bool = False) -> jsonschema_rs.Validator:
    """Raises ValueError or ReferencingError for a schema that cannot be used."""
    try:
        schema = with_portable(schema)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if formats:
        return jsonschema_rs.validator_for(
            schema, offline=True, validate_formats=True, formats=FORMATS
        )
    return jsonschema_rs.validator_for(schema, offline=True)


def check_schema(field: str, schema_json: str) -> None:
    check_json(field, schema_json)
    try:
        _validator(schema_json or "{}", False)
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        raise invalid(field, f"is not a usable JSON Schema: {_first_line(error)}") from None


def problem_with(text: str, schema_json: str, *, formats: bool = False) -> str | None:
    """Why this JSON text does not fit the schema, in words for the model."""
    try:
        value = parse(text)
    except ValueError as error:
        return f"it is not JSON ({error})"
    try:
        validator = _validator(schema_json or "{}", formats)
        errors = list(itertools.islice(validator.iter_errors(value), 5))
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        return f"it cannot be checked ({_first_line(error)})"
    places = ("".join(f"/{part}" for part in error.instance_path) for error in errors)
    found = (
        shorten(f"at {place or '/'}: {error.message}", 500)
        for place, error in zip(places, errors, strict=True)
    )
    return "; ".join(found) or None


def faulty_places(encoded: bytes, schema_json: str) -> list[list[str | int]]:
    """The path to each part of a value that does not fit the schema."""
    try:
        errors = _validator(schema_json or "{}", False).iter_errors(parse(encoded.decode()))
        return [list(error.instance_path) for error in errors]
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
    try:
        arguments = msgspec.json.encode(_whole(parse(call.arguments_json)), order="sorted")
    except (ValueError, RecursionError):
        arguments = call.arguments_json.encode()
    return hashlib.sha256(call.name.encode() + b"\0" + arguments).hexdigest()


def _whole(value: Any) -> Any:
    """The value with each whole float as an integer, so that 20.0 equals 20."""
    if isinstance(value, dict):
        return {key: _whole(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_whole(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
