import contextlib

import pytest

from sojourn_server.testing import ScriptedServer
from tests.access.support import Issuer, secret_of, with_variables
from tests.harness import Client


class Site:
    """A running server, and clients for its tokens."""

    def __init__(self, server, stack):
        self.server, self.model, self._stack = server, server.model, stack

    def bearing(self, token):
        client = Client(self.server.address, token)
        client.token, client.http_address = token, self.server.http_address
        self._stack.push_async_exit(client)
        return client

    def __getitem__(self, token_name):
        return self.bearing(secret_of(token_name))


@pytest.fixture
async def start(monkeypatch):
    """`site = await start(script, tokens={"a": {"tenant": "acme"}})`; `site["a"]` is a client."""
    async with contextlib.AsyncExitStack() as stack:

        async def start(script=None, tokens=None, **config):
            tokens = with_variables(tokens, monkeypatch)
            server = ScriptedServer(script, tokens=tokens, **config)
            return Site(await stack.enter_async_context(server), stack)

        yield start


@pytest.fixture
def user(issuer):
    """`user("ann")` is an end user's token."""
    return lambda name="ann", **claims: issuer.token(sub=name, scope="user", **claims)


@pytest.fixture
def issuer():
    with Issuer() as issuer:
        yield issuer
