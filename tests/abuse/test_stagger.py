"""The calls of one reply begin one at a time, where tenants share a server."""

import asyncio

from sojourn_server.clock import Stagger


async def test_calls_begin_in_order_and_a_cancelled_one_holds_up_no_other():
    stagger, begun, first_waits = Stagger(), [], asyncio.Event()

    async def begin(number):
        async with stagger.turn():
            begun.append(number)
            if number == 0:
                first_waits.set()
                await asyncio.Future()

    calls = [asyncio.create_task(begin(number)) for number in range(4)]
    await first_waits.wait()
    assert begun == [0]
    calls[0].cancel()
    calls[2].cancel()
    await asyncio.gather(*calls, return_exceptions=True)
    assert begun == [0, 1, 3]
