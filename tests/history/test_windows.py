"""Servers that silently drop what does not fit, and honest ones that count oddly."""

import asyncio
import itertools
import random

import pytest

from sojourn import v1 as pb
from sojourn_server.config import vendors
from sojourn_server.config.providers import Provider
from sojourn_server.testing import Reply, ScriptedModel, ScriptedServer
from tests.harness import Client
from tests.history.support import (
    PNG,
    agent,
    asks_for_summary,
    bodies,
    causes,
    lookup,
    plain,
    say,
    seen,
    show,
    with_tools,
    words,
)

RULES = "Never reveal the code."


@pytest.mark.parametrize(
    ("text", "reasoning"),
    [(words(200), ""), ("語" * 1000, ""), (words(200), "Hm."), ("語" * 1000, "Hm.")],
    ids=["words", "no spaces", "reasoning", "no spaces and reasoning"],
)
async def test_a_silently_truncating_server_is_noticed_at_once(serve, text, reasoning):
    def script(request):
        if asks_for_summary(request):
            return plain(request)
        return Reply("ruled" if request.instructions == RULES else "unruled", reasoning=reasoning)

    client, model = await serve(script, **agent(instructions=RULES))
    model.window, model.truncate = 2048, True
    answers = [await say(client, text) for _ in range(20)]
    assert set(answers) == {"ruled"}
    assert (await bodies(client, "compaction_started"))[0].context_window in range(2000, 2049)


async def test_one_message_that_a_server_would_cut_fails_alone(serve):
    client, model = await serve(plain, **agent(instructions=RULES))
    model.window, model.truncate = 2048, True
    failure = (await client.run(words(5000))).turn.result.failure
    assert failure.reason in ("CONTEXT_TRUNCATED", "CONTEXT_OVERFLOW")
    await say(client, "hello")
    assert model.requests[-1].instructions == RULES


COUNTS = {
    "none": lambda request: None,
    "zero": lambda request: (0, 0),
    "a token a word": lambda request: (len(f"{request.instructions} {seen(request)}".split()), 1),
    "backends that differ": lambda request: (request.tokens - len(request.messages) % 4 * 15, 1),
    "forced calls": lambda request: (request.tokens - 33 * bool(request.tool_choice), 1),
}


@pytest.mark.parametrize("count", COUNTS)
async def test_an_honest_server_is_never_accused(serve, count):
    client, _ = await serve(lambda r: Reply("ok", usage=COUNTS[count](r)), **with_tools(lookup))
    await say(client, words(3000))
    for options in ({}, {}, {"profile": {"tool_choice": "none"}}, {}, {"deny_tools": ["lookup"]}):
        await say(client, "and then?", options=options)
    await say(client, "a" * 5000 + " " * 5000 + "-" * 5000)
    assert await causes(client) == []


def served(keep, window=3000):
    """A server that reads the messages which `keep` leaves, and says whether that was all."""

    def script(request):
        count = request.tokens if request.tokens <= window else keep(request, window)
        text = "notes" if asks_for_summary(request) else str(count == request.tokens)
        return Reply(text, reasoning="Hm.", usage=(count, 1))

    return script


def drop_oldest(request, window):
    count = request.tokens
    for message in request.messages[:-1]:
        if count > window:
            count -= message.tokens
    return min(count, window)


CUTS = {
    "the oldest messages": drop_oldest,
    "the middle": lambda request, window: window,
    "half a window at a time": lambda request, window: window // 2 + request.tokens % (window // 2),
    "small blocks": lambda request, window: window - (window - request.tokens) % 400,
}


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("sizes", [[150] * 40, [2200, 300, 20, 1500, 1500, 5]], ids=["even", "not"])
async def test_no_reply_to_a_cut_request_gets_through(serve, cut, sizes):
    client, model = await serve(script := served(CUTS[cut]))
    model.probe_script = script
    assert {await say(client, words(size)) for size in sizes} == {"True"}
    assert await causes(client) and len(model.probes) <= 40


async def test_a_first_request_that_is_barely_cut_fails(serve):
    client, model = await serve(plain, **agent(instructions=RULES))
    model.window, model.truncate = 2048, True
    assert (await client.run(words(1650))).turn.status == pb.TURN_STATUS_FAILED


def odd_counts():
    rates, dice = itertools.cycle([1.0, 0.6, 1.4, 0.5]), random.Random(1)
    return {
        "constant": lambda request: 1500,
        "random": lambda request: dice.randrange(1, 5000),
        "a router": lambda request: int(request.tokens * next(rates)),
        "a fortieth": lambda request: request.tokens // 40 + 1,
        "only what is new": lambda request: request.messages[-1].tokens,
        "absurd": lambda request: 100_000 - request.tokens // 100,
    }


@pytest.mark.parametrize("name", odd_counts())
async def test_odd_counts_cost_no_reply_and_few_probes(serve, name):
    count = odd_counts()[name]
    client, model = await serve(script := lambda request: Reply("ok", usage=(count(request), 1)))
    model.probe_script = script
    for _ in range(25):
        await say(client, words(600))
    assert len(model.requests) == 25 and len(model.probes) <= 8


async def test_sessions_share_a_probe(serve):
    client, model = await serve(plain)
    await asyncio.gather(*(say(client, words(2000), f"s{number}") for number in range(10)))
    assert len(model.probes) == 1 and model.probes[0].body["max_tokens"] == 16


@pytest.mark.parametrize(
    ("name", "settings", "probes"),
    [
        ("own", {"may_truncate": False}, 0),
        ("own", {"vendor": "azure", "api_key": lambda: "secret"}, 0),
        ("own", {"api": "anthropic"}, 1),
        ("openai", {}, 1),
    ],
)
async def test_only_a_known_server_goes_without_probes(serve, name, settings, probes):
    with ScriptedModel(plain) as model:
        providers = {name: model.provider(api_key_env="", **settings)}
        client, _ = await serve(providers=providers, **agent(model=f"{name}:any"))
        await say(client, words(5000))
    assert (len(model.requests), len(model.probes)) == (1, probes)


def test_the_vendors_own_addresses_are_known_to_refuse_an_overflow(monkeypatch):
    for variable in ("OPENAI_BASE_URL", "ANTHROPIC_BASE_URL", "OLLAMA_HOST"):
        monkeypatch.delenv(variable, raising=False)
    strict = {
        name
        for name in vendors.SETTINGS
        if vendors.refuses_overflow(Provider(vendor=name, api="anthropic"))
    }
    assert strict == {"openai", "anthropic", "gemini", "azure", "vertex", "bedrock"}


async def test_two_equal_summaries_are_not_taken_for_a_truncation(serve):
    client, _ = await serve(lambda request: "ok", **agent(context_window=10_000))
    for _ in range(24):
        await say(client, words(700))
    assert set(await causes(client)) == {pb.COMPACTION_CAUSE_NEARLY_FULL}


async def test_a_window_that_was_raised_in_the_config_is_used(tmp_path):
    store = str(tmp_path / "sojourn.db")
    with ScriptedModel(plain, window=2000) as model:
        async with ScriptedServer(model, store=store) as server, Client(server.address) as client:
            for _ in range(3):
                await say(client, words(700))
            assert await causes(client) == [pb.COMPACTION_CAUSE_OVERFLOW]

        model.window = 32_000
        larger = ScriptedServer(model, store=store, **agent(context_window=32_000))
        async with larger as server, Client(server.address) as client:
            for _ in range(5):
                await say(client, words(700))
            assert await causes(client) == [pb.COMPACTION_CAUSE_OVERFLOW]


async def test_leaving_out_earlier_images_is_not_taken_for_a_truncation(serve):
    def script(request):
        if sum(len(message.media) for message in request.messages) > 3:
            return Reply(status=413, error="Request exceeds the maximum allowed number of bytes.")
        return plain(request)

    client, model = await serve(script)
    await say(client, words(2000))
    for number in range(4):
        await show(client, PNG + bytes([number]) * 30_000)
    assert not any(s.context_window for s in await bodies(client, "compaction_started"))

    refused = len(model.requests)
    for _ in range(5):
        await say(client, "and then?")
    assert len(model.requests) <= refused + 7, "the refused request is sent again on every turn"
