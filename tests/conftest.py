import contextlib

import pytest

from sojourn_server.testing import ScriptedServer
from tests.harness import Client


@pytest.fixture
async def serve():
    """`client, model = await serve(script, **config)`: a server that lasts for the test."""
    async with contextlib.AsyncExitStack() as stack:

        async def start(script=None, **config):
            server = await stack.enter_async_context(ScriptedServer(script, **config))
            return await stack.enter_async_context(Client(server.address)), server.model

        yield start
