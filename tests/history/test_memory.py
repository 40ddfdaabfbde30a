import json

import pytest

from sojourn_server.testing import Call, ScriptedServer
from sojourn_server.tools import recall
from tests.harness import Client, reason, refusal
from tests.history.support import (
    agent,
    export,
    import_,
    order,
    plain,
    say,
)


def obedient(request):
    """Makes the call that the user spells out, and answers with its result."""
    if request.messages[-1].role == "tool":
        return request.results[0].text
    return Call(*json.loads(request.text))


async def use(client, session_id, tool, user="", agent="default", **arguments):
    metadata = {"user": user} if user else {}
    text = json.dumps([tool, arguments])
    return await say(client, text, session_id, metadata=metadata, agent={"name": agent})


async def texts(client, **fields):
    return [memory.text for memory in (await client.ListMemories(**fields)).memories]


async def test_an_agent_has_no_memory_unless_it_asks(serve):
    client, model = await serve(plain)
    await say(client, "hello")
    assert model.requests[0].tools == {}


@pytest.mark.parametrize(
    ("setting", "scope", "sharers"),
    [
        ("session", "session/a", {"a"}),
        ("agent", "agent/default", {"a", "same user", "other user", "no user"}),
        ("metadata.user", "metadata/user/u1", {"a", "same user", "other agent"}),
    ],
)
async def test_a_memory_is_shared_within_its_scope_alone(serve, setting, scope, sharers):
    agents = {name: {"memory": setting, "model": "scripted:m"} for name in ("default", "other")}
    client, _ = await serve(obedient, agents=agents)
    await use(client, "a", "remember", "u1", text="likes tea")
    await order(client, "a", reset={})
    readers = {
        "a": ("u1",),
        "same user": ("u1",),
        "other user": ("u2",),
        "no user": (),
        "other agent": ("u1", "other"),
    }
    found = {id for id, who in readers.items() if "tea" in await use(client, id, "recall", *who)}
    assert found == sharers
    assert await texts(client, scope=scope) == ["likes tea"]


async def test_a_recall_reads_only_new_memories_and_misses_no_change(serve, monkeypatch):
    read, line_of = [], recall.line_of
    monkeypatch.setattr(recall, "line_of", lambda text: read.append(text) or line_of(text))
    client, _ = await serve(obedient, **agent(memory="agent"))

    async def recalled():
        lines = (await use(client, "reader", "recall", query="likes")).splitlines()
        return [line.split()[-1] for line in lines]

    await use(client, "a", "remember", text="likes tea")
    assert await recalled() == await recalled() == ["tea"]
    await use(client, "b", "remember", text="likes rum")
    assert await recalled() == ["rum", "tea"]
    await client.DeleteSession(session_id="b")
    await use(client, "a", "remember", text="likes gin")
    assert await recalled() == ["gin", "tea"]
    assert read == ["likes tea", "likes rum", "likes gin"]


async def test_sessions_that_lack_the_label_remember_nothing(serve):
    client, _ = await serve(obedient, **agent(memory="metadata.user"))
    assert "metadata.user" in await use(client, "a", "remember", text="likes tea")
    assert await texts(client) == []


async def test_memory_never_crosses_tenants(monkeypatch):
    tokens = {}
    for name in ("one", "two"):
        monkeypatch.setenv(name.upper(), f"secret-{name}")
        tokens[name] = {"token_env": name.upper(), "tenant": name, "scopes": ["chat", "admin"]}
    async with (
        ScriptedServer(obedient, tokens=tokens, **agent(memory="agent")) as server,
        Client(server.address, "secret-one") as one,
        Client(server.address, "secret-two") as two,
    ):
        await use(one, "s", "remember", text="likes tea")
        (memory,) = (await one.ListMemories()).memories
        assert "tea" not in await use(two, "s", "recall")
        await use(two, "s", "forget", id=memory.id)
        assert (await two.DeleteMemories(id=memory.id)).deleted == 0
        assert (await two.DeleteMemories(scope=memory.scope)).deleted == 0
        await two.DeleteSession(session_id="s")
        assert (await texts(two), await texts(one)) == ([], ["likes tea"])


async def test_memories_are_paged_and_erased_by_id_by_scope_or_by_their_own_agent(serve):
    client, _ = await serve(obedient, **agent(memory="metadata.user"))
    for text in ("a1", "a2", "a3", "b1", "b2"):
        await use(client, text[0], "remember", text[0], text=text)
    page = await client.ListMemories(page_size=2)
    assert await texts(client, page_token=page.next_page_token) == ["a3", "b1", "b2"]

    assert await use(client, "b", "forget", id=page.memories[0].id) == "There is no such memory."
    assert await use(client, "a", "forget", id=page.memories[0].id) == "Forgotten."
    assert (await client.DeleteMemories(id=page.memories[1].id)).deleted == 1
    assert (await client.DeleteMemories(scope="metadata/user/b")).deleted == 2
    assert reason(await refusal(client.DeleteMemories(scope=""))) == "INVALID_ARGUMENT"
    assert await texts(client) == ["a3"]


@pytest.mark.parametrize(
    ("query", "best"),
    [
        ("what is the user's favourite COLOUR?", "The user's favourite colour is blue"),
        ("用户喜欢喝什么", "用户喜欢喝绿茶"),
        ("cafe\u0301", "The user owns a café"),
    ],
    ids=["a question", "no spaces", "combining accent"],
)
async def test_recall_puts_the_best_match_first(serve, query, best):
    client, _ = await serve(obedient, **agent(memory="agent"))
    for text in (best, "The user is a nurse", "用户住在北京"):
        await use(client, "s", "remember", text=text)
    assert (await use(client, "s", "recall", query=query)).splitlines()[0].endswith(best)


async def test_a_fact_that_is_remembered_twice_is_recalled_once(serve):
    client, _ = await serve(obedient, **agent(memory="agent"))
    for session_id in ("a", "a", "b"):
        await use(client, session_id, "remember", text="likes tea")
    assert (await use(client, "a", "recall", query="tea")).count("likes tea") == 1


@pytest.mark.parametrize("how", ["fork", "export"])
async def test_a_sessions_own_memory_goes_with_its_copy(serve, how):
    client, _ = await serve(obedient, **agent(memory="session"))
    await use(client, "s", "remember", text="likes tea")
    if how == "fork":
        await client.ForkSession(session_id="s", new_session_id="copy")
    else:
        await import_(client, await export(client), "copy")
    await client.DeleteSession(session_id="s")
    assert "likes tea" in await use(client, "copy", "recall")
