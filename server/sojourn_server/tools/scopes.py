"""Finds out which callers a function's answer may serve, from what it read of its Context.

An answer cannot depend on a field that was never read. So it serves everyone who matches in the
fields that were, and nobody has to declare them, or can declare them wrongly.
"""

import dataclasses
import hashlib
import json
import secrets
from collections.abc import Mapping
from typing import Any

from sojourn_server.hooks import Context

Fields = frozenset[str]
Scope = tuple[Fields, bytes]
"""Some fields' names, and a digest of their values."""

_TOLD = frozenset(field.name for field in dataclasses.fields(Context)) - {"line"}
_SALT = secrets.token_bytes(16)


class _Watched(Context):
    def __getattribute__(self, name: str) -> Any:
        # A copy that the function makes has no such set, and making it has read every field.
        if name in _TOLD and (read := vars(self).get("read")) is not None:
            read.add(name)
        return super().__getattribute__(name)


def watched(context: Context, read: set[str]) -> Context:
    """A copy of the context, which adds to `read` the name of each field that is read."""
    values = {name: getattr(context, name) for name in _TOLD}
    # What the function does to its copy must not change whom its answer serves.
    values["data"] = json.loads(json.dumps(context.data))
    copy = _Watched(**values)
    vars(copy)["read"] = read
    return copy


def scope_of(context: Context | None, fields: Fields) -> Scope:
    """Tenants never share a scope. With no context, there is one scope for all."""
    if context is None:
        return fields, b""
    values = [_comparable(getattr(context, name)) for name in ("tenant", *sorted(fields))]
    return fields, hashlib.blake2b(ascii(values).encode(), key=_SALT, digest_size=16).digest()


def _comparable(value: object) -> object:
    return dict(sorted(value.items())) if isinstance(value, Mapping) else value
