"""The lists that narrow an agent's tools bind a provider's own tools too."""

import pytest

from sojourn_server.config import load
from sojourn_server.errors import StartupError
from sojourn_server.testing import Call
from tests.history.support import agent, lookup, plain, say, with_tools

SEARCH = {"type": "web_search_20250305", "name": "web_search"}
CODE = {"type": "code_interpreter"}
BOTH = {"tools": [SEARCH, CODE]}
DOCS = {"type": "url", "name": "docs", "url": "https://example.com/mcp"}
FORMS = [
    ("web_search", {"tools": [SEARCH], "tool_choice": {"type": "auto"}}),
    ("web_search", {"tools": [{"type": "web_search_preview_2025_03_11"}], "max_tool_calls": 2}),
    ("web_search", {"tools": [{"type": "openrouter:web_search"}]}),
    ("web_search", {"web_search_options": {}}),
    ("web_search", {"search_parameters": {"mode": "on"}}),
    ("web_search", {"enable_search": True}),
    ("web_search", {"plugins": [{"id": "web"}]}),
    ("google_search", {"tools": [{"google_search": {}}]}),
    ("docs", {"tools": [{"type": "mcp", "server_label": "docs"}]}),
    (
        "docs",
        {"mcp_servers": [DOCS], "tools": [{"type": "mcp_toolset", "mcp_server_name": "docs"}]},
    ),
]


def allow(name, arguments):
    return None


@pytest.mark.parametrize(("name", "body"), FORMS)
async def test_every_form_has_a_name_that_can_be_denied(serve, name, body):
    client, _ = await serve(plain, **agent(extra_body=body))
    await client.CreateSession(session_id="s")
    assert (await client.session()).agent.tools.names == [name]
    for denied, sent in (["other"], True), ([name], False):
        options = {"deny_tools": denied}
        preview = await client.PreviewRequest(session_id="s", input={"text": "hi"}, options=options)
        assert {f'"{field}"' in preview.body_json for field in body} == {sent}


@pytest.mark.parametrize(
    ("narrowing", "left"),
    [
        ({}, [SEARCH, CODE]),
        ({"options": {"deny_tools": ["web_search"]}}, [CODE]),
        ({"options": {"allow_tools": {"names": ["web_search"]}}}, [SEARCH]),
        ({"options": {"allow_tools": {"names": []}}}, []),
        ({"agent": {"tools": {"names": ["lookup", "code_interpreter"]}}}, [CODE]),
        ({"agent": {"tools": {"names": ["lookup"]}}}, []),
    ],
)
async def test_a_client_narrows_the_providers_tools(serve, api, narrowing, left):
    providers = {"scripted": {"extra_body": BOTH}}
    client, model = await serve(plain, api=api, providers=providers, **with_tools(lookup))
    await say(client, "hi", **narrowing)
    assert model.requests[0].hosted_tools == left


@pytest.mark.parametrize(
    "narrowing",
    [
        {"options": {"deny_tools": ["web_search"]}},
        {"agent": {"tools": {"names": ["helper", "code_interpreter"]}}},
    ],
)
async def test_a_subagent_does_not_get_back_what_its_parent_was_denied(serve, narrowing):
    agents = {"default": {"subagents": ["helper"]}, "helper": {}}
    script = [Call("helper", {"task": "Search."}), "Found.", "Done."]
    client, model = await serve(script, providers={"scripted": {"extra_body": BOTH}}, agents=agents)
    await say(client, "hi", **narrowing)
    assert [request.hosted_tools for request in model.requests] == [[CODE]] * 3


async def test_a_hosted_tool_does_not_stand_in_for_one_that_is_reviewed(serve):
    def web_search() -> str:
        """Searches."""

    body = {"tools": [{"type": "web_search"}]}
    client, model = await serve(plain, **with_tools(web_search, review="always", extra_body=body))
    await say(client, "hi")
    assert "web_search" in model.requests[0].tools and not model.requests[0].hosted_tools


@pytest.mark.parametrize(
    ("provider", "keys"),
    [
        ({}, {"extra_body": BOTH}),
        ({}, {"extra_body": BOTH, "unguarded_tools": ["web_search"]}),
        ({}, {"fallback_models": ["openai:m"], "extra_body_for": {"openai": BOTH}}),
        ({"extra_body": BOTH}, {"providers": ["openai"]}),
    ],
)
def test_an_agent_with_tool_guards_must_name_what_they_cannot_check(provider, keys):
    way_out = (
        r'agents.default: .*tool_guards.*unguarded_tools = \["code_interpreter", "web_search"\]'
    )
    with pytest.raises(StartupError, match=way_out):
        load({"providers": {"openai": provider}, **agent(tool_guards=[allow], **keys)})


async def test_tools_that_are_named_as_unguarded_are_offered(serve):
    keys = {"extra_body": BOTH, "unguarded_tools": ["web_search", "code_interpreter"]}
    client, model = await serve(plain, **agent(tool_guards=[allow], **keys))
    await say(client, "hi")
    assert model.requests[0].hosted_tools == [SEARCH, CODE]


@pytest.mark.parametrize("key", ["unguarded_tools", "hosted_tools"])
def test_a_name_that_would_do_nothing_is_refused(key):
    with pytest.raises(StartupError, match=key):
        load(agent(extra_body=BOTH, **{key: ["web_serch"]}))
