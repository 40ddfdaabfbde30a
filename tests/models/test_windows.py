"""Windows that the config does not state."""

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from sojourn_server.config import load
from sojourn_server.models import Models
from sojourn_server.testing import Reply
from tests.harness import kinds
from tests.models.support import Recorder, chunk, prompt, sse


async def started(model, agent=None, **providers):
    config = load({"providers": providers, "agents": {"default": agent or {}}}, model=model)
    models = Models(config.providers)
    await models.windows.start(config.agents)
    return models


@pytest.mark.parametrize(
    ("model", "window"),
    [
        ("anthropic:claude-haiku-4-5-20251001", 200_000),
        ("vertex:claude-haiku-4-5@20251001", 200_000),
        ("bedrock:anthropic.claude-haiku-4-5", 200_000),
        ("openrouter:anthropic/claude-haiku-4.5", 200_000),
        ("gemini:gemini-2.5-flash", 1_048_576),
        ("azure:o3", 200_000),
        ("groq:openai/gpt-oss-120b", 131_072),
        ("openai:unheard-of", None),
        ("own:o3", None),
    ],
)
async def test_a_hosted_models_window_comes_from_the_catalogue(model, window):
    groq, own = {"base_url": "https://api.groq.com/openai/v1"}, {"base_url": "https://own.test/v1"}
    assert (await started(model, groq=groq, own=own)).windows.known.get(model) == window


async def test_a_stated_window_is_not_looked_up():
    stated = {"context_window": 9000}
    for models in (await started("openai:o3", stated), await started("openai:o3", openai=stated)):
        assert "openai:o3" not in models.windows.known


@pytest.mark.parametrize(("model", "compacts"), [("claude-opus-4-6", False), ("unheard-of", True)])
async def test_the_window_decides_when_to_compact(serve, model, compacts):
    client, _ = await serve(
        lambda _: Reply("Yes.", usage=(300_000, 1)),
        model=f"scripted:{model}",
        providers={"scripted": {"vendor": "anthropic", "api_key_env": ""}},
    )
    for _ in range(2):
        await client.run("Go on. " * 10_000)
    assert ("compaction_started" in kinds(await client.events())) == compacts


@pytest.mark.parametrize(
    ("vendor", "path", "report", "assumed", "key"),
    [
        (
            "ollama",
            "/api/ps",
            {"models": [{"name": "m:latest", "context_length": 9000}]},
            4096,
            ":m",
        ),
        ("llama-cpp", "/props", {"default_generation_settings": {"n_ctx": 9000}}, None, ""),
    ],
)
async def test_a_local_server_is_asked_now_and_then(vendor, path, report, assumed, key):
    seen = []

    async def answer(request):
        seen.append(request.path)
        if request.method == "POST":
            return web.Response(body=b"".join(sse(chunk("stop", content="Hi"))))
        return web.json_response(report) if len(seen) > 1 else web.Response(text="Loading")

    app = web.Application()
    app.add_routes([web.get(path, answer), web.post("/v1/chat/completions", answer)])
    async with TestServer(app) as server:
        section = {"vendor": vendor, "base_url": str(server.make_url("/v1"))}
        models = await started("p:m", p=section)
        assert models.windows.known.get("p") == assumed
        for _ in range(3):
            await models.complete(prompt(agent="default"), Recorder())
        await models.close()
    assert models.windows.known[f"p{key}"] == 9000 and seen.count(path) == 2
