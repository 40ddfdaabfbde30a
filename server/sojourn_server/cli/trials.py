"""Tries what a config names, without touching its store's data or taking its port."""

import asyncio
import contextlib
import os
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable
from typing import NamedTuple

from sojourn_server import loading
from sojourn_server.access.tokens import configured_grants
from sojourn_server.cli.address_trials import check_own, reach
from sojourn_server.cli.model_trials import ask, model_trials
from sojourn_server.cli.workflow_trials import try_bindings, try_steps
from sojourn_server.config import Config, faults, provider_of, vendors
from sojourn_server.config.access import Jwt
from sojourn_server.config.loose_ends import loose_ends
from sojourn_server.config.telemetry import host_and_port
from sojourn_server.effects.code import UserCode
from sojourn_server.errors import ConfigRefused, Fault, StartupError
from sojourn_server.models import Models
from sojourn_server.providers import Bindings
from sojourn_server.store.maintenance.offers import last_offered
from sojourn_server.store.maintenance.view import open_view
from sojourn_server.store.schema import NoStore
from sojourn_server.store.store import is_postgres
from sojourn_server.transports import tls
from sojourn_server.transports.addresses import check_address


class Result(NamedTuple):
    subject: str
    passed: bool
    detail: str


async def check(config: Config) -> AsyncGenerator[Result, None]:
    for place, problem in loose_ends(config):
        yield Result(place, False, problem)
    yield await _attempt("store", _store(config))
    yield await _attempt("listen", _listen(config, config.listen))
    if config.http:
        yield await _attempt("http", _listen(config, config.http))
    if config.tokens:
        yield await _attempt("tokens", _tokens(config))
    if config.jwt:
        yield await _attempt("jwt", _jwt(config, config.jwt))
    if config.tls:
        yield await _attempt("tls", _tls(config))
    if config.webhooks and config.send_webhooks:
        yield await _attempt("webhooks", _webhooks(config))
    if config.telemetry.metrics is not None:
        yield await _attempt("metrics", _metrics(*host_and_port(config.telemetry.metrics)))
    if config.telemetry.traces:
        yield await _attempt("traces", _traces(config))
    async for result in _code_and_tools(config):
        yield result
    models = model_trials(config)
    named = {name for name, provider in config.providers.items() if provider.base_url}
    named |= {name for agent in config.agents.values() for name in agent.providers}
    untried = named - {provider_of(each.profile.model) for each in models.values()}
    attempts = (_attempt(subject, ask(config, models[subject])) for subject in sorted(models))
    for result in await asyncio.gather(*attempts):
        yield result
    for name in sorted(untried):
        yield await _attempt(f"provider {name}", _provider(config, name))


async def _attempt(subject: str, trial: Awaitable[str]) -> Result:
    try:
        return Result(subject, True, await trial)
    except (StartupError, Fault, OSError) as error:
        # A model's failure begins with the model's name, which the subject has already.
        return Result(subject, False, str(error).removeprefix(f"{subject.split()[:2][-1]}: "))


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


async def _listen(config: Config, address: str) -> str:
    check_address(config, address, bind=False)
    check_own(address.rpartition(":")[0])
    return address


async def _metrics(host: str, port: int) -> str:
    check_own(host)
    return f"{host}:{port}"


async def _tokens(config: Config) -> str:
    with faults.collecting() as found:
        grants = configured_grants(config)
    if found:
        raise StartupError("; ".join(found))
    return ", ".join(grant.name for grant in grants.values())


async def _webhooks(config: Config) -> str:
    with faults.collecting() as found:
        receivers = loading.receivers(config)
    if found:
        raise StartupError("; ".join(found))
    return f"{', '.join(receivers)} (nothing was sent)"


async def _jwt(config: Config, settings: Jwt) -> str:
    from sojourn_server.access.keys import Keys

    await Keys(settings, None if settings.jwks_is_url else config.path(settings.jwks)).find("")
    return "the issuer's keys were read"


async def _tls(config: Config) -> str:
    tls.credentials(config)
    return "the files load, and the key fits the certificate"


async def _traces(config: Config) -> str:
    from sojourn_server.telemetry.exporter import exporting, try_collector

    async with exporting(config.telemetry):
        await try_collector()
    return "the collector took an empty batch"


async def _code_and_tools(config: Config) -> AsyncIterator[Result]:
    """Loads what a server would."""
    async with contextlib.AsyncExitStack() as stack:
        try:
            with faults.all_named():
                stack.push_async_callback((models := Models(config.providers, config.prices)).close)
                toolbox = (code := UserCode(config, lambda _: None, {})).toolbox
                # The hooks close last, as in a server.
                hooks = await stack.enter_async_context(contextlib.AsyncExitStack())
                stack.push_async_callback(toolbox.close)
                bindings = Bindings(config, models, lambda _: None)
                stack.push_async_callback(bindings.close)
                models.prices.load(config)
        except ConfigRefused as refusal:
            for fault in refusal.faults:
                yield Result("code", False, fault)
            for name in config.mcp:
                yield Result(f"mcp {name}", False, "not tried, since the code does not load")
            return
        yield Result("code", True, "imports, schemas and skills load")
        for name, agent in code.agents.items():
            if problems := agent.skills.problems:
                yield Result(f"skills of {name}", False, "; ".join(problems))
        if config.lifespan:
            yield await _attempt("lifespan", _lifespan(code, hooks))
        await bindings.start()
        async for found in try_bindings(config, bindings):
            yield Result(*found)
        await toolbox.start()
        for name in config.mcp:
            cause = toolbox.unlisted().get(name)
            count = sum(tool.source == name for tool in toolbox.tools.values())
            detail = f"tools: {count}" if cause is None else f"it is unavailable: {cause}"
            problems = toolbox.problems(name)
            passed = cause is None and not problems
            yield Result(f"mcp {name}", passed, "; ".join([detail, *problems]))
        for name in config.workers:
            yield await _attempt(f"workers {name}", _workers(config, code, name))
        for found in try_steps(config, code.policy()):
            yield Result(*found)


async def _lifespan(code: UserCode, stack: contextlib.AsyncExitStack) -> str:
    """The hooks stay open, since what is tried next may need them."""
    await stack.enter_async_context(code.lifespan())
    return "its hooks open"


async def _workers(config: Config, code: UserCode, name: str) -> str:
    """Tries the stored offer as a server would when its worker connects again."""
    if not (tools := await last_offered(config, name)):
        return "no worker has connected yet, and turns will wait for one"
    code.check_offer(name, tools)
    code.workers.take(name, tools)
    return f"tools: {len(tools)}, as last offered"


async def _provider(config: Config, name: str) -> str:
    models = Models(config.providers)
    models.warm([name])
    await models.close()
    provider = config.providers[name]
    variable = "" if provider.api_key or provider.in_cloud else provider.api_key_env
    if variable and not os.environ.get(variable):
        raise StartupError(f"the variable {variable} is not set")
    found = "it loads" if provider.api == "demo" else await reach(vendors.base_url(provider))
    return f"{found}; no agent names a model to try it with"
