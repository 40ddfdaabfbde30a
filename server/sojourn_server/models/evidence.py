"""Finds out by experiment why a provider refuses a request, whatever words it uses.

Providers word their errors in endless ways, so patterns are only a fast path. Here the request is
sent again with a trivial conversation. If that is refused too, the conversation is not the cause.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Hashable, Sequence
from dataclasses import replace
from typing import Self, TypeVar

from sojourn import v1 as pb
from sojourn_server.core.context.messages import filler, text_of
from sojourn_server.core.context.prompt import Entry, Prompt

PROBE = "Say OK."
# Some providers refuse a lower output limit.
PROBE_TOKENS = 16
MAX_PROBES = 40
"""The most probes that one search for a culprit may send."""
SHARED_SECONDS = 10.0
_REMEMBERED_SECONDS = 3600
# True stands for a request that should pass, and False for the one that should be refused. The runs
# differ in length, so that a balancer with one bad server cannot keep in time with them.
_TRIALS = tuple(mark == "+" for mark in "-++--+++---")
_MORE_TRIALS = tuple(mark == "+" for mark in "++++----+++++-----")
_MAX_REMEMBERED = 1024
_MAX_FAILING = 100_000
_PLAIN_TOOL = pb.ToolDefinition(name="nothing", description="Does nothing.", parameters_json="{}")
_T = TypeVar("_T")
log = logging.getLogger(__name__)

Accepts = Callable[[Prompt, str], Awaitable[bool]]


class Search:
    """Halves a refused list until it finds the items that are refused on their own."""

    def __init__(self, accepts: Callable[[Sequence[_T]], Awaitable[bool]]) -> None:
        self._accepts: Callable[..., Awaitable[bool]] = accepts
        self._probes = 0

    async def culprits(self, refused: Sequence[_T]) -> list[_T]:
        """Gives none where it is their number that is refused, or the probes run out."""
        if len(refused) <= 1:
            return list(refused)
        found: list[_T] = []
        middle = len(refused) // 2
        for half in (refused[middle:], refused[:middle]):
            self._probes += 1
            if self._probes > MAX_PROBES:
                return []
            if not await self._accepts(half):
                if not (more := await self.culprits(half)):
                    return []
                found = more + found
        return found


class Evidence:
    def __init__(self, accepts: Accepts) -> None:
        self._accepts = accepts
        # Sessions that meet one fault at one time share a probe, and for a while its result.
        self._shared: dict[Hashable, tuple[float, asyncio.Task[bool]]] = {}
        self._left_out: dict[tuple[str, int], float] = {}
        self._failing_since: dict[Hashable, float] = {}
        self._erratic_until = self._served_at = 0.0

    def inherit(self, earlier: Self) -> None:
        self._left_out, self._failing_since = dict(earlier._left_out), dict(earlier._failing_since)
        self._erratic_until = earlier._erratic_until

    @property
    def trials(self) -> Sequence[bool]:
        """The outcomes that must come in a row, before chance is ruled out as their cause."""
        return _TRIALS + _MORE_TRIALS if time.monotonic() < self._erratic_until else _TRIALS

    def note_erratic(self) -> None:
        """The provider has taken a request that it had refused, so its refusals prove less."""
        self._erratic_until = time.monotonic() + _REMEMBERED_SECONDS

    def note_failing(self, prompt: Prompt) -> float:
        """Gives the seconds for which this conversation has failed while the model worked."""
        if len(self._failing_since) > _MAX_FAILING:
            self._failing_since.clear()
        now = time.monotonic()
        return now - self._failing_since.setdefault(_conversation_of(prompt), now)

    def note_served(self, prompt: Prompt) -> None:
        self._served_at = time.monotonic()
        if self._failing_since:
            self._failing_since.pop(_conversation_of(prompt), None)

    def without_refused_tools(self, prompt: Prompt, model: str) -> Prompt:
        if not self._left_out:
            return prompt
        now = time.monotonic()
        tools = [tool for tool in prompt.tools if self._left_out.get(_key(model, tool), 0) < now]
        return prompt if len(tools) == len(prompt.tools) else replace(prompt, tools=tools)

    async def blames_conversation(self, prompt: Prompt, model: str) -> bool:
        """Whether the request works but for its conversation, once refused tools are left out."""
        trivial = trivial_of(prompt)
        bare = replace(trivial, instructions="", tools=())
        if not await self.share(setup_of(bare, model), lambda: self._accepts(bare, model)):
            return False
        if not (prompt.instructions or prompt.tools):
            return True
        setup = setup_of(prompt, model)
        return await self.share(setup, lambda: self._works_with_tools(trivial, model))

    async def _works_with_tools(self, trivial: Prompt, model: str) -> bool:
        if await self._accepts(trivial, model):
            return True
        (profile := pb.Profile()).CopyFrom(trivial.profile)
        profile.ClearField("tool_choice")

        async def accepts(tools: Sequence[pb.ToolDefinition]) -> bool:
            return await self._accepts(replace(trivial, profile=profile, tools=tools), model)

        # No tool is to blame where the model takes none, or where a forced choice is refused.
        if not trivial.tools or not await accepts([_PLAIN_TOOL]) or await accepts(trivial.tools):
            return False
        refused = await Search(accepts).culprits(trivial.tools)
        if not refused:
            return False
        others = [tool for tool in trivial.tools if tool not in refused]
        for passes in self.trials:
            if await accepts(others if passes else refused) != passes:
                self.note_erratic()
                return False
        if len(self._left_out) > _MAX_REMEMBERED:
            self._left_out.clear()
        for tool in refused:
            log.warning("the model %r refuses the tool %r, so it is left out", model, tool.name)
            self._left_out[_key(model, tool)] = time.monotonic() + _REMEMBERED_SECONDS
        return True

    async def share(
        self, key: Hashable, probe: Callable[[], Awaitable[bool]], seconds: float = SHARED_SECONDS
    ) -> bool:
        now = time.monotonic()
        began, task = self._shared.get(key, (0, None))
        if task is None or (task.done() and (now - began > seconds or self._is_void(began, task))):
            if len(self._shared) > _MAX_REMEMBERED:
                self._shared.clear()
            task = asyncio.ensure_future(probe())
            # If every caller is cancelled, nobody else would take the task's exception.
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
            self._shared[key] = now, task
        return await asyncio.shield(task)

    def _is_void(self, began: float, task: asyncio.Task[bool]) -> bool:
        """A refusal says nothing once the account has served a request since."""
        return bool(task.exception()) or (not task.result() and began < self._served_at)

    def close(self) -> None:
        for _, task in self._shared.values():
            task.cancel()


def trivial_of(prompt: Prompt) -> Prompt:
    return replace(prompt, entries=[Entry(pb.Input(text=PROBE))], output_schema_json="")


def filled_of(prompt: Prompt) -> Prompt:
    """As large a request, with nothing in it that could be refused."""
    entries = [
        *(Entry(filler(entry.message)) for entry in prompt.entries),
        *trivial_of(prompt).entries,
    ]
    return replace(prompt, entries=entries, output_schema_json="", is_probe=True)


def _conversation_of(prompt: Prompt) -> Hashable:
    return prompt.cache_key or hash(tuple(text_of(entry.message) for entry in prompt.entries))


def setup_of(prompt: Prompt, model: str) -> Hashable:
    """Stands for all of a request but its conversation."""
    tools = tuple(_key(model, tool) for tool in prompt.tools)
    settings = prompt.profile.SerializeToString(), prompt.instructions, tools, prompt.hosted_tools
    return model, prompt.agent, hash(settings)


def _key(model: str, tool: pb.ToolDefinition) -> tuple[str, int]:
    """Any part of a tool may be what is refused, and another caller's may differ only in that."""
    return model, hash((tool.name, tool.description, tool.parameters_json))
