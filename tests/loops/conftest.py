import contextlib
from types import SimpleNamespace

import pytest

import sojourn
from sojourn_server import testing
from tests.loops.support import Clock, Loop, start_loop


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


@pytest.fixture
def looping(serve, clock):
    """`loop = await looping(script, config, **spec)`, with the planner `planner` if it is one."""

    async def start(script=None, config=None, **spec):
        config = {"scheduler": False, **(config or {})}
        if callable(planner := spec.get("planner")):
            config["planners"], spec["planner"] = {"mine": {"python": planner}}, "mine"
        client, model = await serve(script, **config)
        await client.CreateSession(session_id="s")
        assert (await client.submit(start_loop(**spec))).loop == 1
        return Loop(client, model, clock)

    return start


@pytest.fixture
async def timed():
    """A server on a test's clock, with the SDK's handle on its session "s"."""
    async with contextlib.AsyncExitStack() as stack:

        async def start(script=None, clock=None, token=None, **config):
            clock = clock or testing.Clock()
            scripted = testing.ScriptedServer(script, clock=clock, **config)
            await stack.enter_async_context(scripted)
            client = sojourn.AsyncClient(scripted.address, token=token)
            await stack.enter_async_context(client)
            await (session := client.session("s", agent="default")).info()

            async def loop():
                return await anext(session.loops())

            parts = {"model": scripted.model, "server": scripted.server, "clock": clock}
            return SimpleNamespace(client=client, session=session, loop=loop, **parts)

        yield start
