import pytest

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
