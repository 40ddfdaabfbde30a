"""Pairs the calls of a replayed turn with those of the recorded one."""

import contextlib
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from sojourn import v1 as pb
from sojourn_server.config.fields import ASK_USER_NAME
from sojourn_server.core import schemas
from sojourn_server.core.calls.arguments import as_given
from sojourn_server.replay.errors import ReplayError
from sojourn_server.replay.turns import Call
from sojourn_server.text import quoted

TYPED_ANSWER = "output"
"""The name that stands for a typed answer among the places to ignore."""
_WORDING = ("handoff.reason", ASK_USER_NAME)
"""These are words for a person, as a reply's text is, and no model repeats them exactly."""


class Ignored:
    """The places in calls' arguments and in typed answers that may differ."""

    def __init__(self, places: Iterable[str]) -> None:
        self._paths: dict[str, list[list[str]]] = defaultdict(list)
        for place in (*_WORDING, *places):
            name, *path = place.split(".")
            if not (name and all(path)):
                raise ReplayError(f"cannot ignore {quoted(place)}: write TOOL or TOOL.ARGUMENT")
            self._paths[name].append(path)

    def mark(self, name: str, text: str) -> str:
        """A digest of JSON, which neither its spelling nor an ignored place changes."""
        paths = self._paths.get(name, [])
        if [] in paths:
            text = ""
        elif paths:
            with contextlib.suppress(ValueError, RecursionError):
                value = json.loads(text)
                for path in paths:
                    _remove(value, path)
                text = json.dumps(value)
        return schemas.fingerprint(pb.ToolCall(name=name, arguments_json=text))


def _remove(value: Any, path: Sequence[str]) -> None:
    if isinstance(value, list):
        for item in value:
            _remove(item, path)
    elif isinstance(value, dict) and len(path) == 1:
        value.pop(path[0], None)
    elif isinstance(value, dict):
        _remove(value.get(path[0]), path[1:])


class Matcher:
    """Each recorded call answers one replayed call, and equal ones do so in their order."""

    def __init__(self, recorded: Sequence[Call], ignored: Ignored) -> None:
        self._ignored = ignored
        self._left = {call: self._marks(call.call) for call in recorded}
        self._taken: dict[str, Call | None] = {}

    @property
    def left(self) -> list[Call]:
        return list(self._left)

    def take(self, call: pb.ToolCall) -> Call | None:
        """The same replayed call always gets the same answer."""
        if call.id not in self._taken:
            whole, given, exactly = self._marks(call)
            fitting = [c for c, marks in self._left.items() if whole in marks or given in marks]
            best = [c for c in fitting if exactly in self._left[c]] or fitting
            self._taken[call.id] = found = best[0] if best else None
            if found:
                del self._left[found]
        return self._taken[call.id]

    def _marks(self, call: pb.ToolCall) -> tuple[str, str, str]:
        """With its defaults a call may be spelled out, and without them a tool may gain one."""
        whole = self._ignored.mark(call.name, call.arguments_json)
        given = self._ignored.mark(call.name, as_given(call).arguments_json)
        return whole, given, schemas.fingerprint(call)
