"""Tries what a config names, without touching its store's data or taking its port."""

import asyncio
import contextlib
import os
import tempfile
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable
from typing import NamedTuple

from msgspec.structs import replace

from sojourn import v1 as pb
from sojourn_server.config import Config, provider_of
from sojourn_server.config.access import Jwt
from sojourn_server.errors import Fault, StartupError
from sojourn_server.models import Entry, Models, Prompt, Unseen
from sojourn_server.operations.view import NoStore, is_postgres, open_view
from sojourn_server.rpc import tls
from sojourn_server.rpc.access.tokens import configured_grants
from sojourn_server.rpc.listener import check_address
from sojourn_server.runtime.services import Services
from sojourn_server.store import Store

_MODEL_TIMEOUT = 60
_MODEL_TOKENS = 16  # the least that some providers take


class Result(NamedTuple):
    subject: str
    passed: bool
    detail: str


async def check(config: Config) -> AsyncGenerator[Result, None]:
    yield await _attempt("store", _store(config))
    yield await _attempt("listen", _listen(config))
    if config.tokens:
        yield await _attempt("tokens", _tokens(config))
    if config.jwt:
        yield await _attempt("jwt", _jwt(config, config.jwt))
    if config.tls:
        yield await _attempt("tls", _tls(config))
    if config.telemetry.traces:
        yield await _attempt("traces", _traces(config))
    async for result in _code_and_mcp(config):
        yield result
    agents = config.agents.values()
    models = {model for agent in agents for model in (agent.model, *agent.fallback_models)}
    untried = {name for agent in agents for name in agent.providers} - {*map(provider_of, models)}
    attempts = (_attempt(f"model {model}", _model(config, model)) for model in sorted(models))
    for result in await asyncio.gather(*attempts):
        yield result
    for name in sorted(untried):
        yield await _attempt(f"provider {name}", _provider(config, name))


async def _attempt(subject: str, trial: Awaitable[str]) -> Result:
    try:
        return Result(subject, True, await trial)
    except (StartupError, Fault, OSError) as error:
        return Result(subject, False, str(error))


async def _store(config: Config) -> str:
    if not is_postgres(config.store):
        path = config.path(config.store)
        for needed in (path.parent, path) if path.exists() else (path.parent,):
            if not os.access(needed, os.W_OK):
                raise StartupError(f"{needed} is missing, or cannot be written to")
    try:
        async with open_view(config) as view:
            return view.name
    except NoStore as absence:
        return f"{absence} yet: a server will make it"


async def _listen(config: Config) -> str:
    check_address(config, bind=False)
    return config.listen


async def _tokens(config: Config) -> str:
    return ", ".join(grant.name for grant in configured_grants(config).values())


async def _jwt(config: Config, settings: Jwt) -> str:
    from sojourn_server.rpc.access.keys import Keys

    await Keys(settings, None if settings.jwks_is_url else config.path(settings.jwks)).find("")
    return "the issuer's keys were read"


async def _tls(config: Config) -> str:
    tls.credentials(config)
    return "the files load, and the key fits the certificate"


async def _traces(config: Config) -> str:
    from sojourn_server.telemetry.exporter import exporting

    async with exporting(config.telemetry):
        return "the exporter loads; nothing was sent"


async def _code_and_mcp(config: Config) -> AsyncIterator[Result]:
    """Loads what a server would, on a store of its own."""
    async with contextlib.AsyncExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="sojourn-"))
        store = await Store.open(replace(config, store=f"{folder}/check.db"))
        stack.push_async_callback(store.close)
        try:
            services = Services(config, store)
            stack.push_async_callback(services.close)
            await services.bindings.start()
        except StartupError as error:
            yield Result("code", False, str(error))
            for name in config.mcp:
                yield Result(f"mcp {name}", False, "not tried, since the code does not load")
            return
        yield Result("code", True, "imports, schemas and skills load")
        await services.toolbox.start()
        for name in config.mcp:
            fault = services.toolbox.missing([name])
            count = sum(tool.source == name for tool in services.toolbox.tools.values())
            yield Result(f"mcp {name}", not fault, str(fault) if fault else f"tools: {count}")


async def _model(config: Config, model: str) -> str:
    provider = config.providers[name := provider_of(model)]
    timeout = min(provider.timeout, _MODEL_TIMEOUT)
    models = Models({name: replace(provider, retries=0, timeout=timeout)})
    profile = pb.Profile(model=model, max_output_tokens=_MODEL_TOKENS)
    try:
        await models.complete(Prompt(profile, "", [Entry(pb.Input(text="Say OK."))]), Unseen())
    finally:
        await models.close()
    return "it answers"


async def _provider(config: Config, name: str) -> str:
    models = Models(config.providers)
    models.warm([name])
    await models.close()
    return "its settings load; no agent names a model to try it with"
