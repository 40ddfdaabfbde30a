"""A worker at one node, and its calls at another."""

import asyncio

import pytest

from sojourn_server.testing import Call, ScriptedModel
from tests.acting.support import ended, outcomes
from tests.cluster.support import SHORT_LEASE, holders
from tests.harness import command, send
from tests.workers.support import PAY, RawWorker

CONFIG = """
    [agents.shopper]
    tools = ["shop"]
    [workers.shop]
    lease = {lease}
"""
TOOLS = [{"name": "charge", "parameters_json": PAY.parameters_json}]


@pytest.fixture
def model():
    def script(request):
        done = request.messages[-1].role == "tool"
        return request.results[0].text if done else Call("charge", {"amount": 5})

    with ScriptedModel(script) as model:
        yield model


async def begin(node):
    await node.client.CreateSession(session_id="s", agent={"name": "shopper"})
    stream = await node.client.attach("s")
    await stream.submit(send("Pay."))
    return stream


async def test_tools_calls_progress_and_cancels_cross_between_nodes(nodes, store):
    # The lease is so long that no heartbeat can stand in for the nodes' news.
    a, b = await nodes(CONFIG.format(lease=3600))
    stream = await begin(a)
    await stream.next("wait_started")
    worker = await RawWorker.connect(b.client, tools=TOOLS)
    call = await worker.next("call")
    await worker.send(progress={"ticket": call.ticket, "progress": {"message": "Halfway"}})
    await stream.until(lambda: any(u.progress.message == "Halfway" for u in stream.updates))
    await worker.answer(call)
    assert (await stream.result()).text == "Paid."
    assert holders(store) == {"s": a.address}

    await stream.submit(send("Again."))
    call = await worker.next("call")
    await stream.submit(command(cancel={}))
    assert await worker.next("cancel") == call.ticket


@pytest.mark.parametrize("how", ["kill", "stop"])
async def test_a_worker_whose_node_goes_takes_its_call_to_another(nodes, how):
    a, b = await nodes(SHORT_LEASE + CONFIG.format(lease=20))
    worker = await RawWorker.connect(a.client, tools=TOOLS)
    await begin(a)
    call = await worker.next("call")
    await asyncio.to_thread(getattr(a, how))
    worker.die()
    key = worker.welcome.resume_key
    worker = await RawWorker.connect(b.client, tools=TOOLS, resume_key=key, tickets=[call.ticket])
    await worker.answer(call)
    assert (await ended(b.client)).text == "Paid."


async def test_another_node_notices_a_worker_that_died_with_its_node(nodes):
    a, b = await nodes(SHORT_LEASE + CONFIG.format(lease=2))
    worker = await RawWorker.connect(a.client, tools=TOOLS)
    await begin(b)
    await worker.next("call")
    worker.die()
    a.kill()
    await ended(b.client)
    assert await outcomes(b.client) == ["UNKNOWN"]
