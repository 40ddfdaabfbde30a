import contextlib

import pytest

from sojourn_server.testing import ScriptedServer
from tests.access.support import secret_of, with_variables
from tests.harness import Client
from tests.web.chat import SHOP
from tests.web.support import FREE_PORT, Web


class Site:
    """A running server with its HTTP port, and clients of both kinds."""

    def __init__(self, server, stack):
        self.server, self.address, self._stack = server, server.http_address, stack

    def web(self, token_name=None, **options):
        web = Web(self.address, token_name and secret_of(token_name), **options)
        return self._stack.push_async_exit(web)

    def grpc(self, token_name=None):
        client = Client(self.server.address, token_name and secret_of(token_name))
        return self._stack.push_async_exit(client)


@pytest.fixture
async def start(monkeypatch):
    async with contextlib.AsyncExitStack() as stack:

        async def start(script=None, tokens=None, **config):
            tokens = with_variables(tokens, monkeypatch)
            server = ScriptedServer(script, tokens=tokens, http=FREE_PORT, **config)
            return Site(await stack.enter_async_context(server), stack)

        yield start


@pytest.fixture
def chat_shop(tmp_path, monkeypatch):
    (tmp_path / "chat_shop.py").write_text(SHOP)
    monkeypatch.syspath_prepend(tmp_path)
