"""Sessions follow the config. Each test restarts a server on one store with another config."""

import contextlib

import pytest

import sojourn
from sojourn import v1 as pb
from sojourn_server import clock
from sojourn_server.testing import Call, ScriptedServer


def look() -> str:
    """Looks."""
    return "seen"


def pay() -> str:
    """Pays."""
    return "paid"


TOOLS = {
    "look": {"python": look},
    "pay": {"python": pay, "review": "always"},
    "charge": {"python": pay, "review": "always"},
    "later": {"python": pay, "review": "always", "background": True},
}


class Site:
    def __init__(self, stack, store):
        self._stack, self._store = stack, str(store)

    def restart(self, *script, others=(), config=(), **default):
        """The keywords are the default agent's section."""
        self._stack.close()
        agents = {"default": default, **dict(others)} if default else dict(others)
        settings = {"tools": TOOLS, "agents": agents, **dict(config)}
        server = ScriptedServer(list(script) or None, settings, store=self._store)
        self.model = self._stack.enter_context(server).model
        self.client = self._stack.enter_context(sojourn.Client(server.address))

    def __getitem__(self, session_id):
        return self.client.session(session_id)

    def sent(self, session_id):
        """The model's request for one more message."""
        self[session_id].call("Hello.")
        return self.model.requests[-1]

    def changes(self, session_id):
        return [e.agent_updated for e in self[session_id].events() if e.agent_updated.by_config]


@pytest.fixture
def site(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Site(stack, tmp_path / "sojourn.db")


def test_the_next_turn_has_the_new_config_and_the_journal_says_so(site):
    site.restart(instructions="Old.", model="scripted:old", temperature=1)
    site.client.session("s", agent="default").call("Hi.")
    before = site["s"].info()
    site.restart(instructions="New.", model="scripted:new", tools=["look"], max_steps=300)
    assert [tool.name for tool in site["s"].tools()] == ["look", "read_result"]
    assert "New." in site["s"].preview_request("Hello.").body_json
    resting = site["s"].info()
    assert resting.hibernated
    assert (resting.last_seq, resting.activity_time) == (before.last_seq, before.activity_time)
    assert resting.agent == before.agent

    request = site.sent("s")
    assert (request.instructions, request.model, "look" in request.tools) == ("New.", "new", True)
    assert "temperature" not in request.body
    site.sent("s")
    (change,) = site.changes("s")
    assert change.agent == site["s"].info().agent
    assert change.agent.limits.max_steps == 300
    old, new = before.agent.revision, change.agent.revision
    assert old != new
    turns = sorted(site["s"].turns(), key=lambda turn: turn.number)
    assert [turn.result.agent_revision for turn in turns] == [old, new, new]


def test_a_restart_with_the_same_agent_writes_nothing(site):
    site.restart(instructions="Same.")
    site.client.session("s", agent="default").call("Hi.")
    site.restart(instructions="Same.", patience=1, others={"new": {}})
    site.sent("s")
    assert not site.changes("s")


def test_overrides_and_restrictions_outlast_a_change_until_they_are_reset(site):
    def locate() -> str:
        """Locates."""
        return "here"

    site.restart(instructions="Old.", model="scripted:old", tools=["look", "pay"])
    session = site.client.session(
        "s",
        instructions="Mine.",
        server_tools=["look"],
        limits=pb.TurnLimits(max_steps=7),
        tools=[locate],
    )
    session.update(temperature=0.25)
    site.restart(instructions="New.", model="scripted:new", tools=["look", "pay", "charge"])
    site["s"].fork(id="fork")
    for session_id in ("s", "fork"):
        request = site.sent(session_id)
        assert (request.instructions, request.model) == ("Mine.", "new")
        assert request.body["temperature"] == 0.25
        assert {*request.tools} == {"look", "locate", "read_result"}
        agent = site[session_id].info().agent
        assert (agent.limits.max_steps, agent.overridden) == (7, ["instructions", "temperature"])

    site["s"].update(reset=["instructions", "temperature"])
    request = site.sent("s")
    assert request.instructions == "New."
    assert "temperature" not in request.body
    with pytest.raises(sojourn.InvalidArgumentError, match="none of instructions, model"):
        site["s"].update(reset=["prompt"])


def test_an_output_schema_stays_until_it_is_reset(site):
    site.restart(instructions="Old.")
    site.client.session("s", output={"type": "integer"}).info()
    site.restart("1", "true", output_schema={"type": "boolean"})
    assert '"integer"' in site.sent("s").instructions
    site["s"].update(reset=["output_schema"])
    assert '"boolean"' in site.sent("s").instructions


def test_a_new_tool_does_not_take_the_place_of_a_clients(site):
    site.restart(instructions="Old.")
    site.client.session("s", tools=[pay]).info()
    site.restart(Call("pay"), "Done.", tools=["pay"])
    assert site.client.session("s").call("Pay.").waits[0].HasField("client_tool")


def test_a_pin_holds_the_spec_and_no_access(site):
    site.restart(instructions="Old.", tools=["look", "pay"], others={"kept": {"pin": True}})
    site.client.session("s", pin=True).info()
    site.client.session("k", agent="kept").info()
    kept = {"instructions": "New.", "pin": True}
    site.restart(instructions="New.", tools=["look", "charge"], others={"kept": kept})
    request = site.sent("s")
    assert (request.instructions, {*request.tools}) == ("Old.", {"look", "read_result"})
    assert not site.sent("k").instructions
    site["s"].fork(1, id="fork")
    site["s"].update(pin=False)
    site["s"].fork(1, id="free")
    assert site.sent("fork").instructions == "Old."
    assert site.sent("s").instructions == site.sent("free").instructions == "New."
    site.restart(instructions="New.", others={"kept": kept | {"pin": False}})
    assert site.sent("k").instructions == "New."


def test_a_turn_under_way_keeps_its_spec_and_loses_only_access(site):
    site.restart(Call("pay"), instructions="Old.", model="scripted:old", tools=["pay", "look"])
    (wait,) = site.client.session("s", agent="default").call("Pay.").waits
    site["s"].cast("And then?")
    site.restart(instructions="New.", model="scripted:new", tools=["pay", "charge"])
    site["s"].approve(wait.id)
    during, after = (site.model.request(number).wait() for number in range(2))
    assert (during.instructions, during.model) == ("Old.", "old")
    assert {*during.tools} == {"pay", "read_result"}
    assert (after.instructions, after.model, "charge" in after.tools) == ("New.", "new", True)


def test_a_turn_under_way_outlives_its_provider(site):
    gone = {"providers": {"gone": {"base_url": "http://127.0.0.1/v1"}}}
    site.restart(Call("pay"), config=gone, instructions="Old.", model="gone:old", tools=["pay"])
    (wait,) = site.client.session("s", agent="default").call("Pay.").waits
    site.restart(instructions="New.", model="scripted:new", tools=["pay"])
    site["s"].approve(wait.id)
    request = site.model.request(0).wait()
    assert (request.instructions, request.model) == ("Old.", "new")


@pytest.mark.parametrize("tool", ["pay", "later"])
def test_a_review_of_a_renamed_tool_is_withdrawn_and_nobody_approves_it(site, tool):
    site.restart(Call(tool), "I have asked.", tools=[tool])
    site.client.session("s", agent="default").call("Pay.")
    (wait,) = site["s"].info().waits
    site.restart(tools=["charge"])
    with pytest.raises(sojourn.FailedPreconditionError) as refusal:
        site["s"].approve(wait.id)
    assert refusal.value.reason == "WAIT_NOT_PENDING"
    assert refusal.value.message.endswith(", because its tool was removed or renamed")
    with pytest.raises(sojourn.FailedPreconditionError, match=r"withdrawn at \S+Z($| \()"):
        site["s"].answer(wait.id, "This needs no reviewer's scope.")
    why = f"the tool {tool} was removed or renamed while the call waited for review"
    assert why in site.model.request(0).wait().raw.decode()
    events = list(site["s"].events())
    (ended,) = [event.wait_ended for event in events if event.HasField("wait_ended")]
    assert (ended.outcome, ended.comment) == (pb.WAIT_OUTCOME_WITHDRAWN, why)
    assert not any(event.HasField("tool_started") for event in events)


def test_a_session_whose_agent_is_gone_says_so_and_can_be_moved(site):
    site.restart(others={"old": {"instructions": "Old."}})
    for session_id in ("moved", "patient"):
        site.client.session(session_id, agent="old", temperature=0.25).info()
    site.restart(others={"new": {"instructions": "New."}})
    for session_id in ("moved", "patient"):
        (wait,) = site[session_id].call("Hello?").waits
        assert wait.reason.startswith("agents.old is not in the server's config")
    site["moved"].update(agent="new", keep_overrides=True)
    request = site.model.request(0).wait()
    assert (request.instructions, request.body["temperature"]) == ("New.", 0.25)
    site["moved"].call("Thanks.")
    site.restart(others={"old": {"instructions": "Back."}})
    assert site.model.request(0).wait().instructions == "Back."


def test_a_handoff_keeps_restrictions_and_a_rewind_undoes_it_across_a_change(site):
    others = {"next": {"instructions": "Next.", "tools": ["look"]}}
    lead = {"tools": ["look", "pay"], "handoffs": ["next"]}
    site.restart(Call("handoff", {"agent": "next"}), "Here.", others=others, **lead)
    site.client.session("s", server_tools=["look", "handoff"], instructions="Mine.").call("Go.")
    others = {"next": {"instructions": "Revised.", "tools": ["look", "pay"]}}
    site.restart(others=others, model="scripted:new", **lead)
    request = site.sent("s")
    assert (request.instructions, "pay" in request.tools) == ("Revised.", False)
    site["s"].rewind(1)
    request = site.sent("s")
    assert (request.instructions, request.model, "pay" in request.tools) == ("Mine.", "new", False)


def test_a_child_follows_within_its_parents_bounds_unless_that_is_pinned(site):
    script = [Call("clerk", {"task": "Look."}), "Looked.", "Done."] * 2
    lead = {"subagents": ["clerk"], "tools": ["pay"], "max_tokens": 5000}
    site.restart(*script, others={"clerk": {"instructions": "Old."}}, **lead)
    site.client.session("free", server_tools=["clerk"]).call("Go.")
    site.client.session("pinned", pin=True).call("Go.")
    site.restart(others={"clerk": {"instructions": "New.", "tools": ["look", "pay"]}}, **lead)
    (free,), (pinned,) = (site.client.list_sessions(parent=each) for each in ("free", "pinned"))
    request = site.sent(free.id)
    assert (request.instructions, {*request.tools}) == ("New.", {"look", "read_result"})
    assert site[free.id].info().agent.limits.max_tokens == free.agent.limits.max_tokens <= 5000
    assert site.sent(pinned.id).instructions == "Old."


def test_an_export_of_an_old_revision_is_taken_in_at_the_present_one(site, tmp_path):
    site.restart(instructions="Old.", tools=["pay"])
    site.client.session("s", temperature=0.25).export(tmp_path / "s")
    site.restart(instructions="New.")
    site.client.import_session(tmp_path / "s", id="copy")
    request = site.sent("copy")
    assert (request.instructions, request.body["temperature"]) == ("New.", 0.25)


def test_a_summary_asks_the_present_model(site):
    site.restart(model="scripted:retired")
    site.client.session("s", agent="default").call("Hi.")
    site.restart("They said hello.", model="scripted:new")
    site["s"].reset(summarize=True)
    assert site.model.request(0).wait().model == "new"


def test_a_loops_next_iteration_follows(site):
    site.restart(instructions="Old.")
    session = site.client.session("s", agent="default")
    session.start_loop("Check.", every="1h", max_iterations=5, signal_key="now")
    session.call("Behind it.")
    site.restart(instructions="New.")
    site["s"].signal("now")
    assert site.model.request(0).wait().instructions == "New."


def test_a_rollback_takes_effect_at_once_even_if_the_clock_has_gone_back(site, monkeypatch):
    for instructions in ("Good.", "Bad.", "Good.", "Bad."):
        site.restart(instructions=instructions)
        site.client.session("s", agent="default").info()
        assert site.sent("s").instructions == instructions
    monkeypatch.setattr("sojourn_server.effects.code.now_ms", lambda: clock.now_ms() - 60_000)
    site.restart(instructions="Good.")
    assert site.sent("s").instructions == "Good."


def test_what_an_update_took_from_a_later_revision_is_rolled_back_with_it(site):
    site.restart(instructions="Good.")
    good = site.client.session("reset", pin=True).info().agent.revision
    site.client.session("lifted", pin=True).info()
    site.restart(instructions="Bad.", max_steps=3)
    bad = site.client.session("new", agent="default").info().agent.revision
    for _ in range(2):
        site["reset"].update(reset=["instructions"])
    site["lifted"].update(lift_restrictions=True)
    mixed = site["reset"].info().agent.revision
    site.restart(instructions="Good.")
    for session_id in ("reset", "lifted"):
        site[session_id].update(pin=False)
        assert site.sent(session_id).instructions == "Good."
        assert site[session_id].info().agent.limits.max_steps != 3
    assert mixed == f"{good}+{bad}"


async def test_a_client_cannot_set_what_the_server_records(serve):
    client, _ = await serve()
    forged = {"revision": "mine", "overridden": ["instructions"]}
    agent = (await client.CreateSession(agent=forged)).session.agent
    assert agent.revision != "mine"
    assert not agent.overridden
