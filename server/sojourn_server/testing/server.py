"""A real server in this process, with a temporary store and a scripted model."""

import contextlib
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from sojourn_server.config import Source, load
from sojourn_server.testing.clock import Clock
from sojourn_server.testing.model import ScriptedModel
from sojourn_server.testing.script import Script

if TYPE_CHECKING:
    from sojourn_server.server import Server


class ScriptedServer:
    """A server to enter with `with` or `async with`. Connect a client to its `address`.

    `config` and `overrides` are as for Server, but no sojourn.toml is read unless it is named.
    An agent that names no model uses "scripted:model" in the dialect `api`.
    Every other provider of the config is pointed at the script too, and needs no key.
    With a `clock`, the server's time stands still until the test moves it.

    To see a restart, give two servers in turn the same `store` and the same ScriptedModel.
    """

    address: str
    model: ScriptedModel
    server: "Server"

    def __init__(
        self,
        script: Script | ScriptedModel | None = None,
        config: Source | None = None,
        *,
        api: str = "openai-chat",
        clock: Clock | None = None,
        **overrides: Any,
    ) -> None:
        self._script = script
        self._config = config or {}
        self._api = api
        self._clock = clock
        self._overrides = overrides

    @property
    def http_address(self) -> str | None:
        """Where the config has `http`, the server takes a free port in its place."""
        return self.server.http_address

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            self.address = stack.enter_context(self._build(stack)).address
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    async def __aenter__(self) -> Self:
        async with contextlib.AsyncExitStack() as stack:
            self.address = (await stack.enter_async_context(self._build(stack))).address
            self._async_stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._async_stack.aclose()

    def _build(self, stack: contextlib.ExitStack | contextlib.AsyncExitStack) -> "Server":
        # This is imported late, so that a test of the model alone need not load gRPC.
        from sojourn_server.server import Server
        from sojourn_server.testing.timed_server import TimedServer

        script = self._script
        self.model = (
            script
            if isinstance(script, ScriptedModel)
            else stack.enter_context(ScriptedModel(script))
        )
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="sojourn-"))
        settings: dict[str, Any] = {
            "listen": "127.0.0.1:0",
            "store": str(Path(folder, "sojourn.db")),
            "shutdown_grace": 0,
            # A test of the real config must not notify the real receivers.
            "send_webhooks": "webhooks" in self._overrides,
            **self._overrides,
        }
        given = settings.get("providers", {})
        scripted = self.model.provider(self._api) | given.get("scripted", {})
        providers = settings["providers"] = {**given, "scripted": scripted}
        config = load(self._config, **settings)
        if config.http:
            settings.setdefault("http", "127.0.0.1:0")
        if "default" not in config.agents:
            # The key `model` would add a default agent, which the real server does not have.
            agents = settings["agents"] = dict(settings.get("agents", {}))
            for name in (name for name, a in config.agents.items() if a.has_no_model):
                agents[name] = {"model": "scripted:model", **agents.get(name, {})}
        elif config.agents["default"].has_no_model:
            settings.setdefault("model", "scripted:model")
        for name, provider in config.providers.items():
            if provider.api != "demo":
                redirected = self.model.provider(provider.api, api_key_env="", api_key=None)
                redirected |= {"vendor": "", "region": "", "project": ""}
                providers[name] = redirected | providers.get(name, {})
        if self._clock is None:
            self.server = Server(self._config, **settings)
        else:
            self.server = TimedServer(self._clock, self._config, **settings)
            self._clock.attach(self.server)
        return self.server
