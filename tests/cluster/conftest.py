import asyncio
import contextlib

import pytest

from sojourn_server.testing import ScriptedModel
from tests import postgres
from tests.cluster.support import Node, obedient


@pytest.fixture
def store():
    with postgres.schema() as url:
        yield url


@pytest.fixture
def model():
    with ScriptedModel(obedient) as model:
        yield model


@pytest.fixture
async def nodes(store, model, tmp_path):
    """`a, b = await nodes(toml)`: two processes on one store, which start at the same time."""
    async with contextlib.AsyncExitStack() as stack:

        async def start(config="", *, stores=(store, store), env=None, **client):
            pair = [
                Node(tmp_path / name, model, config, {"SOJOURN_STORE": url, **(env or {})})
                for name, url in zip("ab", stores, strict=True)
            ]
            for node in pair:
                stack.push_async_callback(node.close)
            await asyncio.gather(*(node.open(**client) for node in pair))
            return pair

        yield start
