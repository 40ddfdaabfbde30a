"""JSON Schemas, fitted to what providers take. The server validates against the originals."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import msgspec

from sojourn import v1 as pb
from sojourn_server.models.content import Json, json_object, wire_name

_COMBINATORS = ("anyOf", "oneOf", "allOf")


def declaration(tool: pb.ToolDefinition, schema_field: str) -> Json:
    declared: Json = {"name": wire_name(tool.name), schema_field: _parameters(tool.parameters_json)}
    if description := tool.description:
        declared["description"] = description
    return declared


@lru_cache(maxsize=1024)
def _parameters(text: str) -> msgspec.Raw:
    """Makes a schema's root a plain object, with the properties of all that it combined."""
    schema = json_object(text) or {}
    sources = [part for key in _COMBINATORS for part in _listed(schema.pop(key, None))]
    if "$ref" in schema:
        sources.append({"$ref": schema.pop("$ref")})
    properties: Json = {}
    for source in (*sources, schema):
        if "$ref" in source:
            source = _resolve(schema, source["$ref"])
        properties |= _table(source.get("properties"))
    return msgspec.Raw(msgspec.json.encode(schema | {"type": "object", "properties": properties}))


def openai_format(text: str) -> Json | None:
    """Returns OpenAI's output format. It is strict if no object is open or has optional keys."""
    schema = json_object(text)
    if schema is None or schema.get("type") != "object":
        return None
    strict = all(
        node.get("additionalProperties") is False
        and isinstance(required := node.get("required", []), list)
        and all(name in required for name in _table(node.get("properties")))
        for node in _objects(schema)
    )
    return {"name": "answer", "schema": schema, "strict": strict}


def closed(text: str) -> Json | None:
    """Closes the schema to unlisted properties, or returns None if it relies on them."""
    schema = json_object(text)
    for node in _objects(schema):
        if "properties" not in node or node.setdefault("additionalProperties", False) is not False:
            return None
    return schema


def _objects(schema: Json | None) -> Iterator[Json]:
    pending = _listed(schema)
    while pending:
        node = pending.pop()
        if "properties" in node or node.get("type") in ("object", ["object", "null"]):
            yield node
        for key in ("properties", "$defs", "definitions"):
            pending += _listed(list(_table(node.get(key)).values()))
        for key in ("items", "prefixItems", *_COMBINATORS):
            pending += _listed(node.get(key))


def _resolve(root: Json, reference: object) -> Json:
    node = root
    for key in str(reference).split("/")[1:]:
        node = _table(node.get(key))
    return node


def _table(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def _listed(value: Any) -> list[Json]:
    return [v for v in (value if isinstance(value, list) else [value]) if isinstance(v, dict)]
