"""News of a worker reaches a session whose wait for it is not on disk yet."""

import asyncio
import threading

from sojourn import v1 as pb
from sojourn_server.store.blobs import Blobs
from sojourn_server.store.directory import Directory
from tests.harness import until
from tests.workers.support import RawWorker


async def test_a_first_worker_is_noticed_by_a_turn_that_was_still_being_stored(shop, monkeypatch):
    storing, searched = threading.Event(), threading.Event()
    store, search = Blobs.large, Directory.needing_server

    async def slow_store(*arguments):
        searched.clear()
        storing.set()
        await asyncio.to_thread(searched.wait, 10)
        return await store(*arguments)

    async def noted_search(*arguments):
        found = await search(*arguments)
        searched.set()
        return found

    client = await shop()
    await client.CreateSession(session_id="s")
    monkeypatch.setattr(Blobs, "large", slow_store)
    monkeypatch.setattr(Directory, "needing_server", noted_search)
    file = {"name": "a.txt", "media_type": "text/plain", "data": b"word " * 20_000}
    message = pb.Command(send={"input": {"text": "5", "attachments": [file]}})
    sent = asyncio.ensure_future(client.submit(message, "s"))
    await asyncio.to_thread(storing.wait, 10)
    await RawWorker.connect(client)
    await sent
    async with asyncio.timeout(10):
        await until(lambda: client.model.requests)
