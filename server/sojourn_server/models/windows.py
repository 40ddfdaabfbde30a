"""Finds the context windows that the config does not state."""

import asyncio
import contextlib
import math
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

import msgspec

from sojourn_server.config import Agent, provider_of
from sojourn_server.config.providers import Provider
from sojourn_server.core.context.prompt import Prompt
from sojourn_server.hooks import Context
from sojourn_server.models import catalogue
from sojourn_server.models.prompt import ModelError

if TYPE_CHECKING:
    from sojourn_server.models.endpoint import Endpoint

MAX_MODELS = 10_000
# A local server can be restarted with another window.
ASK_EVERY_SECONDS = 60
# This is Ollama's smallest default window, beyond which it silently drops input.
OLLAMA_WINDOW = 4096


class _Running(msgspec.Struct):
    name: str = ""
    context_length: int = 0


class _Slot(msgspec.Struct):
    n_ctx: int = 0


class _Report(msgspec.Struct):
    """Ollama's /api/ps has the first field, and llama.cpp's /props the second."""

    models: tuple[_Running, ...] = ()
    default_generation_settings: _Slot = msgspec.field(default_factory=_Slot)


class Windows:
    def __init__(self, providers: Mapping[str, Provider]) -> None:
        self._providers = {
            name: provider
            for name, provider in providers.items()
            if not provider.context_window
            and (provider.vendor or provider.base_url.startswith("https:"))
        }
        self.known = {n: OLLAMA_WINDOW for n, p in self._providers.items() if p.vendor == "ollama"}
        """In tokens, by model. A provider's bare name stands for its models that are not listed."""
        self._agents: dict[str, Agent] = {}
        self._due: dict[str, float] = {}
        self._endpoints: dict[str, Endpoint] = {}

    async def start(self, agents: Mapping[str, Agent]) -> None:
        """A long session would be compacted for nothing if it woke before its window was known."""
        self._agents = {name: agent for name, agent in agents.items() if not agent.context_window}
        models = {agent.model for agent in self._agents.values()}
        models |= {f"{name}:" for agent in self._agents.values() for name in agent.providers}
        await asyncio.gather(*(self.learn(model, None) for model in models))

    async def after_reply(self, model: str, prompt: Prompt) -> None:
        """Clients can choose other models, and Ollama knows a window only for a loaded model."""
        if prompt.agent not in self._agents or provider_of(model) not in self._providers:
            return
        now = time.monotonic()
        if now >= self._due.get(model, 0 if len(self._due) < MAX_MODELS else math.inf):
            local = self._providers[provider_of(model)].vendor in catalogue.LOCAL_VENDORS
            self._due[model] = now + ASK_EVERY_SECONDS if local else math.inf
            await self.learn(model, prompt.context)

    async def learn(self, model: str, context: Context | None) -> None:
        name, _, bare = model.partition(":")
        if (provider := self._providers.get(name)) is None:
            return
        if provider.vendor in catalogue.LOCAL_VENDORS:
            found = await self._ask(name, provider, context)
        else:
            found = await asyncio.to_thread(catalogue.windows, provider, bare)
        for each, size in found.items():
            if size > 0:
                self.known[f"{name}:{each}" if each else name] = size

    async def close(self) -> None:
        while self._endpoints:
            await self._endpoints.popitem()[1].close()

    async def _ask(self, name: str, provider: Provider, context: Context | None) -> dict[str, int]:
        from sojourn_server.models.endpoint import Endpoint
        from sojourn_server.models.remote import DIALECTS

        # A server that does not say leaves the window as it was assumed.
        with contextlib.suppress(ModelError, msgspec.DecodeError, UnicodeError):
            if name not in self._endpoints:
                self._endpoints[name] = Endpoint(provider, DIALECTS[provider.api])
            path = "/api/ps" if provider.vendor == "ollama" else "/props"
            said = await self._endpoints[name].inquire(path, context)
            report = msgspec.json.decode(said, type=_Report)
            if provider.vendor == "llama-cpp":
                return {"": report.default_generation_settings.n_ctx}
            running = {each.name: each.context_length for each in report.models}
            return running | {tag.removesuffix(":latest"): size for tag, size in running.items()}
        return {}
