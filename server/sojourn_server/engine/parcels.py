"""Takes secrets out of a request, and seals them so that the core can read only their names."""

import functools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TypeVar

from sojourn import v1 as pb
from sojourn.text import HIDDEN, MIN_SECRET_LENGTH, spellings, without_values
from sojourn_server.config.fields import MAX_SECRETS, SECRET_NAME
from sojourn_server.core.facts import Parcel
from sojourn_server.errors import invalid
from sojourn_server.slices import paced

MAX_SECRETS_BYTES = 64 * 1024

_Carrier = TypeVar("_Carrier", pb.Command, pb.StartWorkflowRequest)


class Sealed:
    """One turn's secrets. It never changes, and neither it nor its errors show a value."""

    def __init__(self, values: Mapping[str, str]) -> None:
        if len(values) > MAX_SECRETS:
            raise invalid("secrets", f"are limited to {MAX_SECRETS} for a turn")
        if not all(re.match(SECRET_NAME, name) for name in values):
            raise invalid("secrets", "need names of 1 to 64 of A-Z, a-z, 0-9, _, . and -")
        if empty := [name for name, value in values.items() if not value.strip()]:
            raise invalid(f"the secret {min(empty)!r}", "is empty")
        if sum(len(value.encode()) for value in values.values()) > MAX_SECRETS_BYTES:
            raise invalid("secrets", "are limited to 64 KiB for a turn")
        self.values = dict(values)
        self.names = frozenset(values)

    def updated(self, newer: Parcel) -> "Sealed":
        assert isinstance(newer, Sealed)
        return Sealed(self.values | newer.values)

    def without(self, names: Collection[str]) -> "Sealed":
        return Sealed({name: value for name, value in self.values.items() if name not in names})

    @functools.cached_property
    def spellings(self) -> list[str]:
        return spellings(self.values.values())


def sealed(values: Mapping[str, str]) -> Sealed | None:
    return Sealed(values) if values else None


def without_secrets(request: _Carrier) -> _Carrier:
    """The request itself is left as it is, since it may yet be forwarded to another node."""
    if not request.secrets:
        return request
    (bare := type(request)()).CopyFrom(request)
    bare.ClearField("secrets")
    return bare


def hide_in_result(
    result: pb.ToolResult | pb.WorkerResult | pb.ToolResultCommand, secrets: Iterable[str]
) -> None:
    secrets = sorted(secrets, key=len, reverse=True)
    result.content = _hidden_in_text(result.content, secrets)
    for link in result.links if isinstance(result, pb.ToolResult) else ():
        link.uri = without_values(link.uri, secrets)
    for file in result.attachments:
        file.name = without_values(file.name, secrets)
        if file.data:
            file.data = _hidden_in_file(file.data, secrets)


def _hidden_in_text(text: str, secrets: Sequence[str]) -> str:
    for secret in paced(secrets):
        text = without_values(text, [secret])
    return text


def _hidden_in_file(data: bytes, secrets: Sequence[str]) -> bytes:
    if b"\0" not in data:
        text = _hidden_in_text(data.decode(errors="surrogateescape"), secrets)
        return text.encode(errors="surrogateescape")
    # A short value turns up in any large binary file by chance.
    for secret in (secret for secret in secrets if len(secret) >= MIN_SECRET_LENGTH):
        for encoding in paced(("utf-8", "utf-16-le", "utf-16-be")):
            data = data.replace(secret.encode(encoding), HIDDEN.encode(encoding))
    return data
