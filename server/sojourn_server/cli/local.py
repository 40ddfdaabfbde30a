"""The server for a command without --server: the one that holds the store, or a private one."""

import asyncio
import contextlib
import itertools
import logging
import os
import secrets
import sys
import tempfile
from collections.abc import AsyncIterator
from typing import NamedTuple, get_args

import click
from msgspec.structs import replace

from sojourn_server.access.tokens import has_secret
from sojourn_server.cli.logs import log_to_stderr
from sojourn_server.cli.options import Purpose
from sojourn_server.cli.output import note
from sojourn_server.config import Config, load
from sojourn_server.config.access import Limits, Scope, Token
from sojourn_server.config.bindings import Check
from sojourn_server.config.telemetry import Telemetry
from sojourn_server.errors import StartupError, StoreInUse
from sojourn_server.server import Server
from sojourn_server.store import Store

_OWNER_VARIABLE = "SOJOURN_OWNER_TOKEN"
_RETRY_SECONDS = 0.05
_QUIET_RETRIES = 40
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}


class Local(NamedTuple):
    address: str
    token: str | None
    private: bool
    timed: bool = True
    """Whether the server delivers due times by itself."""
    guessed: bool = False
    """Whether the command acts in one of several tenants, though nothing has said which."""


@contextlib.asynccontextmanager
async def local_server(
    file: str | None,
    store: str | None,
    model: str | None,
    token: str | None,
    tenant: str | None,
    purpose: Purpose,
    *,
    keeps_limits: bool = False,
) -> AsyncIterator[Local]:
    log_to_stderr(logging.WARNING)
    async with contextlib.AsyncExitStack() as stack:
        # What tools print must not pass for the command's own output.
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        try:
            config = _narrowed(whole := _loaded(file, store, model), purpose, stack)
            if keeps_limits:
                limits = whole.tenant_defaults
                config = replace(config, tenants=whole.tenants, tenant_defaults=limits)
            has_many_tenants = config.has_many_tenants
            config, own_token = _with_access(config, token, tenant)
            guessed = has_many_tenants and own_token != token and not tenant
            server = await _start_when_free(config)
            stack.push_async_callback(server.stop)
            local = Local(
                server.address, own_token, private=True, timed=config.scheduler, guessed=guessed
            )
        except StoreInUse as holder:
            host, _, port = holder.address.rpartition(":")
            local = Local(f"{_LOOPBACK.get(host, host)}:{port}", token, private=False)
        except StartupError as error:
            raise click.ClickException(str(error)) from None
        finally:
            os.environ.pop(_OWNER_VARIABLE, None)
        yield local


def _loaded(file: str | None, store: str | None, model: str | None) -> Config:
    try:
        return load(file, store=store, model=model)
    except StartupError as error:
        # A server that has refused this file goes on, but the file cannot be trusted to find it.
        advice = "To reach a running server without the config, give --server."
        raise StartupError(f"{error}\n{advice}") from None


def _narrowed(config: Config, purpose: Purpose, stack: contextlib.AsyncExitStack) -> Config:
    """Cuts the config down to what a private server needs for one command.

    In particular, the server must not start other sessions' work, which it would soon cut short.
    """
    stays = purpose == "stay"
    config = replace(
        config,
        listen="127.0.0.1:0",
        http="",
        advertise="",
        tls=None,
        recover=False,
        scheduler=config.scheduler and stays,
        announce=stays,
        send_webhooks=config.send_webhooks and stays,
        tenants={},
        retention=None,
        telemetry=Telemetry(),
        tenant_defaults=Limits(),
    )
    if purpose != "read":
        return config
    if "://" not in config.store and not (path := config.path(config.store)).exists():
        note(f"There is no store at {path}. To reach a server, give --server.")
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="sojourn-"))
        config = replace(config, store=f"{folder}/empty.db")
    # Reading needs none of the user's code, and no MCP server.
    config = replace(config, lifespan=(), webhooks={})
    # A deletion finds instances' folders by the commands that run in them. These never run.
    checks = {f"in-{n}": Check(command=("true",), cwd=cwd) for n, cwd in enumerate(config.cwds)}
    return replace(
        config, agents={}, tools={}, mcp={}, planners={}, workflows={}, checks=checks, evidence={}
    )


def _with_access(
    config: Config, token: str | None, tenant: str | None
) -> tuple[Config, str | None]:
    """Returns the config and the token with which the command reaches its private server.

    Whoever can open the store may do anything, so a command without a token is given a temporary
    one. Other users of the machine still need a token.
    """
    if not (config.tokens or config.jwt or tenant):
        return config, None
    usable = {name: each for name, each in config.tokens.items() if has_secret(config, each)}
    if token and (usable or config.jwt):
        return replace(config, tokens=usable), token
    tenants = {each.tenant for each in config.tokens.values()}
    if config.jwt and config.jwt.default_tenant and not tenants:
        tenants = {config.jwt.default_tenant}
    tenant = tenant or (tenants.pop() if len(tenants) == 1 else "default")
    owner = Token(_OWNER_VARIABLE, tenant, tuple(s for s in get_args(Scope) if s != "user"))
    secret = os.environ[_OWNER_VARIABLE] = secrets.token_urlsafe()
    return replace(config, tokens=usable | {"(command line)": owner}), secret


async def _start_when_free(config: Config) -> Server:
    """Starts a private server, or raises StoreInUse with the address of the store's holder.

    A holder with no address is still starting or is another brief command, so this waits for it.
    """
    # Other nodes could not reach a private server, so a node that is running is used instead.
    if "://" in config.store:
        store = await Store.open(config)
        try:
            if address := await store.leases.any_address():
                raise StoreInUse("a node serves this store", address)
        finally:
            await store.close()
    server = Server(config)
    for attempt in itertools.count():
        try:
            await server.start()
            break
        except StoreInUse as holder:
            if holder.address:
                raise
        if attempt == _QUIET_RETRIES:
            note("Waiting for another command to finish with the store.")
        await asyncio.sleep(_RETRY_SECONDS)
    return server
