"""Output schemas, fitted to what providers take. The server validates against the originals."""

from collections.abc import Iterator
from typing import Any

from sojourn_server.models.content import Json, json_object

_COMBINATORS = ("anyOf", "oneOf", "allOf")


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


def _table(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def _listed(value: Any) -> list[Json]:
    return [v for v in (value if isinstance(value, list) else [value]) if isinstance(v, dict)]
