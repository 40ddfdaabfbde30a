"""Refuses a place to ignore that nothing has, since a typo would otherwise ignore nothing."""

import contextlib
import difflib
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from sojourn import v1 as pb
from sojourn_server.core import schemas
from sojourn_server.core.policy import Policy
from sojourn_server.core.state import State
from sojourn_server.replay.errors import ReplayError
from sojourn_server.replay.matching import TYPED_ANSWER
from sojourn_server.replay.turns import Turn
from sojourn_server.text import quoted

_ANY = "."
"""It stands for the keys of an object whose schema leaves them open."""


def check(places: Iterable[str], policy: Policy, turns: Iterable[Turn]) -> None:
    """The config counts as well as the recordings, so that one list can serve many of them."""
    if not (places := list(places)) or policy.unlisted or policy.unoffered:
        return
    known: dict[str, set[str]] = defaultdict(set)
    for name, text in (*_configured(policy), *_recorded(turns)):
        keys = known[name]
        with contextlib.suppress(ValueError, RecursionError):
            keys.update(_keys(json.loads(text)))
    known[TYPED_ANSWER] = known[TYPED_ANSWER] or {_ANY}
    for place in places:
        name, *path = place.split(".")
        if name not in known:
            raise _unknown(place, "no tool of the config or the recordings is named", name, known)
        for key in () if _ANY in known[name] else path:
            if key not in known[name]:
                raise _unknown(place, f"{name} has nothing named", key, known[name])


def _unknown(place: str, problem: str, word: str, known: Iterable[str]) -> ReplayError:
    near = difflib.get_close_matches(word, known, 1)
    hint = f": did you mean {quoted(near[0])}?" if near else ""
    return ReplayError(f"cannot ignore {quoted(place)}: {problem} {quoted(word)}{hint}")


def _configured(policy: Policy) -> Iterator[tuple[str, str]]:
    for name, agent in policy.config.agents.items():
        spec = pb.AgentSpec(name=name, tools=pb.ToolNames(names=agent.tool_names))
        for tool, rule in policy.tools_of(State(agent=spec)).items():
            yield tool, rule.definition.parameters_json
        yield TYPED_ANSWER, schemas.as_json(agent.output_schema)


def _recorded(turns: Iterable[Turn]) -> Iterator[tuple[str, str]]:
    for turn in turns:
        yield from ((each.call.name, each.call.arguments_json) for each in turn.calls)
        yield TYPED_ANSWER, turn.queued.turn_queued.options.output_schema_json
        yield TYPED_ANSWER, turn.result.output_json if turn.result else ""
        for tool in turn.settings.chosen.client_tools if turn.settings else ():
            yield tool.name, tool.parameters_json


def _keys(value: Any) -> Iterator[str]:
    """Every key of a value or a schema, at any depth."""
    if isinstance(value, dict):
        is_bare = value.get("type") == "object" and "properties" not in value
        yield from [_ANY] if is_bare or value.get("additionalProperties") else value
        value = list(value.values())
    for each in value if isinstance(value, list) else ():
        yield from _keys(each)
