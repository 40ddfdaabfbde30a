"""A SQLite store that cannot grow can still delete, and then works again."""

import random
import resource

import pytest

from sojourn_server.testing import ScriptedModel
from tests.conversation.support import on_disk
from tests.harness import Client, ServerProcess, command, model_config, reason, refusal


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux, to limit a process")
@pytest.mark.parametrize("size", [20_000, 400_000])
async def test_deleting_makes_room_where_nothing_more_fits(tmp_path, size):
    async def store_file(client, number):
        data = f"<secret {number}>".encode() + random.Random(number).randbytes(size)
        message = {"text": "hi", "attachments": [{"media_type": "application/zip", "data": data}]}
        await client.CreateSession(session_id=f"s{number}")
        await client.submit(command(send={"input": message}), f"s{number}")

    async def fill(client):
        for number in range(1000):
            await store_file(client, number)

    with ScriptedModel() as model, ServerProcess(tmp_path, model_config(model)) as server:
        limits = 3_000_000, resource.RLIM_INFINITY
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, limits)
        async with Client(server.address) as client:
            assert reason(await refusal(fill(client))) == "STORE_UNAVAILABLE"
            for number in range(4):
                await client.DeleteSession(session_id=f"s{number}")
                assert f"<secret {number}>".encode() not in on_disk(tmp_path)
            await store_file(client, 1000)
