"""Which server a command talks to: the one named, the store's holder, or one of its own."""

import asyncio
import contextlib
import dataclasses
import functools
import math
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

import click
from click.core import ParameterSource

import sojourn
from sojourn_server.cli.connection import Security, security_options, server_option
from sojourn_server.cli.options import Purpose, config_options, together
from sojourn_server.cli.timers import OutageTimers

_RECONNECT_SECONDS = 60
_options = together(
    server_option("The server. Without it, the command works on the config's store."),
    config_options,
    click.option(
        "--tenant", metavar="NAME", help="The tenant to act in, on a store with no server."
    ),
    security_options,
)


@dataclasses.dataclass
class Target(Security):
    server: str | None
    config: str | None
    store: str | None
    tenant: str | None
    guessed: bool = dataclasses.field(default=False, init=False)
    """Whether it acts in one of several tenants, and nothing has said which."""
    private: bool = dataclasses.field(default=False, init=False)
    """Whether the server is this command's own and ends with it. It is set on connecting."""
    timers: OutageTimers = dataclasses.field(init=False)
    """It is set on connecting."""

    @contextlib.asynccontextmanager
    async def connect(
        self, purpose: Purpose, model: str | None = None
    ) -> AsyncIterator[sojourn.AsyncClient]:
        async with contextlib.AsyncExitStack() as stack:
            address, token, timed = self.server, self.token, True
            if not address:
                # This is imported late because it loads the whole server.
                from sojourn_server.cli.local import local_server

                local = local_server(self.config, self.store, model, token, self.tenant, purpose)
                address, token, self.private, timed, self.guessed = await stack.enter_async_context(
                    local
                )
            if self.tenant and not (self.private and token != self.token):
                raise click.UsageError("--tenant goes with neither a server nor a token")
            security: dict[str, Any] = {"token": token} if self.private else self.keywords()
            patience = math.inf if purpose == "stay" else _RECONNECT_SECONDS
            client = sojourn.AsyncClient(address, reconnect_timeout=patience, **security)
            await stack.enter_async_context(client)
            self.timers = OutageTimers(client, needed=not timed and purpose != "read")
            stack.push_async_callback(self.timers.close)
            yield client


def targeted(command: Callable[..., Coroutine[Any, Any, None]]) -> Callable[..., None]:
    """Gives an async command the connection options, as a Target in its first argument."""

    @_options
    @functools.wraps(command)
    def run(**given: Any) -> None:
        names = [field.name for field in dataclasses.fields(Target) if field.init]
        target = Target(**{name: given.pop(name) for name in names})
        if target.server and (target.config or target.store):
            source = click.get_current_context().get_parameter_source("server")
            if source is ParameterSource.COMMANDLINE:
                raise click.UsageError("--config and --store do not go with --server")
            target.server = None
        try:
            asyncio.run(command(target, **given))
        except sojourn.SojournError as error:
            raise click.ClickException(target.explain(error)) from None

    return run


async def open_session(
    client: sojourn.AsyncClient,
    session_id: str | None,
    agent: str | None,
    model: str | None,
    owner: str | None,
) -> sojourn.AsyncSession:
    """Returns a new session or the one named, which is created if `agent` is given."""
    if session_id is None:
        return client.session(agent=agent, model=model, owner=owner)
    session = client.session(session_id)
    if agent:
        session = client.session(session_id, agent=agent, model=model, owner=owner)
    try:
        state = await session.info()
    except sojourn.NotFoundError as error:
        hint = "" if agent else " (with --agent default, a missing session is created)"
        raise click.ClickException(error.message + hint) from None
    if owner is not None and owner != state.owner:
        raise click.ClickException(f"the session {session_id} does not belong to {owner!r}")
    return session
