"""Sends a prompt to the provider that its model names, or failing that to a fallback."""

from collections.abc import Iterable, Mapping
from typing import Protocol, TypeVar

from sojourn import v1 as pb
from sojourn_server.config import Agent, provider_of
from sojourn_server.config.prices import Price
from sojourn_server.config.providers import Provider
from sojourn_server.core.context.prompt import Prompt
from sojourn_server.core.sent import Sent
from sojourn_server.errors import Code, Outage, StartupError, forget_frames
from sojourn_server.heirlooms import Heirlooms
from sojourn_server.models.demo import Demo
from sojourn_server.models.output import Output
from sojourn_server.models.prices import Prices
from sojourn_server.models.prompt import ModelError, PolicyStop, Rejected, Sink, Unseen
from sojourn_server.models.truncation import TruncationCheck
from sojourn_server.models.windows import Windows

_T = TypeVar("_T")


class Backend(Protocol):
    """One provider. `model` is written "provider:model" throughout."""

    async def complete(
        self, prompt: Prompt, model: str, output: Output, *, has_fallback: bool
    ) -> pb.AssistantMessage: ...

    async def accepts(
        self, prompt: Prompt, model: str, refusal: ModelError | None, *, brief: bool
    ) -> bool: ...

    def render(self, prompt: Prompt, model: str) -> bytes: ...

    def first_request(self, prompt: Prompt) -> Sent | None: ...

    def refused_tools(self, prompt: Prompt, model: str) -> list[str]: ...

    async def close(self) -> None: ...


class Models:
    def __init__(
        self,
        providers: Mapping[str, Provider],
        prices: Mapping[str, Price] | None = None,
        earlier: "Models | None" = None,
    ) -> None:
        """A provider that is as in `earlier` keeps its connections and all that is known of it."""
        self._providers = providers
        self.prices = Prices(providers, prices or {})
        self.backends: Heirlooms[Backend] = Heirlooms(
            providers, earlier.backends if earlier else None
        )
        self.windows = Windows(providers)
        self.truncation = TruncationCheck(providers, self.windows.known, self._probe)
        if earlier:
            self.windows.known |= self._inherited(earlier.windows.known)
            self.truncation.known |= self._inherited(earlier.truncation.known)

    def _inherited(self, by_model: dict[str, _T]) -> dict[str, _T]:
        # This runs on a thread, while the loop may add to the original.
        kept = self.backends.inherited
        return {
            model: each for model, each in by_model.copy().items() if provider_of(model) in kept
        }

    async def start(self, agents: Mapping[str, Agent]) -> None:
        self.backends.own()
        await self.windows.start(agents)

    def warm(self, provider_names: Iterable[str]) -> None:
        """Loads what these providers need, so that no turn waits for it. Raises StartupError."""
        for name in provider_names:
            try:
                self._backend(name)
            except ModelError as error:
                raise StartupError(f"providers.{name}: {error.message}") from None

    async def complete(self, prompt: Prompt, sink: Sink) -> pb.AssistantMessage:
        """Streams one reply into the sink. Cancelling closes the request at once."""
        output, failures = Output(sink), list[ModelError]()
        models = list(dict.fromkeys([prompt.profile.model, *prompt.fallback_models]))
        for model in models:
            try:
                return await self._ask(prompt, model, output, more=model != models[-1])
            except Rejected as error:
                forget_frames(error)
                # The caller mends the conversation, unless the first model is only down for now.
                if isinstance(error, PolicyStop) or not any(each.outage for each in failures):
                    raise
                failures.append(error)
            except ModelError as error:
                forget_frames(error)
                failures.append(error)
        raise _combined(failures)

    async def _ask(
        self, prompt: Prompt, model: str, output: Output, *, more: bool
    ) -> pb.AssistantMessage:
        backend = self._backend(provider_of(model))
        message = await backend.complete(prompt, model, output, has_fallback=more)
        message.model = model
        await self.windows.after_reply(model, prompt)
        try:
            await self.truncation.check(prompt, message)
        except ModelError:
            output.restart()
            raise
        return message

    async def _probe(self, prompt: Prompt) -> pb.AssistantMessage:
        backend = self._backend(provider_of(model := prompt.profile.model))
        return await backend.complete(prompt, model, Output(Unseen()), has_fallback=False)

    async def accepts(
        self,
        prompt: Prompt,
        model: str,
        refusal: ModelError | None,
        *,
        brief: bool = True,
    ) -> bool:
        """Whether the model takes this request. A failure like `refusal` counts as a no."""
        backend = self._backend(provider_of(model))
        return await backend.accepts(prompt, model, refusal, brief=brief)

    def refused_tools(self, prompt: Prompt) -> list[str]:
        """Names the prompt's tools that are left out, because its model has refused them."""
        model = prompt.profile.model
        return self._backend(provider_of(model)).refused_tools(prompt, model)

    def render(self, prompt: Prompt) -> bytes:
        """Returns the body of the HTTP request that `complete` would send first."""
        model = prompt.profile.model
        return self._backend(provider_of(model)).render(prompt, model)

    def first_request(self, prompt: Prompt) -> Sent | None:
        """The record of the request that `complete` would send first, if it would send any."""
        try:
            backend = self._backend(provider_of(prompt.profile.model))
        except ModelError:
            return None
        return backend.first_request(prompt)

    async def close(self) -> None:
        await self.windows.close()
        for backend in self.backends.disown():
            await backend.close()

    def _backend(self, name: str) -> Backend:
        provider = self._providers.get(name)
        if provider is None:
            problem = f"There is no provider {name!r}: add it to the server's config."
            raise ModelError(Code.FAILED_PRECONDITION, "PROVIDER_NOT_FOUND", problem)
        return self.backends.get(name, lambda: _open(provider))


def _open(provider: Provider) -> Backend:
    if provider.api == "demo":
        return Demo()
    # The HTTP libraries are slow to import, and the demo does without them.
    from sojourn_server.models.remote import Remote

    return Remote(provider)


def _combined(failures: list[ModelError]) -> ModelError:
    """The first model's failure leads. If any of them is an outage, the call is worth a wait."""
    if len(failures) == 1:
        return failures[0]
    message = " Then the fallback ".join(failure.message for failure in failures)
    combined = ModelError(failures[0].code, failures[0].reason, message)
    combined.request_id = failures[0].request_id
    if outages := [failure for failure in failures if failure.outage]:
        combined.outage = min(outages, key=lambda each: each.outage is Outage.NEVER_REACHED).outage
        combined.retry_delay = min(failure.retry_delay for failure in outages)
    return combined
