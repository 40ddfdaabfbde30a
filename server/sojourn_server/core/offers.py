"""Remembers the tools and the instructions that sessions have, by all that they depend on.

Working them out visits every tool and copies every text, and nearly every round would do it again.
"""

import sys
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence

from sojourn import v1 as pb
from sojourn_server.caches import Cache
from sojourn_server.core.context.standing import COPIES, Instructions, ToolList
from sojourn_server.core.shapes import Shape
from sojourn_server.core.state import State
from sojourn_server.core.tool_rule import ToolRule

_RULE_BYTES = 256
_SAMPLES = 128


class Offers:
    """It lasts as long as one config does. A shape in each key stands for that config's tools."""

    def __init__(self) -> None:
        self._rules = Cache[Mapping[str, ToolRule]]()
        self._tools = Cache[ToolList]()
        self._texts = Cache[tuple[bytes, str]]()
        self._instructions = Cache[Instructions]()

    def rules(
        self, shape: Shape, state: State, find: Callable[[State], Mapping[str, ToolRule]]
    ) -> Mapping[str, ToolRule]:
        key, size = _tools_key(shape, state)
        if (rules := self._rules.get(key)) is None:
            rules = find(state)
            self._rules.keep(key, rules, 2 * size + _RULE_BYTES * len(rules))
        return rules

    def tools(
        self,
        shape: Shape,
        state: State,
        options: pb.TurnOptions,
        find: Callable[[State, pb.TurnOptions], ToolList],
    ) -> ToolList:
        key, size = _tools_key(shape, state)
        if options.deny_tools or options.HasField("allow_tools"):
            allowed = options.allow_tools if options.HasField("allow_tools") else None
            choice = pb.TurnOptions(allow_tools=allowed, deny_tools=options.deny_tools)
            key, size = (key, choice.SerializeToString()), size + choice.ByteSize()
        if (tools := self._tools.get(key)) is None:
            tools = find(state, options)
            self._tools.keep(key, tools, size + COPIES * (tools.size + _RULE_BYTES * len(tools)))
        return tools

    def instructions(self, spec: pb.AgentSpec, more: Sequence[str]) -> Instructions:
        """The spec's instructions, and then more texts, which come from the config."""
        # Comparing bytes is far cheaper than decoding or hashing them, so the key has only a few.
        given = spec.SerializeToString()
        key = len(given), given[:: len(given) // _SAMPLES + 1], given[-_SAMPLES:], *more
        if (found := self._texts.get(key)) is None or found[0] != given:
            text = "\n\n".join(filter(None, (spec.instructions, *more)))
            found = self._texts.keep(key, (given, text), len(given) + sys.getsizeof(text))
        text = found[1]
        known = self._instructions.get(text)
        return known or self._instructions.keep(
            text, Instructions(text), COPIES * sys.getsizeof(text)
        )


def can_stop_loop(state: State) -> bool:
    loop = state.loops.get(state.active.loop) if state.active else None
    return bool(loop and loop.spec.agent_can_stop)


def _tools_key(shape: Shape, state: State) -> tuple[Hashable, int]:
    """All that a session's tools depend on, and how many bytes that takes."""
    spec, taken = state.agent, state.restrictions
    given = [spec.tools.SerializeToString(), b""]
    if taken.removed_tools or taken.section_tools:
        # The rest of the restrictions can differ for each session, as the ids of budgets do.
        of_tools = pb.Restrictions(removed_tools=taken.removed_tools)
        of_tools.section_tools.MergeFrom(taken.section_tools)
        given[1] = of_tools.SerializeToString(deterministic=True)
    if spec.client_tools:
        given += [tool.SerializeToString() for tool in spec.client_tools]
    # A shape can hold long texts, which the cache does not count and so must not keep alive.
    key = weakref.ref(shape), state.context.has_large_result, can_stop_loop(state), *given
    return key, sum(map(len, given))
