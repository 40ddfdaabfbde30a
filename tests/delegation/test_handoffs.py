import pytest

from sojourn_server.testing import Call
from tests.acting.support import approve, ended, outcomes, refunds, waits
from tests.delegation.support import play, start, together
from tests.harness import command


def to(agent, **more):
    return Call("handoff", {"agent": agent, **more})


@pytest.fixture
def desk(serve):
    """The default agent can reach billing, and billing the default agent and sales."""

    async def desk(script, **tool):
        agents = {
            "default": {"handoffs": ["billing", "triage"], "tools": ["refund"]},
            "triage": {"handoffs": ["billing"], "max_steps": 5},
            "billing": {"instructions": "Bill.", "handoffs": ["sales"], "tools": ["refund"]},
            "sales": {},
        }
        agents["billing"]["model"] = "scripted:other"
        return await serve(
            script, agents=agents, tools={"refund": {"python": refunds()[0], **tool}}
        )

    return desk


async def test_the_history_stays_the_spec_changes_and_an_event_says_so(desk):
    client, model = await desk(play(top=to("billing", reason="Money.")))
    await client.run("hello")
    assert (await client.run("top")).session.agent.name == "billing"
    await client.run("more")
    _, _, handed, later = model.requests
    assert {(each.model, each.instructions) for each in (handed, later)} == {("other", "Bill.")}
    assert [message.text for message in handed.messages[:3]] == ["hello", "Did hello.", "top"]
    (event,) = [e.handed_off for e in await client.events() if e.HasField("handed_off")]
    assert (event.from_agent, event.agent.name, event.reason) == ("default", "billing", "Money.")


@pytest.mark.parametrize("target", ["sales", "nobody", "default"])
async def test_only_the_agents_own_list_can_be_reached(desk, target):
    client, _ = await desk(play(top=to(target)))
    assert (await client.run("top")).session.agent.name == "default"
    assert await outcomes(client) == ["FAILED"]


async def test_of_two_handoffs_in_one_reply_the_first_holds(desk):
    client, _ = await desk(play(top=together(to("billing"), to("sales"))))
    assert (await client.run("top")).session.agent.name == "billing"


async def test_the_replys_other_calls_end_first_as_the_old_agents(desk):
    script = play(top=together(to("triage"), Call("refund", {"amount": 5})))
    client, _ = await desk(script, review="always")
    await start(client)
    (wait,) = await waits(client)
    assert (await client.session()).agent.name == "default"
    await client.submit(approve(wait))
    assert (await ended(client)).text.endswith("Refunded 5.")
    assert (await client.session()).agent.name == "triage"


async def test_a_cancel_drops_a_handoff_that_has_not_happened(desk):
    script = play(top=together(to("billing"), Call("refund", {"amount": 5})))
    client, _ = await desk(script, review="always")
    await client.run("top")
    await client.submit(command(cancel={}))
    assert (await client.run("more")).session.agent.name == "default"


@pytest.mark.parametrize("route", [["billing"], ["triage", "billing"]], ids=["direct", "by-triage"])
async def test_what_the_client_added_and_took_away_holds_for_later_agents(desk, route):
    client, model = await desk([*map(to, route), "Done."])
    agent = {"tools": {"names": ["handoff"]}, "client_tools": [{"name": "look"}]}
    done = await client.run("top", agent=agent | {"limits": {"max_steps": 7}})
    assert list(model.requests[-1].tools) == ["handoff", "look", "read_result"]
    assert (done.session.agent.name, done.session.agent.limits.max_steps) == ("billing", 7)


async def test_the_clients_output_schema_binds_the_next_agent(desk):
    client, _ = await desk([to("billing"), "{}"])
    done = await client.run("top", agent={"output_schema_json": '{"type": "object"}'})
    assert done.turn.result.output_json == "{}"


async def test_agents_that_pass_a_session_to_and_fro_are_stopped(serve):
    agents = {
        "default": {"instructions": "other", "handoffs": ["other"], "max_steps": 6},
        "other": {"instructions": "default", "handoffs": ["default"], "max_steps": 6},
    }
    client, model = await serve(lambda request: to(request.instructions), agents=agents)
    assert (await client.run("top")).turn.result.failure.reason == "MAX_STEPS"
    assert len(model.requests) == 6
