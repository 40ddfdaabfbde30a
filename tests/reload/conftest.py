import contextlib

import pytest

from sojourn_server import Server
from sojourn_server.testing import ScriptedModel
from tests.reload.support import Site, obedient


@pytest.fixture
def model():
    with ScriptedModel(obedient) as model:
        yield model


@pytest.fixture
async def start(tmp_path, model, caplog):
    """`site = await start(**config)`, and then `await site.reload(**another)`."""
    async with contextlib.AsyncExitStack() as stack:

        async def start(script=None, **config):
            scripted = stack.enter_context(ScriptedModel(script)) if script else model
            site = Site(tmp_path, scripted, stack)
            site.server = await stack.enter_async_context(Server(site.config(**config)))
            site.client = site.bearing(None)
            return site

        yield start
    assert not [record for record in caplog.get_records("call") if record.exc_info]
