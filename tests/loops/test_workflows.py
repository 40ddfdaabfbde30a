"""A loop whose iterations are workflows, each a child of the loop's session."""

import json

import pytest

import sojourn
from sojourn import v1 as pb
from sojourn_server import Plan
from sojourn_server.engine.host import Host
from sojourn_server.errors import Fault
from sojourn_server.providers import CheckProvider, ProviderRefused
from sojourn_server.testing import Call, Gate, Reply
from tests.harness import until

VERSION = {
    "type": "object",
    "properties": {"version": {"type": "integer"}},
    "required": ["version"],
}
APPROVAL = {"editor": {"approval": "Publish?"}}


def release(checks=(), **keys):
    step = {"participant": "writer", "task": "Announce.", "inputs": {"it": "input"}}
    return {"release": {"steps": {"draft": step | {"checks": checks, "attempts": 1}}, **keys}}


@pytest.fixture
def releasing(timed):
    async def start(script=None, workflows=None, writer=None, default=None, **config):
        agents = {"default": default or {}, "writer": {"model": "scripted:model", **(writer or {})}}
        return await timed(script, workflows=workflows or release(), agents=agents, **config)

    return start


async def instances(rig):
    found = [each async for each in rig.client.list_sessions(workflows=True)]
    return [await rig.client.workflow(each.id).info() for each in found]


async def test_each_iteration_is_an_instance_whose_output_the_planner_gets(releasing):
    seen = []

    def planner(iteration):
        seen.append(json.loads(iteration.result.output_json))
        return Plan("next", delay="1d", next_input=json.dumps({"version": iteration.number + 1}))

    rig = await releasing(["One.", "Two."], planners={"p": {"python": planner}})
    await rig.session.start_loop(
        workflow="release", input={"version": 1}, planner="p", max_iterations=2
    )
    await rig.clock.advance("3d")
    assert seen == [{"draft": "One."}, {"draft": "Two."}]
    given = [json.loads(each.input_json)["version"] for each in await instances(rig)]
    assert sorted(given) == [1, 2]
    loop = await rig.loop()
    assert (loop.status, loop.iterations) == (pb.LOOP_STATUS_LIMITED, 2)
    (total,) = [each async for each in rig.client.usage()]
    assert loop.usage.output_tokens == total.usage.output_tokens > 0


async def test_a_model_planner_is_shown_the_output_as_whole(releasing):
    rig = await releasing(["One.", '{"stop": true, "reason": "done", "delay_seconds": null}'])
    await rig.session.start_loop(workflow="release", planner=sojourn.ModelPlanner(), unlimited=True)
    await rig.clock.advance(0)
    assert json.loads((await rig.loop()).plan.output_json) == '{"draft":"One."}'


async def test_failed_workflows_are_failed_iterations(releasing):
    checks = {"no": {"python": lambda answer: False}}
    rig = await releasing(lambda _: "Bad.", release(["no"]), checks=checks)
    await rig.session.start_loop(workflow="release", every="1h", unlimited=True)
    await rig.clock.advance("1d")
    loop = await rig.loop()
    assert (loop.status, loop.iterations) == (pb.LOOP_STATUS_INTERRUPTED, 5)
    assert loop.failure.reason == "ATTEMPTS_SPENT"


async def test_a_provider_that_refuses_fails_the_iteration(releasing):
    class Fussy(CheckProvider):
        async def pin(self, settings):
            raise ProviderRefused("not today")

        async def check(self, pin, answer, required):
            return True

    rig = await releasing([], release(["fussy"]), checks={"fussy": {"python": Fussy()}})
    await rig.session.start_loop(workflow="release", every="1h", unlimited=True)
    await rig.clock.advance(0)
    assert (await rig.loop()).failure.reason == "PROVIDER_REFUSED"
    assert not await instances(rig)


@pytest.mark.parametrize("is_announced", [False, True])
async def test_an_iteration_waits_for_a_missing_provider_and_keeps_its_signal(
    releasing, is_announced
):
    class Flaky(CheckProvider):
        is_up = False

        def available(self):
            return self.is_up

        async def check(self, pin, answer, required):
            return True

    checks = {"ci": {"python": (ci := Flaky())}}
    rig = await releasing(["One."], release(["ci"]), checks=checks, default={"max_subagents": 1})
    await rig.session.start_loop(workflow="release", on_signal="tag", unlimited=True)
    await rig.session.signal("tag", {"version": 7})
    await rig.clock.advance("1m")
    (wait,) = (await rig.client.get_session("s")).waits
    assert wait.HasField("provider") and "'ci' is not available" in wait.reason
    ci.is_up = True
    if is_announced:
        rig.server.providers.bind("ci", ci)
        await until(lambda: rig.model.requests)
    await rig.clock.advance(0 if is_announced else "1h")
    (done,) = await instances(rig)
    assert done.status == pb.TURN_STATUS_COMPLETED
    assert json.loads(done.input_json) == {"version": 7}
    assert (await rig.loop()).iterations == 1 and not (await rig.loop()).failure.reason


async def test_a_failed_try_to_pin_can_be_dismissed_twice_and_never_begins(releasing, monkeypatch):
    deliver, refused = Host.deliver, []

    async def twice_and_before_a_late_order(host, request):
        if (order := request.order).HasField("overtaken"):
            await deliver(host, request)
            late = pb.Order(number=order.number - 1, assignment=order.overtaken)
            late.assignment.pins.add(provider="ci", participant="writer", pin_json="{}")
            to = {"tenant": request.tenant, "session_id": request.session_id, "sender": "s"}
            try:
                await deliver(host, pb.DeliverRequest(order=late, **to))
            except Fault as fault:
                refused.append(fault.failure.reason)
        return await deliver(host, request)

    monkeypatch.setattr(Host, "deliver", twice_and_before_a_late_order)
    rig = await releasing(["One."], release(["ci"]), checks={"ci": {"bind_later": True}})
    await rig.session.start_loop(workflow="release", on_signal="tag", unlimited=True)
    await rig.session.signal("tag", {"version": 7})
    await rig.clock.advance("1m")
    assert set(refused) == {"SESSION_DELETED"} and not await instances(rig)
    rig.server.providers.bind("ci", lambda _: True)
    await rig.clock.advance("1h")
    assert [each.status for each in await instances(rig)] == [pb.TURN_STATUS_COMPLETED]


async def test_an_iteration_that_a_late_order_began_is_not_begun_again(releasing, monkeypatch):
    deliver = Host.deliver

    async def after_a_late_order(host, request):
        """A node that had pinned the workflow before it died gets its order through first."""
        if (order := request.order).HasField("overtaken"):
            late = pb.Order(number=order.number - 1, assignment=order.overtaken)
            late.assignment.pins.add(provider="ci", participant="writer", pin_json="{}")
            rig.server.providers.bind("ci", lambda _: True)
            to = {"tenant": request.tenant, "session_id": request.session_id, "sender": "s"}
            await deliver(host, pb.DeliverRequest(order=late, **to))
            await until(lambda: rig.model.requests)
        return await deliver(host, request)

    monkeypatch.setattr(Host, "deliver", after_a_late_order)
    workflows = release(["ci"])
    first = {"participant": "writer", "task": "Tag."}
    workflows["release"]["steps"] = {"tag": first, **workflows["release"]["steps"]}
    rig = await releasing(lambda _: "Done.", workflows, checks={"ci": {"bind_later": True}})
    await rig.session.start_loop(workflow="release", on_signal="tag", unlimited=True)
    await rig.session.signal("tag", {"version": 7})
    await rig.clock.advance("2h")
    assert len(await instances(rig)) == 1
    loop = await rig.loop()
    assert (loop.iterations, loop.failure.reason) == (1, "OUTCOME_UNKNOWN")


async def test_an_approval_outlasts_a_restart_and_is_given_in_the_loops_session(
    releasing, tmp_path
):
    config = {"checks": APPROVAL, "store": str(tmp_path / "db")}
    rig = await releasing(["One."], release(["editor"]), **config)
    await rig.session.start_loop(workflow="release", every="1h", max_iterations=1)
    await rig.clock.advance("1d")
    await rig.server.stop()
    rig = await releasing([], release(["editor"]), clock=rig.clock, **config)
    (wait,) = (await rig.client.get_session("s")).waits
    assert wait.review.answer_json == '"One."'
    await rig.session.approve(wait.id)
    await rig.clock.advance(0)
    assert (await rig.client.get_session("s")).last_result.output_json == '{"draft":"One."}'
    assert len(await instances(rig)) == 1


async def test_stopping_cancels_the_instance_and_deleting_erases_it(releasing):
    rig = await releasing([Reply(["Half", gate := Gate()])])
    await rig.session.start_loop(workflow="release", every="1h", unlimited=True)
    await gate.reached
    await rig.session.stop_loop(1)
    await rig.clock.advance("1d")
    assert [each.status for each in await instances(rig)] == [pb.TURN_STATUS_CANCELLED]
    await rig.session.delete()
    assert not [each async for each in rig.client.list_sessions(workflows=True)]


async def test_an_instance_that_is_cancelled_by_itself_is_no_finished_iteration(releasing):
    rig = await releasing(["One."], release(["editor"]), checks=APPROVAL)
    await rig.session.start_loop(workflow="release", every="1h", unlimited=True)
    await rig.clock.advance(0)
    await rig.client.session((await instances(rig))[0].id).cancel()
    await rig.clock.advance(0)
    result = (await rig.client.get_session("s")).last_result
    assert (result.status, result.output_json) == (pb.TURN_STATUS_CANCELLED, "")


async def test_a_steer_during_an_iteration_becomes_the_next_turn(releasing):
    rig = await releasing([Reply(["One.", gate := Gate()]), "Hello."])
    await rig.session.start_loop(workflow="release", every="1h", unlimited=True)
    await gate.reached
    await rig.session.steer("Are you there?")
    gate.open()
    await rig.clock.advance(0)
    assert [message.text for message in rig.model.requests[1].messages] == ["Are you there?"]


async def test_a_payload_adds_to_the_input_and_a_bad_one_is_refused(releasing):
    rig = await releasing(["One."], release(input_schema=VERSION))
    await rig.session.start_loop(
        workflow="release", input={"channel": "beta"}, on_signal="tag", unlimited=True
    )
    for payload, problem in (({"version": "x"}, "input_schema"), ([1], "both be objects")):
        with pytest.raises(sojourn.InvalidArgumentError, match=problem):
            await rig.session.signal("tag", payload)
    await rig.session.signal("tag", {"version": 7, "channel": "stable"})
    await rig.clock.advance(0)
    (instance,) = await instances(rig)
    assert json.loads(instance.input_json) == {"version": 7, "channel": "beta"}


async def test_redacting_a_signal_reaches_the_input_that_was_made_from_it(releasing):
    rig = await releasing(["One."])
    await rig.session.start_loop(
        workflow="release", input={"a": 1}, on_signal="k", max_iterations=1
    )
    await rig.session.signal("k", {"card": "4111"})
    await rig.clock.advance(0)
    events = [event async for event in rig.session.events()]
    await rig.session.redact(next(e.seq for e in events if e.HasField("loop_signalled")))
    assert not [event async for event in rig.session.events() if "4111" in str(event)]


@pytest.mark.parametrize(
    ("spec", "problem"),
    [
        ({"workflow": "nothing"}, "spec.workflow"),
        ({"input": {"version": "x"}}, "input_schema"),
        ({"agent_can_stop": True}, "agent_can_stop"),
        ({"fresh_context": True}, "fresh_context"),
        ({"max_active_time": 5}, "max_active_time"),
        ({"extra_instructions": "Be brief."}, "extra_instructions"),
    ],
)
async def test_a_bad_spec_names_its_field(releasing, spec, problem):
    rig = await releasing([], release(input_schema=VERSION))
    usual = {"workflow": "release", "input": {"version": 1}, "every": 60, "max_iterations": 1}
    with pytest.raises(sojourn.InvalidArgumentError, match=problem):
        await rig.session.start_loop(**usual | spec)


async def test_the_loops_options_bind_the_participants(releasing):
    seen = []

    def look(context: sojourn.Context) -> str:
        seen.append(context.data)
        return "Seen."

    tools = {"look": {"python": look}, "pay": {"python": look}}
    rig = await releasing([Call("look"), "One."], writer={"tools": ["look", "pay"]}, tools=tools)
    await rig.session.start_loop(
        workflow="release", every=60, max_iterations=1, deny_tools=["pay"], context={"team": 4}
    )
    await rig.clock.advance(0)
    assert seen == [{"team": 4}]
    assert "pay" not in rig.model.requests[0].tools


async def test_the_sessions_budget_covers_its_workflows(releasing):
    rig = await releasing(lambda _: "word " * 100, default={"max_session_tokens": 300})
    await rig.session.start_loop(workflow="release", every="1h", unlimited=True)
    await rig.clock.advance("1d")
    assert (await rig.loop()).failure.reason == "SESSION_BUDGET"
    assert 0 < len(rig.model.requests) <= 3


async def test_a_token_for_some_agents_starts_no_other_even_after_a_reload(releasing, monkeypatch):
    tokens = {}
    for name, agents in {"both": ["default", "writer"], "one": ["default"]}.items():
        monkeypatch.setenv(name.upper(), name * 16)
        tokens[name] = {
            "token_env": name.upper(),
            "scopes": ["chat", "configure"],
            "agents": agents,
        }
    rig = await releasing(["One."], tokens=tokens, token="both" * 16)
    async with sojourn.AsyncClient(rig.server.address, token="one" * 16) as narrow:
        with pytest.raises(sojourn.PermissionDeniedError, match="writer"):
            await narrow.session("s").start_loop(workflow="release", every=60, unlimited=True)
    await rig.session.start_loop(workflow="release", every=60, unlimited=True)
    await rig.clock.advance(0)
    agents = {name: {"model": "scripted:model"} for name in ("default", "writer", "admin")}
    await rig.server.reload(
        agents=agents, workflows=release(participants={"writer": {"agent": "admin"}})
    )
    await rig.clock.advance(60)
    assert (await rig.loop()).failure.reason == "TOKEN_RESTRICTED"
    assert len(rig.model.requests) == 1


async def test_an_imported_loop_goes_on_with_the_instance_that_it_had(releasing, tmp_path):
    rig = await releasing(["One."], release(["editor"]), checks=APPROVAL)
    await rig.session.start_loop(workflow="release", every="1h", max_iterations=1)
    await rig.clock.advance(0)
    await rig.session.export(tmp_path / "s.sojourn")
    there = await releasing([], release(["editor"]), checks=APPROVAL)
    moved = await there.client.import_session(tmp_path / "s.sojourn", id="moved")
    await there.clock.advance(0)
    await moved.approve((await moved.reviews())[0])
    await there.clock.advance(0)
    assert (await moved.info()).last_result.output_json == '{"draft":"One."}'
    assert len(await instances(there)) == 1
