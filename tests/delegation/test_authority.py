"""A child is no way round a turn's list of tools, and a copy of one is no way round its depth."""

import pytest

from sojourn_server.testing import Call
from tests.delegation.support import ask, children, everyone, play, team
from tests.erasure.support import exported, imported


def tool():
    """Does something."""


def agents(**lead):
    tools = {name: {"python": tool} for name in ("pay", "look", "own")}
    default = {"tools": ["pay", "look"], "subagents": ["helper"], **lead}
    helper = {"tools": list(tools), "subagents": ["leaf"], "memory": "agent"}
    others = {"helper": helper, "leaf": {"tools": list(tools)}, "bare": {"subagents": ["helper"]}}
    return {"tools": tools, "agents": {"default": default, **others}}


def offered(model, text):
    return {*next(r for r in model.requests if r.text == text).tools} - {"read_result"}


async def test_a_child_loses_what_the_list_kept_from_its_parent_and_keeps_its_own(serve):
    script = play(top=ask("middle"), middle=ask("work", "leaf"))
    client, model = await serve(script, **agents(memory="agent"))
    await client.run("top", options={"allow_tools": {"names": ["helper", "look", "recall"]}})
    (child,) = await children(client)
    await client.run("directly", child.id)
    assert offered(model, "work") == {"look", "own"}
    for text in ("middle", "directly"):
        assert offered(model, text) == {"look", "own", "leaf", "recall"}


async def test_a_handoff_to_an_agent_without_the_tool_does_not_hide_it_from_the_list(serve):
    script = [Call("handoff", {"agent": "bare"}), ask("work"), "Done.", "Done."]
    client, model = await serve(script, **agents(handoffs=["bare"]))
    await client.run("top", options={"allow_tools": {"names": ["handoff", "helper"]}})
    assert {"pay", "look", "own"} & offered(model, "work") == {"own"}


@pytest.mark.parametrize("copy", ["fork", "import"])
@pytest.mark.parametrize(("lead", "helper"), [(3, 6), (6, 3)])
async def test_a_copy_of_a_child_stays_as_deep_as_the_child_was(serve, copy, lead, helper):
    config, _ = team({"max_depth": lead}, {"max_depth": helper})
    client, _ = await serve(play(top=ask("work"), down=ask("down")), **config)
    await client.run("top")
    (original,) = await children(client)
    # The second copy is of the first one's child.
    for name, levels in (("first", 2), ("second", 1)):
        if copy == "fork":
            await client.ForkSession(session_id=original.id, new_session_id=name)
        else:
            await imported(client, await exported(client, original.id), name)
        before, copied = len(await everyone(client)), await children(client, name)
        assert "max_depth" in (await client.run("down", name)).turn.result.text
        assert len(await everyone(client)) - before == levels
        known = {child.id for child in copied}
        (original,) = (child for child in await children(client, name) if child.id not in known)
