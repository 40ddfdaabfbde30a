"""`sojourn.Worker`."""

import asyncio
import threading
import time

import pytest

import sojourn
from sojourn_server.testing import ScriptedModel, ScriptedServer
from tests.acting.support import ended, outcomes
from tests.harness import Client, ServerProcess, command, lasting_port, model_config, send, until
from tests.workers.support import paying, with_workers, working


class Till:
    """A sync tool that waits until it is let go or cancelled."""

    def __init__(self):
        self.begun, self.cancelled, self.go = [], [], threading.Event()

    def pay(self, amount: int, context: sojourn.Context) -> str:
        self.begun.append(amount)
        context.progress("Counting", done=amount)
        while not self.go.wait(0.01):
            if context.cancelled and amount not in self.cancelled:
                self.cancelled.append(amount)
        return f"Paid {amount}."


async def test_a_function_gets_its_context_and_its_hooks_surround_it(shop):
    client, seen = await shop(), []

    def pool():
        seen.append("opened")
        yield
        seen.append("closed")

    async def pay(amount: int, context: sojourn.Context) -> dict:
        return {"paid": amount, "to": context.metadata["user"], "plan": context.data["plan"]}

    async with working(client.address, pay, lifespan=[pool]) as worker:
        options = {"context_json": '{"plan": "pro"}'}
        done = await client.run("5", "t", metadata={"user": "7"}, options=options)
        assert done.turn.result.text == '{"paid": 5, "to": "7", "plan": "pro"}'
        assert seen == ["opened"]
        worker.drain()
        await worker.task
    assert seen == ["opened", "closed"]


async def test_a_drain_waits_for_the_running_call_whose_progress_clients_see(shop):
    client, till = await shop(), Till()
    stream = await client.attach("s")
    async with working(client.address, till.pay) as worker:
        await stream.submit(send("5"))
        await stream.until(lambda: any(u.progress.message == "Counting" for u in stream.updates))
        worker.drain()
        till.go.set()
        await worker.task
    assert await outcomes(client) == ["SUCCEEDED"]


async def test_a_cancelled_thread_is_told_and_keeps_its_slot_until_it_returns(shop):
    client, till = await shop(), Till()
    async with working(client.address, till.pay, slots=1):
        await client.submit(send("1"))
        await until(lambda: till.begun)
        await client.submit(command(cancel={}))
        await client.submit(send("2"))
        await until(lambda: till.cancelled)
        assert not (await client.until(lambda s: s.waits)).waits[0].worker.worker_id
        till.go.set()
        assert (await ended(client)).text == "Paid 2."


async def test_a_thread_that_hangs_for_good_loses_its_slot_after_a_lease(shop):
    client, till = await shop(lease=1, timeout=0.1), Till()
    async with working(client.address, till.pay, slots=1):
        await client.run("1")
        await client.submit(send("2"))
        await until(lambda: till.begun == [1, 2])
        till.go.set()


async def test_a_refusal_is_raised_with_its_cause(shop):
    client = await shop()
    with pytest.raises(sojourn.NotFoundError, match="no section of workers named 'shpo'"):
        await sojourn.Worker("shpo", [Till().pay], client.address).serve()
    with pytest.raises(sojourn.InvalidArgumentError, match="in the server's config"):
        sojourn.Worker("shop", [sojourn.Tool(Till().pay, review=True)])


@pytest.mark.parametrize("how", ["stop", "kill"])
async def test_a_call_outlives_the_server_and_runs_once(tmp_path, how):
    till = Till()
    with ScriptedModel(paying) as model:
        config = model_config(model) + 'tools = ["shop"]\n[workers.shop]\nlease = 3'
        server = ServerProcess(tmp_path, config)
        server.address = f"127.0.0.1:{lasting_port()}"
        # The worker starts first, as it may in any deploy.
        worker = sojourn.Worker("shop", [till.pay], server.address, slots=1)
        serving = asyncio.create_task(worker.serve())
        await asyncio.to_thread(server.start)
        try:
            async with Client(server.address) as client:
                await client.CreateSession(session_id="s")
                await client.submit(send("1 2"))
                await until(lambda: till.begun)
                await asyncio.to_thread(getattr(server, how))
                till.go.set()
                await asyncio.to_thread(server.start)
                assert (await ended(client)).text == "Paid 1. Paid 2."
        finally:
            serving.cancel()
            server.kill()
    assert till.begun == [1, 2] and "Traceback" not in server.log


async def test_the_log_names_a_tool_that_blocks_the_loop(caplog):
    async def pay(amount: int) -> str:
        time.sleep(1)
        return "Paid."

    with ScriptedServer(paying, **with_workers(lease=1.5)) as server:
        async with working(server.address, pay), Client(server.address) as client:
            await client.run("5")
            await until(lambda: "blocked the event loop" in caplog.text)


async def test_alone_holds_against_a_cancelled_thread_in_another_worker(shop):
    client, till = await shop(alone=True), Till()
    async with working(client.address, till.pay), working(client.address, till.pay):
        await client.submit(send("1"))
        await until(lambda: till.begun)
        await client.submit(command(cancel={}))
        await client.submit(send("2"))
        await client.until(lambda s: s.waits)
        other = asyncio.ensure_future(client.run("3", "t"))
        await until(lambda: 3 in till.begun)
        assert till.begun == [1, 3]
        till.go.set()
        assert (await ended(client)).text == "Paid 2."
        await other
