"""How an operator sees that calls wait for a worker."""

import asyncio
import contextlib

import sojourn
from tests.harness import command, until
from tests.operations.support import running, scrape, settled

CONFIG = {
    "agents": {"default": {"tools": ["shop"]}},
    "tools": {},
    "workflows": {},
    "workers": {"shop": {"lease": 1}},
    "telemetry": {"metrics": 0},
}


async def test_the_log_and_the_metrics_tell_of_calls_that_no_worker_takes(model, tmp_path, caplog):
    may_end = asyncio.Event()

    async def pay() -> str:
        await may_end.wait()
        return "paid"

    @contextlib.asynccontextmanager
    async def working():
        worker = sojourn.Worker("shop", [pay], client.server.address)
        serving = asyncio.create_task(worker.serve())
        try:
            yield
        finally:
            may_end.set()
            worker.drain()
            await serving
            may_end.clear()

    async with running(model, tmp_path / "db", **CONFIG) as client:
        await until(lambda: "workers.shop: no worker has ever connected" in caplog.text)
        async with working():
            await until(lambda: "nothing waits" in caplog.text)
        await client.CreateSession(session_id="s")
        await client.submit(command(send={"input": {"text": "pay"}}))
        await until(lambda: "workers.shop: no worker takes its calls (1 waiting" in caplog.text)
        seen = await until(lambda: scrape(client), lambda s: s["worker_wait_seconds shop"] > 3)
        assert (seen["worker_calls waiting shop"], seen["worker_calls running shop"]) == (1, 0)
        assert caplog.text.count("no worker takes") == 1
        async with working():
            seen = await until(lambda: scrape(client), lambda s: s["worker_calls running shop"])
            assert seen["worker_calls waiting shop"] == seen["worker_wait_seconds shop"] == 0
            await until(lambda: caplog.text.count("nothing waits") == 2)
        await settled(client)
