import contextlib

import pytest

from sojourn_server.testing import ScriptedServer
from tests.harness import Client
from tests.workers.support import paying, with_workers


@pytest.fixture
async def shop():
    """`client = await shop(**settings)`: a server whose agent has the tools of [workers.shop]."""
    async with contextlib.AsyncExitStack() as stack:

        async def start(script=paying, config=None, **settings):
            server = ScriptedServer(script, **with_workers(**settings) | (config or {}))
            await stack.enter_async_context(server)
            client = await stack.enter_async_context(Client(server.address))
            client.address, client.model = server.address, server.model
            if not config:
                await client.CreateSession(session_id="s")
            return client

        yield start
