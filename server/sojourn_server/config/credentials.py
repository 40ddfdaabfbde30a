"""The credentials in request options. Everything else there is an option, and may be stored.

A credential is what comes from the environment or from a file. Loading puts an object in its
place, which no encoder takes for text, so it reaches only a request's body.
"""

import functools
import hashlib
import os
import re
import secrets
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from sojourn.text import HIDDEN, MIN_SECRET_LENGTH, without_credentials
from sojourn_server.config import faults, files, hosted
from sojourn_server.errors import StartupError

_MAX_FILE_BYTES = 8192
_MIN_KEY_LENGTH = 16
_SOURCES = frozenset({"secret_env", "secret_file"})
_KEY_OF_THIS_PROCESS = secrets.token_bytes()
_WORDS = re.compile(r"[a-z]{1,15}([-_.][a-z]{1,15})*")
_SECRET_FIELD = re.compile(
    r"(authorization|authentication|headers|password|secret|credentials?|connection.?string"
    r"|(api|access|account|private|secret|subscription).?key"
    r"|(^|(authorization|access|auth|api|bearer|refresh|security|session).?)token)$",
    re.IGNORECASE,
)


class Credential:
    def __init__(self, value: object, source: str = "", problem: str = "") -> None:
        self.value = value
        self.problem = problem
        """Why it has no value. That stops a server, but no command that only reads the config."""
        # One with no source is known by its value, under a key that is never stored.
        named, key = (source, b"") if source else (repr(value), _KEY_OF_THIS_PROCESS)
        self.tag = hashlib.blake2b(ascii(named).encode(), key=key, digest_size=8).hexdigest()
        """Tells it from others, and says nothing of its value."""

    def __repr__(self) -> str:
        return HIDDEN

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Credential) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(self.tag)


def credentials_in(value: Any) -> Iterator[Credential]:
    if isinstance(value, Credential):
        yield value
    elif isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from credentials_in(each)


def masked(options: Any) -> Any:
    """The options as they are recorded and shown."""
    return msgspec.to_builtins(options, enc_hook=repr)


def tagged(options: Any) -> Any:
    """The options as a turn stores them, with a tag for each credential."""
    data = msgspec.json.encode(options, enc_hook=lambda credential: HIDDEN + credential.tag)
    return msgspec.json.decode(data)


class Marker:
    """Finds the credentials in the request options of one config."""

    def __init__(self, known_keys: Iterable[str], path: Callable[[str], Path]) -> None:
        self._known_keys = known_keys
        self._path = path

    @functools.cached_property
    def _keys(self) -> list[str]:
        """A program or a template may have copied any variable into the config."""
        values = (value.strip() for value in os.environ.values())
        return [*self._known_keys, *(value for value in values if len(value) >= _MIN_KEY_LENGTH)]

    def marked(self, place: str, table: dict[str, Any], is_secret: bool = False) -> dict[str, Any]:
        marked = {
            key: self._marked(place, value, is_secret or bool(_SECRET_FIELD.search(str(key))))
            for key, value in table.items()
        }
        # Sessions store a hosted tool's name, so it must not depend on a node's environment.
        naming = () if is_secret else hosted.NAMING_FIELDS
        return marked | {key: table[key] for key in naming if hosted.is_plain(table.get(key))}

    def _marked(self, place: str, value: Any, is_secret: bool) -> Any:
        if isinstance(value, list | tuple):
            return [self._marked(place, each, is_secret) for each in value]
        if isinstance(value, dict):
            if _SOURCES.isdisjoint(value):
                return self.marked(place, value, is_secret)
            return self._named(place, value)
        if isinstance(value, bool) or not isinstance(value, str | int | float) or value == "":
            return value
        return Credential(value) if is_secret or self._holds_a_key(str(value)) else value

    def _holds_a_key(self, text: str) -> bool:
        """This also catches a key that was written into the file by mistake, if it is plain."""
        return len(text) >= MIN_SECRET_LENGTH and (
            any(key in text for key in self._keys)
            or HIDDEN in without_credentials(text, _keys_in_path(text))
        )

    def _named(self, place: str, table: dict[str, Any]) -> Credential | dict[str, Any]:
        (key, name), *others = table.items()
        if others or not (name and isinstance(name, str)):
            faults.report(f'{place}: write a credential as FIELD = {{ secret_env = "NAME" }}')
            return {}
        try:
            file = self._path(name) if key == "secret_file" else None
            return Credential(read_secret("secret", name, file), f"{key} {name}")
        except StartupError as error:
            return Credential("", f"{key} {name}", f"{place}: {error}")


def read_secret(kind: str, variable: str, path: Path | None) -> str:
    """For the keys KIND_env and KIND_file. Neither is quoted, since a secret may stand there."""
    if path is None:
        if not (secret := os.environ.get(variable, "").strip()):
            shown = variable if variable.isupper() else f"that {kind}_env names"
            raise StartupError(f"the variable {shown} is not set")
        return secret
    try:
        with files.noted(path).open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", "it is no path")
        raise StartupError(f"its {kind}_file cannot be read: {cause}") from None
    secret = data.decode("utf-8-sig", errors="replace").strip()
    if not secret or len(data) > _MAX_FILE_BYTES:
        raise StartupError(f"its {kind}_file must hold 1 to {_MAX_FILE_BYTES} bytes")
    return secret


def is_url(value: object) -> bool:
    return isinstance(value, str) and re.fullmatch(r"\w+://\S+", value) is not None


def _keys_in_path(text: str) -> list[str]:
    """The parts that could not be guessed. Some hosted MCP servers have no other credential."""
    path = re.split(r"[?#]", text)[0].split("/")[3:] if is_url(text) else []
    return [p for p in path if len(p) >= _MIN_KEY_LENGTH and not _WORDS.fullmatch(p)]
