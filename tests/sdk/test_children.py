"""A descendant's tools and reviews need nothing more of a client than a session's own."""

import asyncio
import threading

import pytest

import sojourn
from sojourn_server.testing import Call, ScriptedModel
from tests.delegation.support import ask, play, team, together
from tests.sdk.support import until


@pytest.fixture
def model():
    script = play(
        top=together(ask("middle"), ask("work")),
        middle=ask("work"),
        one=ask("middle"),
        work=Call("look"),
        pay=ask("refund"),
        refund=Call("refund", {"amount": 5}),
    )
    with ScriptedModel(script) as model:
        yield model


@pytest.fixture
def config():
    return team(review="always")[0]


def test_each_descendants_call_runs_once_among_several_clients(client, connect, server, threads):
    calls = []

    def look():
        calls.append(1)
        return "Blue."

    session = client.session(tools=[look])
    turn = session.cast("top")
    rival = connect(server.address).session(session.id, tools=[look])
    replies = [threads.submit(each.wait, turn) for each in (session, rival)]
    assert [reply.result().text for reply in replies] == ["Blue. + Blue."] * 2 and len(calls) == 2


def test_a_client_without_the_tool_waits_while_another_runs_it(client, threads):
    go = threading.Event()

    def look():
        go.wait()
        return "Blue."

    owner = client.session(tools=[look])
    turn = owner.cast("one")
    onlooker = client.session(owner.id)
    assert onlooker.wait(turn).status == "waiting"
    threads.submit(owner.wait, turn)
    until(lambda: onlooker.info().waits[0].client_tool.claimed)
    with onlooker.follow(turn) as stream:
        go.set()
        assert stream.finish().text == "Blue."


def test_a_childs_review_stops_the_call_and_is_answered_in_the_parent(session):
    reply = session.call("pay")
    (wait,) = reply.waits
    assert reply.status == "waiting" and wait.child_session_id
    session.approve(wait, arguments={"amount": 4})
    assert session.wait(reply.turn).text.endswith("Refunded 4.")


async def test_a_descendants_call_that_runs_out_of_time_is_cancelled(server):
    cancelled = asyncio.Event()

    async def look():
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    async with sojourn.AsyncClient(server.address) as client:
        reply = await client.session(tools=[sojourn.Tool(look, timeout=0.5)]).call("one")
        assert "Outcome unknown" in reply.text
        await asyncio.wait_for(cancelled.wait(), 20)
