"""The TypeScript and Go workers, as `make check-polyglot` builds them, against a real server."""

import asyncio
import contextlib
import re
import signal
from subprocess import PIPE, STDOUT

import pytest

from sojourn_server.testing import Call, Reply, ScriptedModel
from tests.acting.support import ended, outcomes
from tests.harness import PATIENCE, Client, ServerProcess, command, lasting_port, model_config, send
from tests.polyglot.check_examples import EXAMPLES, Chat

PROGRAMS = {
    "typescript": ["node", EXAMPLES / "typescript/dist/worker/main.js"],
    "go": [EXAMPLES / "go/sojourn-worker"],
}
AGENT = 'tools = ["warehouse"]\n[workers.warehouse]\n'


def packing(request):
    if request.messages[-1].role == "tool":
        return " ".join(result.text for result in request.results)
    return Reply(calls=[Call("pack", {"order": int(word)}) for word in request.text.split()])


class Worker(Chat):
    def begun(self):
        return [int(order) for order in re.findall(rb"packing order (\d+)", self.shown)]

    async def exits(self):
        """Gives the exit status, once all that it has logged is in `shown`."""
        self.shown += await asyncio.wait_for(self.process.stdout.read(), PATIENCE)
        return await self.process.wait()

    async def drains(self):
        self.process.terminate()
        assert await self.exits() == 0, self.shown


@pytest.fixture
def settings():
    return ""


@pytest.fixture
def server(tmp_path, settings):
    with ScriptedModel(packing) as model:
        server = ServerProcess(tmp_path, model_config(model) + AGENT + settings)
        server.address = f"127.0.0.1:{lasting_port()}"
        with server:
            yield server


@pytest.fixture
async def client(server):
    async with Client(server.address) as client:
        await client.CreateSession(session_id="s")
        yield client


@pytest.fixture
def pack(tmp_path):
    return lambda order: (tmp_path / f"{order}.packed").touch()


@pytest.fixture(params=PROGRAMS)
async def start(request, tmp_path, server):
    processes = []

    async def start(until="serving warehouse"):
        process = await asyncio.create_subprocess_exec(
            *PROGRAMS[request.param], server.address, cwd=tmp_path, stdout=PIPE, stderr=STDOUT
        )
        processes.append(process)
        worker = Worker(process)
        await worker.sees(until)
        return worker

    yield start
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()


async def test_a_call_brings_its_context_and_its_progress_reaches_clients(start, client, pack):
    worker, stream = await start(), await client.attach("s")
    await stream.submit(send("7"))
    await stream.until(lambda: any("packer" in each.progress.message for each in stream.updates))
    pack(7)
    assert (await ended(client)).text == "Order 7 is packed."
    await worker.drains()
    assert re.search(rb"packing order 7 for session s, key \w+", worker.shown)


async def test_a_cancel_stops_the_calls_and_frees_their_slots(start, client, pack):
    worker = await start()
    await client.submit(send("1 2 3 4 5"))
    await worker.sees("packing order 4")
    await client.submit(command(cancel={}))
    await worker.sees("gave up on order 4")
    pack(6)
    assert (await client.run("6")).turn.result.text == "Order 6 is packed."
    await worker.drains()
    assert sorted(worker.begun()) == [1, 2, 3, 4, 6]


@pytest.mark.parametrize("how", ["stop", "kill"])
async def test_calls_outlive_the_server_and_run_once(start, server, client, pack, how):
    worker = await start()
    await client.submit(send("1 2"))
    await worker.sees("packing order 1")
    await worker.sees("packing order 2")
    await asyncio.to_thread(getattr(server, how))
    pack(1)
    await worker.sees("packed order 1")
    await asyncio.to_thread(server.start)
    pack(2)
    assert (await ended(client)).text == "Order 1 is packed. Order 2 is packed."
    await worker.drains()
    assert sorted(worker.begun()) == [1, 2]


async def test_a_drain_finishes_its_call_and_leaves_the_next_to_another(start, client, pack):
    first = await start()
    await client.submit(send("1"))
    await first.sees("packing order 1")
    first.process.terminate()
    await first.sees("letting the running calls finish")
    pack(1)
    assert await first.exits() == 0
    assert (await ended(client)).text == "Order 1 is packed."
    await client.submit(send("2"))
    second = await start("packing order 2")
    second.process.terminate()
    await second.sees("letting the running calls finish")
    second.process.terminate()
    assert (await second.exits(), first.begun()) == (-signal.SIGTERM, [1])


@pytest.mark.parametrize("settings", ["lease = 2"])
async def test_a_worker_that_was_frozen_past_its_lease_begins_no_stale_call(start, client, pack):
    worker = await start()
    worker.process.send_signal(signal.SIGSTOP)
    await client.run("1")
    assert await outcomes(client) == ["UNKNOWN"]
    worker.process.send_signal(signal.SIGCONT)
    pack(2)
    assert (await client.run("2")).turn.result.text == "Order 2 is packed."
    await worker.drains()
    assert worker.begun() == [2]


async def test_a_refusal_ends_the_worker_with_its_cause(start, server):
    await asyncio.to_thread(server.stop)
    server.configure((server.folder / "sojourn.toml").read_text().replace("warehouse", "other"))
    worker = await start("no server, so this waits")
    await asyncio.to_thread(server.start)
    assert await worker.exits() == 1
    assert b"no section of workers named 'warehouse'" in worker.shown
