"""`sojourn ui`."""

import asyncio
import contextlib
import os
import signal
import sys
import threading
import webbrowser
from collections.abc import AsyncIterator
from typing import Any

import click
import grpc

from sojourn import v1 as pb
from sojourn._endpoint import Endpoint
from sojourn.v1.service_pb2_grpc import SessionServiceStub
from sojourn_server.cli import options
from sojourn_server.cli.local import local_server
from sojourn_server.cli.output import note, say
from sojourn_server.cli.target import Target, targeted
from sojourn_server.config import Config
from sojourn_server.errors import StartupError
from sojourn_server.memory import Budget
from sojourn_server.transports.addresses import check_address
from sojourn_server.transports.http.port import Port
from sojourn_server.transports.relay import relays

_PATIENCE = 30


@click.command()
@click.option(
    "--port", type=click.IntRange(0, 65535), default=0, help="By default, it takes a free one."
)
@click.option("--no-open", is_flag=True, help="Only print the address.")
@options.model_option
@targeted
async def ui(target: Target, port: int, no_open: bool, model: str | None) -> None:
    """Open the inspector in a browser, and serve it on loopback until Ctrl-C.

    The page asks for a token where the server has any. It is never given that of --token.
    """
    if target.tls_certificate or target.tls_key:
        raise click.UsageError(
            "a client certificate would admit everyone on this machine: "
            "give it to the browser, and open the server's own HTTP port"
        )
    config = Config(http=f"127.0.0.1:{port}")
    try:
        check_address(config, config.http)
    except StartupError as error:
        raise click.ClickException(str(error)) from None
    async with _server(target, model) as (endpoint, token), _page(endpoint, config) as address:
        stopped = _stop_signal()
        say(f"The inspector is at {address}")
        if token:
            say(f"Sign in with this token, which ends with the command: {token}")
        note("Ctrl-C ends it.")
        if not no_open and _has_desktop():
            # Some browsers return only when they are closed.
            threading.Thread(target=webbrowser.open, args=(address,), daemon=True).start()
        await stopped.wait()


def _stop_signal() -> asyncio.Event:
    """Python by itself would go on ignoring SIGINT in a shell's background job."""
    loop, stopped = asyncio.get_running_loop(), asyncio.Event()

    def stop(number: int) -> None:
        # A second signal does not wait for the turns under way.
        loop.remove_signal_handler(number)
        stopped.set()

    for number in signal.SIGINT, signal.SIGTERM:
        loop.add_signal_handler(number, stop, number)
    return stopped


@contextlib.asynccontextmanager
async def _server(target: Target, model: str | None) -> AsyncIterator[tuple[Endpoint, str | None]]:
    """Gives the server to show, and the temporary token of a private one that needs any."""
    async with contextlib.AsyncExitStack() as stack:
        address, token, private = target.server, None, False
        if not address:
            local = local_server(
                target.config, target.store, model, None, target.tenant, "stay", keeps_limits=True
            )
            address, token, private, *_ = await stack.enter_async_context(local)
        if not private and (target.tenant or model):
            raise click.UsageError("--tenant and --model do not go with a server that is running")
        tls = not private and target.keywords()["tls"]
        yield Endpoint(address, tls, guards_token=not target.allow_cleartext_token), token


@contextlib.asynccontextmanager
async def _page(endpoint: Endpoint, config: Config) -> AsyncIterator[str]:
    """Opens a port of the command's own, so the server needs none for HTTP."""
    budget = Budget(config)
    async with endpoint.channel(grpc.aio) as channel:
        await _check_answers(channel, endpoint.address)
        http = Port(lambda: config, relays(channel, budget), budget, lambda: True)
        try:
            yield f"http://{await http.start(None)}/"
        finally:
            await http.stop()


async def _check_answers(channel: grpc.aio.Channel, address: str) -> None:
    """A refusal will do, since it shows that the server is there."""
    stub: Any = SessionServiceStub(channel)
    try:
        await stub.GetSession(pb.GetSessionRequest(), timeout=_PATIENCE)
    except grpc.aio.AioRpcError as error:
        if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
            raise click.ClickException(f"cannot reach {address}: {error.details()}") from None


def _has_desktop() -> bool:
    """Without one, Python would start a text browser in this terminal."""
    signs = "BROWSER", "DISPLAY", "WAYLAND_DISPLAY"
    return sys.platform == "darwin" or any(map(os.environ.get, signs))
