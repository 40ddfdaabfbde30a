"""grpc.aio leaves a write waiting for ever if its call is cancelled before it has begun."""

import asyncio

import pytest

import sojourn
from sojourn import v1 as pb
from sojourn_server.testing import ScriptedServer


@pytest.mark.timeout(20)
@pytest.mark.parametrize("passes", range(3))
async def test_a_stream_that_is_cancelled_as_it_opens_ends_its_first_write(passes):
    async with ScriptedServer() as server, sojourn.AsyncClient(server.address) as client:
        call = await client._connection.open("Converse")

        async def cancel():
            for _ in range(passes):
                await asyncio.sleep(0)
            call.cancel()

        cancelling = asyncio.create_task(cancel())
        with pytest.raises(sojourn.SojournError, match="cancelled"):
            await call.write(pb.ConverseRequest(attach={"session_id": "s", "agent": {}}))
            while await call.read():
                pass
        await cancelling
