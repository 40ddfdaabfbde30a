"""Vertex, Bedrock and Azure, through the vendors' real libraries."""

import asyncio
import logging
import subprocess
import sys

import pytest
from aiohttp.test_utils import TestServer

from sojourn_server.config import load
from sojourn_server.errors import StartupError
from sojourn_server.models import ModelError, Models
from tests.models.clouds import LIFETIME, VERTEX, Cloud
from tests.models.support import Recorder, prompt

pytestmark = pytest.mark.parametrize("vendor", ["vertex", "bedrock", "azure"])


@pytest.fixture
async def cloud(vendor, monkeypatch, tmp_path):
    cloud = Cloud()
    async with TestServer(cloud.app) as server:
        cloud.url = f"http://127.0.0.1:{server.port}"
        address, cloud.identity = cloud.environment(vendor, tmp_path)
        for name, value in address.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr("sojourn_server.tools.credentials.time", lambda: cloud.now)
        yield cloud


@pytest.fixture
def identity(cloud, monkeypatch):
    for name, value in cloud.identity.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
async def ask(vendor, cloud):
    models = Models(load({"providers": {vendor: {"retries": 0}}}).providers)

    async def ask(model="m@1"):
        return (await models.complete(prompt(model=f"{vendor}:{model}"), Recorder())).text

    yield ask
    await models.close()


async def test_one_sign_in_serves_all_until_shortly_before_it_expires(cloud, identity, ask, caplog):
    caplog.set_level(logging.DEBUG)
    for sign_ins in (1, 2):
        assert await asyncio.gather(*(ask() for _ in range(10))) == ["Hi"] * 10
        assert (len(cloud.issued), cloud.refusals) == (sign_ins, 0)
        cloud.now += LIFETIME - 30
    assert "issued-secret" not in caplog.text


async def test_revoked_credentials_are_replaced(cloud, identity, ask):
    await ask()
    cloud.expiries.clear()
    assert await asyncio.gather(*(ask() for _ in range(10))) == ["Hi"] * 10
    assert len(cloud.issued) == 2


async def test_a_token_service_that_is_down_is_an_outage(cloud, identity, ask):
    cloud.down = True
    with pytest.raises(ModelError) as raised:
        await ask()
    assert raised.value.reason == "CREDENTIALS_UNAVAILABLE"
    cloud.down = False
    assert await ask() == "Hi"


async def test_having_no_identity_is_no_outage(cloud, ask):
    with pytest.raises(ModelError, match="found no credentials") as raised:
        await ask()
    assert raised.value.reason == "MISSING_API_KEY"
    assert not cloud.paths


async def test_a_models_name_cannot_leave_its_path(vendor, cloud, identity, ask):
    assert await ask("../../x?y") == "Hi"
    expected = {
        "vertex": f"{VERTEX}..%2F..%2Fx%3Fy:streamRawPredict",
        "bedrock": "/anthropic/v1/messages",
        "azure": "/openai/v1/responses",
    }
    assert cloud.paths == [expected[vendor]]


async def test_a_key_needs_no_library_and_its_absence_is_explained(vendor, cloud, monkeypatch):
    for module in ("google.auth", "botocore", "azure.identity"):
        monkeypatch.setitem(sys.modules, module, None)
    providers = load({"providers": {vendor: {"api_key_env": "TEST_KEY"}}}).providers
    with pytest.raises(StartupError, match=rf'pip install "\.\[{vendor}\]"'):
        Models(providers).warm([vendor])
    monkeypatch.setenv("TEST_KEY", cloud.issue())
    models = Models(providers)
    assert (await models.complete(prompt(model=f"{vendor}:m"), Recorder())).text == "Hi"
    await models.close()


async def test_no_library_is_imported_before_a_request(vendor, cloud):
    code = f"""if True:
        import sys
        from sojourn_server import config, models
        models.Models(config.load({{}}).providers).warm(["{vendor}"])
        print({{"google.auth", "botocore", "azure.identity", "genai_prices"}} & sys.modules.keys())
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
