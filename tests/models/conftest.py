import os

import pytest

from sojourn_server.config.providers import Provider
from sojourn_server.models import Models
from sojourn_server.testing import Reply, ScriptedModel
from tests.models.support import APIS, Recorder, prompt


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture(params=APIS)
def api(request):
    return request.param


@pytest.fixture
def model():
    with ScriptedModel() as scripted:
        yield scripted


@pytest.fixture
async def connect(model):
    """Makes a Models whose providers `p` and `q` are the scripted model."""
    opened = []

    def make(api="openai-chat", **settings):
        providers = {"p": model.provider(api, **settings), "q": model.provider(api)}
        opened.append(Models({name: Provider(**table) for name, table in providers.items()}))
        return opened[-1]

    yield make
    for models in opened:
        await models.close()


@pytest.fixture
def ask(model, connect):
    """Gives the message that comes of one reply, having checked that it was streamed alike."""

    async def run(reply, api="openai-chat", **fields):
        model.add(Reply(raw=reply) if isinstance(reply, list) else reply)
        message = await connect(api, retries=0).complete(prompt(**fields), sink := Recorder())
        assert (message.text, message.reasoning) == (sink.text, sink.reasoning)
        return message

    return run
