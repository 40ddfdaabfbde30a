"""Turns msgspec's complaints into words that say what to write instead."""

import difflib
import re
import typing
from collections.abc import Collection

import msgspec

from sojourn.durations import FORMS
from sojourn_server.config.durations import names_duration
from sojourn_server.config.settings import Config


def explain(error: msgspec.ValidationError, section: type[msgspec.Struct]) -> str:
    problem = str(error).replace("`$.", "`").replace("Object missing required field", "missing key")
    if unknown := re.fullmatch(r"Object contains unknown field `(.*?)`( - at .*)?", problem):
        key, deeper = unknown.groups()
        return f"unknown key `{key}`{deeper or _hint(key, section)}"
    if wrong := re.fullmatch(r"Invalid enum value (.*) - at `(\w+)(\[\d+\])?`", problem):
        choices = ", ".join(
            f'"{word}"' for word in _words(typing.get_type_hints(section)[wrong[2]])
        )
        return f"`{wrong[2]}` takes {choices}, not {wrong[1]}"
    mistyped = re.fullmatch(r"Expected `.*`, got `.*` - at `(.*)`", problem)
    if mistyped and names_duration(section, mistyped[1]):
        return f"`{mistyped[1]}` must be a duration such as {FORMS}"
    return problem


def _hint(key: str, section: type[msgspec.Struct]) -> str:
    if section is Config and key == "model":
        return ": it goes in [agents.default]"
    if key in Config.__struct_fields__:
        return ": it goes above the first [section]"
    close = difflib.get_close_matches(key.lower(), section.__struct_fields__, 1)
    return f": did you mean `{close[0]}`?" if close else ""


def nearest(name: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(name, known, 1)
    return f" (the nearest is {close[0]!r})" if close else ""


def _words(hint: object) -> list[str]:
    """Returns the literal values that a type allows."""
    return (
        [hint] if isinstance(hint, str) else [w for a in typing.get_args(hint) for w in _words(a)]
    )
