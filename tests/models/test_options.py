"""An agent's request options, and the tools that a provider runs itself."""

import asyncio
import json

import pytest

import sojourn
from sojourn import v1 as pb
from sojourn_server.config import load
from sojourn_server.config.agents import Agent
from sojourn_server.errors import StartupError
from sojourn_server.models import ModelError
from sojourn_server.models.anthropic import MAX_CONTINUATIONS
from sojourn_server.models.tabs import TAB, Tab
from sojourn_server.testing import Call, Reply, ScriptedServer
from tests.models.support import WEATHER, Recorder, answered, prompt

SEARCH = {"type": "web_search", "name": "web_search"}
URL = "https://example.com/a"


def turn(*history, model="p:m", **keys):
    settings = Agent(model="p:m", fallback_models=("q:m",), **keys)
    fields = {"agent": "a", "settings": settings, "hosted_tools": frozenset({"web_search", "code"})}
    return prompt(*history, model=model, tools=[WEATHER], **fields)


async def test_options_merge_deeply_and_reach_only_their_provider(connect):
    models = connect(extra_body={"a": {"x": 1, "y": 1}, "t": {"type": "old", "n": 1}})
    keys = {"extra_body": {"a": {"y": 2}, "t": {"type": "new"}}, "extra_body_for": {"q": {"b": 3}}}
    first, fallback = (json.loads(models.render(turn(model=m, **keys))) for m in ("p:m", "q:m"))
    assert (first["a"], first["t"], "b" in first) == ({"x": 1, "y": 2}, {"type": "new"}, False)
    assert ("a" in fallback, fallback["b"]) == (False, 3)


def test_options_for_an_unknown_provider_are_refused():
    with pytest.raises(StartupError, match="opnai"):
        load({"agents": {"default": {"extra_body_for": {"opnai": {}}}}})


async def test_every_cache_marker_has_the_same_lifetime(model, connect):
    hour = {"type": "ephemeral", "ttl": "1h"}
    marked = {"tools": [SEARCH | {"cache_control": {"type": "ephemeral"}}]}
    await connect("anthropic").complete(turn(cache_ttl="1h", extra_body=marked), Recorder())
    await connect("anthropic", extra_body={"cache_control": hour}).complete(turn(), Recorder())
    for request in model.requests:
        assert request.body["cache_control"] == request.body["system"][0]["cache_control"] == hour


async def test_hosted_tools_join_a_turns_tools_and_no_other_request(model, connect, api):
    models = connect(api, extra_body={"tools": [SEARCH], "web_search_options": {}})
    await models.complete(turn(extra_body={"tools": [{"type": "code"}]}), Recorder())
    await models.complete(prompt(), Recorder())
    own, summary = model.requests
    assert (list(own.tools), own.hosted_tools) == (["weather"], [SEARCH, {"type": "code"}])
    assert not {"tools", "web_search_options"} & summary.body.keys()


async def test_a_search_gives_sources_and_goes_back_to_its_model(model, connect, api):
    model.add(Reply("It rains.", reasoning="Hm", cites=URL, calls=[Call("weather")]))
    models = connect(api, extra_body={"tools": [SEARCH]})
    reply = await models.complete(turn(), Recorder())
    assert [(s.url, reply.text[s.start : s.end]) for s in reply.sources] == [(URL, "It rains.")]
    for name in ("p:m", "q:m"):
        await models.complete(turn("Hello", *answered(reply), model=name), Recorder())
    assert [URL.encode() in r.raw for r in model.requests[1:]] == [api != "openai-chat", False]


async def test_a_paused_turn_goes_on_as_one_reply(model, connect):
    model.add(Reply(cites=URL, finish="paused", usage=(5, 1)))
    model.add(Reply("Found one.", cites=URL, finish="paused", usage=(6, 1)))
    model.add(Reply("It rains.", reasoning="Hm", cites=URL, usage=(7, 2)))
    models = connect("anthropic", extra_body={"tools": [SEARCH]})
    TAB.set(tab := Tab("", "", "reply", models.prices, lambda _: asyncio.sleep(0)))
    reply = await models.complete(turn(), sink := Recorder())
    assert reply.text == sink.text == "Found one.\n\nIt rains."
    assert [reply.text[s.start : s.end] for s in reply.sources] == ["Found one.", "It rains."]
    # The reply's count is read as the size of the context, so it must be no sum.
    assert reply.usage == pb.Usage(input_tokens=7, output_tokens=2)
    assert [record.usage.input_tokens for record in tab.records()] == [5, 6, 7]
    await models.complete(turn("Hello", reply, "Thanks"), Recorder())
    assert [request.raw.count(b'"server_tool_use"') for request in model.requests] == [0, 1, 2, 3]


async def test_a_turn_that_only_pauses_is_unfinished(model, connect):
    model.add(*[Reply(cites=URL, finish="paused")] * (MAX_CONTINUATIONS + 1))
    models = connect("anthropic", retries=0, extra_body={"tools": [SEARCH]})
    with pytest.raises(ModelError, match="pause_turn"):
        await models.complete(turn(), Recorder())
    assert len(model.requests) == MAX_CONTINUATIONS + 1


@pytest.mark.parametrize(("banned", "quotes"), [("passage", []), ("other", ["A passage."])])
def test_an_output_guard_judges_what_a_reply_quotes(banned, quotes):
    def guard(text: str) -> bool:
        return banned not in text

    agent = {"output_guards": [guard], "extra_body": {"tools": [SEARCH]}}
    script, config = [Reply("It rains.", cites=URL)], {"agents": {"default": agent}}
    with (
        ScriptedServer(script, config, api="anthropic") as server,
        sojourn.Client(server.address) as client,
    ):
        session = client.session()
        assert session.call("Weather?").text == "It rains."
        assert [s.quote for e in session.events() for s in e.assistant_message.sources] == quotes
        assert server.model.requests[0].hosted_tools == [SEARCH]
