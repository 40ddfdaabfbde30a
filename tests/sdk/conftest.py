import asyncio
import concurrent.futures
import contextlib
import threading

import pytest

import sojourn
from sojourn_server.testing import ScriptedModel, ScriptedServer
from tests.sdk.support import Awaited, Relay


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


@pytest.fixture
def model():
    with ScriptedModel() as model:
        yield model


@pytest.fixture
def config():
    """Test modules override it."""
    return {}


@pytest.fixture
def server(model, config):
    with ScriptedServer(model, config) as server:
        yield server


@pytest.fixture
def client(server, connect):
    return connect(server.address)


@pytest.fixture
def session(client):
    return client.session()


@pytest.fixture
def relay(server):
    with contextlib.closing(Relay(server.address)) as relay:
        yield relay


@pytest.fixture
def threads():
    pool = concurrent.futures.ThreadPoolExecutor(16)
    yield pool
    pool.shutdown(wait=False)
