"""Builds the request for a turn's next model call."""

import dataclasses
from collections.abc import Sequence

from sojourn import v1 as pb
from sojourn_server.core.context import text_of
from sojourn_server.core.policy import output_schema
from sojourn_server.core.state import State
from sojourn_server.errors import Code, Fault
from sojourn_server.models import Entry, Prompt
from sojourn_server.runtime.effects.scene import HOOK_TIMEOUT, Scene
from sojourn_server.text import valid
from sojourn_server.tools import Context, FunctionFailed, UserFunction
from sojourn_server.tools.results import as_json

MAX_PROVIDED_CHARS = 1_000_000


class PromptPlan:
    """All that the prompt needs of the state, copied. `build` does the I/O."""

    def __init__(
        self, scene: Scene, state: State, options: pb.TurnOptions, pending: Sequence[int] = ()
    ) -> None:
        services = scene.services
        self._scene = scene
        self._spec = state.agent
        self._options = options
        self._agent = services.config.agents[state.agent.name]
        self.code = services.agents[state.agent.name]
        hooked = self.code.context or self.code.output_guards
        self.context = scene.context(state, options) if hooked else None
        self._seqs = [*state.context.seqs, *pending]
        self._shortened = frozenset(state.context.shortened)
        self._files_from = state.context.files_from.get(state.model, 0)
        self._newest_message = [
            seq for seq in (state.active and state.active.newest_message, *pending) if seq
        ][-1:]
        self._tools = services.policy().offered(state, options)
        self._schema = output_schema(state, options)
        self._first_call = not (state.active and state.active.replies)

    @property
    def opening(self) -> object:
        """After `build`: with this the same, one request's history is the start of the next's."""
        return self._seqs[:1], self._scene.history.left_out

    async def build(self, *more: Entry) -> Prompt:
        sources = [name for name in self._agent.tools if name in self._spec.tools.names]
        if fault := self._scene.services.toolbox.missing(sources):
            raise fault
        entries = await self._scene.history.entries(self._seqs, self._shortened, self._files_from)
        entries += more
        return Prompt(
            self._profile(),
            await self._instructions(more),
            entries,
            self._tools,
            self._schema,
            cache_key=str(self._scene.ref.key),
            fallback_models=self._agent.fallback_models,
        )

    def _profile(self) -> pb.Profile:
        profile = pb.Profile()
        profile.CopyFrom(self._spec.profile)
        profile.MergeFrom(self._options.profile)
        choice = profile.tool_choice
        if choice in ("", "auto", "none"):
            return profile
        offered = [tool.name for tool in self._tools]
        if not self._first_call:
            profile.tool_choice = ""
        elif not (offered if choice == "required" else choice in offered):
            message = f"tool_choice is {choice!r}, but this turn has no such tool"
            raise Fault(Code.INVALID_ARGUMENT, "INVALID_ARGUMENT", message)
        return profile

    async def _instructions(self, more: Sequence[Entry]) -> str:
        """From the most stable part to the least, so that a provider's cache holds longest."""
        skills = self.code.skills
        parts = [self._spec.instructions, skills.catalogue() if skills else ""]
        parts += [skills[name].body for name in self._options.skills if name in skills]
        parts.append(self._options.extra_instructions)
        if self._schema:
            parts.append(
                f"Give your final answer as JSON alone, fitting this schema: {self._schema}"
            )
        if self.code.context and self.context:
            newest = more or await self._scene.history.entries(self._newest_message)
            context = dataclasses.replace(
                self.context, input="".join(text_of(e.message) for e in newest)
            )
            parts += [await _provided(provider, context) for provider in self.code.context]
        return "\n\n".join(filter(None, parts))


async def _provided(provider: UserFunction, context: Context) -> str:
    try:
        value = await provider(context=context, timeout=HOOK_TIMEOUT)
        text = "" if value is None else valid(value if isinstance(value, str) else as_json(value))
        if len(text) > MAX_PROVIDED_CHARS:
            raise FunctionFailed(f"it returned more than {MAX_PROVIDED_CHARS} characters")
    except FunctionFailed as error:
        message = f"the context provider {provider.name} failed: {error}"
        raise Fault(Code.ABORTED, "CONTEXT_PROVIDER_FAILED", message) from None
    return text
