"""What evidence from files and URLs shares: filling in a template, and reading the bytes."""

import hashlib
from collections.abc import Callable

from sojourn_server.config.bindings import Evidence, stays_inside
from sojourn_server.config.commands import INSTANCE, PLACEHOLDER, instance_name
from sojourn_server.core import files, schemas
from sojourn_server.core.workflows import placeholders
from sojourn_server.hooks import Assignment
from sojourn_server.providers.results import ProviderRefused, Trouble, Value
from sojourn_server.text import quoted

_MAX_FILLING_CHARACTERS = 2000


def fill(template: str, assignment: Assignment, escape: Callable[[str], str] = str) -> str:
    look_up = placeholders.among(assignment.input, assignment.inputs)

    def filling(field: str) -> str:
        value = look_up(field)
        if type(value) not in (str, int) or not 0 < len(str(value)) <= _MAX_FILLING_CHARACTERS:
            wanted = f"a whole number, or text of 1 to {_MAX_FILLING_CHARACTERS} characters"
            raise ProviderRefused(f"{{{field}}} must be {wanted}")
        return escape(str(value))

    return PLACEHOLDER.sub(lambda match: filling(match[1]), template)


def fill_path(template: str, assignment: Assignment) -> str:
    name = instance_name(assignment.context.tenant, assignment.context.session_id)
    if not stays_inside(path := fill(template.replace(INSTANCE, name), assignment)):
        raise outside(path)
    return path


def outside(path: str) -> ProviderRefused:
    return ProviderRefused(f"the path {quoted(path)} leads out of its folder")


def decode(data: bytes, source: str, charset: str | None = None) -> str:
    try:
        return files.decode(data, charset).replace("\r", "\n")
    except files.Unreadable as error:
        raise Trouble(f"{source} {error}") from None


def cited(section: Evidence, text: str, source: str, data: bytes) -> Value:
    try:
        value = schemas.parse(text) if section.format == "json" else text
    except ValueError as error:
        raise Trouble(f"{source} is not JSON: {error}") from None
    return Value(value, f"{source} sha256:{hashlib.sha256(data).hexdigest()}", section.immutable)
