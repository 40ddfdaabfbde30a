"""Workers stay connected, unless their section no longer allows them."""

import asyncio

import grpc
import pytest

from tests.harness import reason, send
from tests.reload.support import said
from tests.workers.support import RawWorker, with_workers

PAY = 'pay {"amount": 1}'


async def test_a_section_is_added_changed_and_removed_under_its_worker(start):
    site = await start()
    await site.reload(**with_workers())
    worker = await RawWorker.connect(site.client)
    turn = asyncio.create_task(said(site.client, PAY))
    call = await worker.next("call")
    await site.reload(**with_workers(review="always", lease=20))
    await worker.answer(call)
    assert await turn == "Paid."
    stream = await site.client.attach("s", agent={})
    await stream.submit(send(PAY))
    assert (await stream.next("wait_started")).wait.HasField("review")

    await site.reload(**with_workers())
    turn = asyncio.create_task(said(site.client, PAY))
    call = await worker.next("call")
    await site.reload()
    await worker.answer(call)
    assert await turn == "Paid."
    await worker.next(None)
    worker.fall_silent()
    with pytest.raises(grpc.aio.AioRpcError) as refusal:
        await RawWorker.connect(site.client)
    assert reason(refusal.value) == "WORKER_NOT_FOUND"


async def test_a_worker_whose_token_the_section_drops_is_sent_away(start):
    tokens = {"chat": {}, "a": {"scopes": ["work"]}, "b": {"scopes": ["work"]}}
    site = await start(tokens=tokens, **with_workers())
    a, b = [await RawWorker.connect(site.bearing(name)) for name in "ab"]
    await site.reload(tokens=tokens, **with_workers(tokens=["b"]))
    with pytest.raises(grpc.aio.AioRpcError) as end:
        await a.next(None)
    assert reason(end.value) == "SECTION_CHANGED"
    turn = asyncio.create_task(said(site.bearing("chat"), PAY))
    await b.answer(await b.next("call"))
    assert await turn == "Paid."
    a.die()
    b.die()
