"""Puts a call's arguments together from the pieces that servers send, repeats and all."""

import json
import re
from collections.abc import Mapping

from sojourn_server.core.schemas import has_too_many_values
from sojourn_server.models.content import json_object
from sojourn_server.slices import pause
from sojourn_server.text import valid

_DECODER = json.JSONDecoder()
_FILLER = re.compile(r"(?:\s|null)*")
_STRING = re.compile(r'("(?:[^"\\]|\\.)*+")(\s*:)?')


def assembled(pieces: list[str]) -> list[str]:
    """Returns the arguments of each call in the pieces. Broken ones are left as they came."""
    text = valid("".join(pieces))
    if json_object(text) is not None or has_too_many_values(text):
        return [text]
    if (objects := _glued(text)) is not None:
        return objects or ["{}"]
    # Some servers send all that they have so far in each piece, or once more in the last.
    last = valid(pieces[-1])
    repeats = len(pieces) > 1 and last.startswith((pieces[-2], "".join(pieces[:-1])))
    return [last if repeats and json_object(last) is not None else text]


def _glued(text: str) -> list[str] | None:
    """Splits a run of objects. An empty one is a placeholder, and an equal one is a repeat."""
    found: dict[str, str] = {}
    end = 0
    while (filler := _FILLER.match(text, end)) and (start := filler.end()) < len(text):
        pause()
        try:
            value, end = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError):
            return None
        if not isinstance(value, dict):
            return None
        if value:
            found.setdefault(json.dumps(value, sort_keys=True), text[start:end])
    return list(found.values())


def renamed(arguments: str, names: Mapping[str, str]) -> str:
    """Renames keys at every depth. It works on the text, so that numbers keep their digits."""

    def rename(string: re.Match[str]) -> str:
        pause()
        name = string[2] and names.get(json.loads(string[1]))
        return json.dumps(name, ensure_ascii=False) + string[2] if name else string[0]

    if not names or json_object(arguments) is None:
        return arguments
    return _STRING.sub(rename, arguments)
