"""The providers that need no section: where their requests go, and with which key."""

import gzip

import pytest

from sojourn_server.config import load, vendors
from sojourn_server.errors import StartupError
from sojourn_server.models import ModelError, Models
from sojourn_server.testing import Reply
from tests.models.support import Recorder, chunk, prompt, sse

PLACE = "v1/projects/p/locations"


def provider(name, **section):
    return load({"providers": {name: section}}).providers[name]


@pytest.mark.parametrize(
    ("name", "section", "url"),
    [
        ("gemini", {}, "generativelanguage.googleapis.com/v1beta/openai"),
        ("openrouter", {}, "openrouter.ai/api/v1"),
        ("bedrock", {"region": "us-east-1"}, "bedrock-mantle.us-east-1.api.aws/anthropic/v1"),
        ("vertex", {"region": "global"}, f"aiplatform.googleapis.com/{PLACE}/global"),
        ("vertex", {"region": "eu"}, f"aiplatform.eu.rep.googleapis.com/{PLACE}/eu"),
        ("vertex", {"region": "us-east5"}, f"us-east5-aiplatform.googleapis.com/{PLACE}/us-east5"),
    ],
)
def test_the_public_addresses(name, section, url, monkeypatch):
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "p")
    assert vendors.base_url(provider(name, **section)) == f"https://{url}"


@pytest.mark.parametrize(
    ("host", "url"),
    [
        ("", "http://127.0.0.1:11434"),
        ("box", "http://box:11434"),
        (":80", "http://127.0.0.1:80"),
        ("[::1]", "http://[::1]:11434"),
        ("box:1/path/", "http://box:1/path"),
        ("https://box", "https://box"),
    ],
)
def test_ollama_host_is_read_as_ollama_reads_it(host, url, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", host)
    assert vendors.base_url(provider("ollama")) == f"{url}/v1"


@pytest.mark.parametrize(("name", "path"), [("openai", "/v1/"), ("anthropic", "")])
async def test_a_gateway_in_the_environment_gets_the_key(model, monkeypatch, name, path):
    monkeypatch.setenv(f"{name.upper()}_BASE_URL", model.url.removesuffix("/v1") + path)
    monkeypatch.setenv(f"{name.upper()}_API_KEY", "gateway-key")
    assert vendors.base_url(provider(name)) == model.url
    models = Models(load({}).providers)
    await models.complete(prompt(model=f"{name}:m"), Recorder())
    await models.close()
    assert "gateway-key" in str(model.requests[0].headers)
    assert vendors.base_url(provider(name, base_url="http://stated/v1")) == "http://stated/v1"


def test_a_bad_variable_stops_only_its_own_provider(monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "gateway/v1")
    models = Models(load({}).providers)
    models.warm(["demo"])
    with pytest.raises(StartupError, match="OPENAI_BASE_URL is not an HTTP URL"):
        models.warm(["openai"])


@pytest.mark.parametrize("name", ["gemini", "openrouter", "azure", "vertex", "bedrock"])
def test_a_name_alone_takes_no_key_to_another_server(name):
    own = provider(name, base_url="http://own/v1")
    assert (own.api, own.api_key_env, own.in_cloud) == ("openai-chat", "", False)
    stated = provider("other", vendor=name, base_url="http://own/v1")
    assert stated.api_key_env or stated.in_cloud


@pytest.mark.parametrize(
    ("name", "section", "advice"),
    [
        ("azure", {}, "AZURE_OPENAI_ENDPOINT"),
        ("bedrock", {}, "AWS_REGION"),
        ("bedrock", {"region": "other.test/"}, "region must be"),
        ("vertex", {"region": "eu"}, "ANTHROPIC_VERTEX_PROJECT_ID"),
        ("vertex", {"base_url": "http://own/v1", "region": "eu"}, "region needs vendor"),
        ("mine", {"vendor": "Azure"}, '`vendor` takes .*"azure"'),
        ("openai", {"api_key": "sk-secret"}, "api_key must name a function"),
        ("openai", {"api_key": "absent:key"}, "providers.openai: api_key: cannot import"),
        ("openai", {"api_key": lambda tenant: ""}, "must take only a Context"),
    ],
)
def test_a_mistake_stops_the_start_and_is_named(name, section, advice):
    with pytest.raises(StartupError, match=advice) as raised:
        Models({name: provider(name, **section)}).warm([name])
    assert "sk-secret" not in str(raised.value)


async def test_compressed_replies_and_errors_are_read(model, connect):
    zipped = {"content-encoding": "gzip"}
    stream = gzip.compress(b"".join(sse(chunk(content="Hi"), chunk("stop"), "[DONE]")))
    model.add(
        Reply(raw=[stream[:20], stream[20:]], headers=zipped),
        Reply(raw=[gzip.compress(b'{"error": "No way."}')], status=403, headers=zipped),
    )
    models = connect()
    assert (await models.complete(prompt(), Recorder())).text == "Hi"
    with pytest.raises(ModelError, match="No way"):
        await models.complete(prompt(), Recorder())
