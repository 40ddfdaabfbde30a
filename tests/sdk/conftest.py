import asyncio
import contextlib
import threading

import pytest

import sojourn
from tests.sdk.support import Awaited


@pytest.fixture(scope="session")
def background_loop():
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    yield loop
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture(params=["blocking", "async"])
def connect(request, background_loop):
    """Makes clients. A test that uses it runs once with each API."""
    with contextlib.ExitStack() as stack:

        def connect(address, **options):
            if request.param == "blocking":
                return stack.enter_context(sojourn.Client(address, **options))
            client = sojourn.AsyncClient(address, **options)
            return stack.enter_context(Awaited(client, background_loop))

        yield connect
