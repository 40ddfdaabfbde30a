import contextlib
from types import SimpleNamespace

import pytest

from sojourn_server.testing import ScriptedServer
from tests.harness import Client
from tests.workflows.support import Instance, one_step


@pytest.fixture
async def lab():
    """As `serve`, with the server's providers in reach. `c` is a check and `e` is evidence.

    Each is a section or a Python object, and by default the workflow is one step that uses them.
    """
    async with contextlib.AsyncExitStack() as stack:

        async def start(script=None, c=None, e=None, **config):
            for kind, name, given in (("checks", "c", c), ("evidence", "e", e)):
                if given is not None:
                    section = given if isinstance(given, dict) else {"python": given}
                    config[kind] = {name: section, **config.get(kind, {})}
            uses = {"checks": ["c"] if c else [], "inputs": {"fact": "evidence.e"} if e else {}}
            config.setdefault("workflows", one_step(**uses))
            scripted = await stack.enter_async_context(ScriptedServer(script, **config))
            client = await stack.enter_async_context(Client(scripted.address))
            return SimpleNamespace(
                client=client,
                address=scripted.address,
                model=scripted.model,
                providers=scripted.server.providers,
                stop=scripted.server.stop,
                open=lambda *given, **fields: Instance.open(client, *given, **fields),
            )

        yield start
