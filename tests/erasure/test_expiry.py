"""Retention keeps the memories that are in use, and no wait for ever."""

import pytest

from sojourn_server.engine.retention import Retention
from tests.erasure.support import CONFIG, MARK, call, memories, running, stored
from tests.erasure.test_erase import HERS, SELECTORS, gone
from tests.harness import command
from tests.operations.support import ids
from tests.operations.test_retention import next_ms


@pytest.fixture
def expire(monkeypatch):
    """Takes the place of the timer, so that a test can run one pass with its own cut-off."""
    found = []

    async def note(retention):
        found.append(retention)

    monkeypatch.setattr(Retention, "keep_expiring", note)
    return lambda before_ms: found[-1].expire(before_ms)


def remembering(scope):
    agents = CONFIG["agents"] | {"default": CONFIG["agents"]["default"] | {"memory": scope}}
    return {"agents": agents, "retention": "1d"}


@pytest.mark.parametrize("scope", ["metadata.user", "owner", "agent"])
async def test_a_memory_lasts_until_no_session_shares_its_scope(tmp_path, expire, scope):
    hers = {"owner": "a/b", "metadata": {"user": "a/b"}}
    async with running(tmp_path, **remembering(scope)) as client:
        await client.run(call("remember", text=MARK), "old", **hers)
        cut_off = await next_ms()
        await client.run("Hello", "active", **hers)
        assert await expire(cut_off) == 1
        await client.run(call("recall"), "active")
        assert MARK in client.model.requests[-1].results[0].text

        cut_off = await next_ms()
        await client.run(
            "Hello", "his", agent={"name": "helper"}, owner="bob", metadata={"user": "bob"}
        )
        assert await expire(cut_off) == 1
        assert await memories(client) == []
        assert MARK.encode() not in stored(tmp_path)


@pytest.mark.parametrize("selector", SELECTORS)
async def test_an_erasure_finds_the_memories_that_outlived_their_sessions(
    tmp_path, expire, selector
):
    async with running(tmp_path, **remembering("agent")) as client:
        await client.run(call("remember", text=MARK), f"chat-{MARK}", **HERS)
        await client.run(call("helper", task=call("remember", text=MARK)), "parent", **HERS)
        await client.run(call("remember", text="his"), "his", owner="bob")
        cut_off = await next_ms()
        for agent in ("default", "helper"):
            await client.run("Hello", agent, agent={"name": agent})
        assert await expire(cut_off) == 3
        assert await memories(client) == ["his", MARK, MARK]

        erased = await client.Erase(**selector)
        assert (erased.sessions, erased.memories) == (0, 2)
        assert await memories(client) == ["his"]
        await gone(tmp_path)


async def test_a_wait_that_nobody_answers_keeps_no_session(tmp_path, expire):
    stuck = {"input": {"text": call("pay", text="a")}, "every": {"seconds": 1}}
    async with running(tmp_path, retention="1d") as client:
        await client.run(call("ask_user", question="Which?"), "question")
        await client.run(call("pay", text="a"), "review")
        await client.run(call("helper", task=call("pay", text="a")), "parent")
        await client.CreateSession(session_id="loop")
        await client.submit(
            command(start_loop={"spec": stuck | {"limits": {"unlimited": True}}}), "loop"
        )
        await client.until(lambda session: session.waits, "loop")
        cut_off = await next_ms()
        await client.run(call("pay", text="a"), "recent")

        await expire(cut_off)
        assert await ids(client) == {"recent"}


async def test_an_erasure_finds_the_memory_of_a_child_that_is_older_than_its_owner(
    tmp_path, expire
):
    async with running(tmp_path, **remembering("agent")) as client:
        await client.run(call("helper", task=call("remember", text=MARK)))
        cut_off = await next_ms()
        await client.submit(command(set_owner={"owner": "ann"}))
        await client.run("Hello", "helper", agent={"name": "helper"})
        assert await expire(cut_off) == 1
        assert (await client.Erase(owner="ann")).memories == 1
        assert await memories(client) == []
