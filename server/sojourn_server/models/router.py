"""Sends a prompt to the provider that its model names, or failing that to a fallback."""

import logging
from collections.abc import Iterable, Mapping
from typing import Protocol

from sojourn import v1 as pb
from sojourn_server.config.providers import Provider
from sojourn_server.core.context.prompt import Prompt
from sojourn_server.errors import Code, StartupError
from sojourn_server.models.demo import Demo
from sojourn_server.models.output import Output
from sojourn_server.models.prompt import ModelError, Rejected, Sink
from sojourn_server.models.windows import Windows

log = logging.getLogger(__name__)


class Backend(Protocol):
    """One provider. `model` is written "provider:model" throughout."""

    async def complete(self, prompt: Prompt, model: str, output: Output) -> pb.AssistantMessage: ...

    def render(self, prompt: Prompt, model: str) -> bytes: ...

    async def close(self) -> None: ...


class Models:
    def __init__(self, providers: Mapping[str, Provider]) -> None:
        self._providers = providers
        self._backends: dict[str, Backend] = {}
        self.windows = Windows(providers)

    def warm(self, provider_names: Iterable[str]) -> None:
        """Loads what these providers need, so that no turn waits for it. Raises StartupError."""
        for name in provider_names:
            try:
                self._backend(name)
            except ModelError as error:
                raise StartupError(f"providers.{name}: {error.message}") from None

    async def complete(self, prompt: Prompt, sink: Sink) -> pb.AssistantMessage:
        """Streams one reply into the sink. Cancelling closes the request at once."""
        output = Output(sink)
        try:
            return await self._ask(prompt, prompt.profile.model, output)
        except ModelError as error:
            # A bad request goes back to the caller to mend, because a fallback would only hide the
            # fault.
            if isinstance(error, Rejected) or error.code == Code.INVALID_ARGUMENT:
                raise
            failures = [error]
        for model in dict.fromkeys(prompt.fallback_models):
            if model != prompt.profile.model:
                log.warning("Falling back to %r after %s", model, failures[-1].reason)
                try:
                    return await self._ask(prompt, model, output)
                except ModelError as error:
                    failures.append(error)
        message = " Then the fallback ".join(failure.message for failure in failures)
        raise ModelError(failures[0].code, failures[0].reason, message)

    def render(self, prompt: Prompt) -> bytes:
        """Returns the body of the HTTP request that `complete` would send first."""
        model = prompt.profile.model
        return self._backend(model.partition(":")[0]).render(prompt, model)

    async def close(self) -> None:
        await self.windows.close()
        while self._backends:
            await self._backends.popitem()[1].close()

    async def _ask(self, prompt: Prompt, model: str, output: Output) -> pb.AssistantMessage:
        message = await self._backend(model.partition(":")[0]).complete(prompt, model, output)
        message.model = model
        await self.windows.after_reply(model, prompt)
        return message

    def _backend(self, name: str) -> Backend:
        if name not in self._backends:
            self._backends[name] = self._open(name)
        return self._backends[name]

    def _open(self, name: str) -> Backend:
        provider = self._providers.get(name)
        if provider is None:
            problem = f"There is no provider {name!r}: add it to the server's config."
            raise ModelError(Code.FAILED_PRECONDITION, "PROVIDER_NOT_FOUND", problem)
        if provider.api == "demo":
            return Demo()
        # The HTTP libraries are slow to import, and the demo does without them.
        from sojourn_server.models.remote import Remote

        return Remote(provider)
