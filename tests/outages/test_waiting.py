"""An outage is a wait, for turns and for everything that is built on them."""

import asyncio
import json
import socket

import pytest

from sojourn import v1 as pb
from sojourn_server.testing import Call, Gate, Reply, ScriptedModel, ScriptedServer
from tests.harness import Client, ServerProcess, command, model_config, steer, until
from tests.history.support import (
    agent,
    asks_for_summary,
    bodies,
    export,
    import_,
    lookup,
    say,
    seen,
    with_tools,
    words,
)
from tests.loops.support import start_loop
from tests.outages.support import (
    DOWN,
    FALLBACK,
    Provider,
    begin,
    logged,
    parked,
    poisoned,
    start,
    untouched,
)
from tests.workflows.support import Instance, one_step

HOUR = 3600


@pytest.fixture
def outage(serve, time):
    """`client, model, provider = await outage(**config)`, with due times in the test's hands."""

    async def make(provider=None, **config):
        provider = provider or Provider(DOWN)
        return *await serve(provider, scheduler=False, **config), provider

    return make


async def test_a_turn_says_why_it_waits_hibernates_and_goes_on(outage, time):
    client, model, provider = await outage(hibernate_after=0, **agent(max_steps=1))
    await start(client)
    wait = await parked(client)
    assert (wait.outage.model, wait.outage.failure.reason) == ("scripted:model", "PROVIDER_ERROR")
    assert time.wall.until(wait.outage.give_up_time) == 300 > time.wall.until(wait.expire_time)
    await client.until(lambda session: session.hibernated)
    provider.fault = None
    assert (await time.finish(client)).text == "ok" and seen(model.requests[-1]) == "hi"


async def test_run_turn_waits_through_an_outage(serve):
    client, _ = await serve([DOWN, "Back."], providers={"scripted": {"retries": 0}})
    assert await say(client, "hi") == "Back." and await bodies(client, "wait_started")


async def test_pauses_grow_until_patience_ends(outage, time):
    client, _, _ = await outage()
    await start(client)
    pauses = [time.wall.until((await time.repark(client, 30)).expire_time) for _ in range(9)]
    assert pauses[0] < 3 and 15 <= pauses[-1] <= 30
    await time.passes(client, 30)
    failure = (await client.until(lambda s: not s.active_turn)).last_result.failure
    assert failure.reason == "PROVIDER_ERROR" and await untouched(client)


async def test_time_spent_on_failed_calls_is_not_active_time(outage, time):
    client, model, provider = await outage(**agent(max_active_time=100))
    for attempt in range(3):
        model.add(Reply(status=503, hold=(gate := Gate())))
        await (client.submit(command(retry={})) if attempt else start(client))
        await gate.reached
        time.advance(60)
        gate.open()
        await parked(client)
    provider.fault = None
    assert (await time.finish(client)).text == "ok"


@pytest.mark.parametrize(
    "error",
    [{"error": {"details": [{"retryDelay": "40s"}]}}, "Please try again in 40s."],
    ids=["field", "words"],
)
async def test_a_delay_in_the_body_is_waited_for(outage, time, error):
    client, model, provider = await outage(Provider(Reply(status=429, error=error)))
    await start(client)
    assert 39 <= time.wall.until((await parked(client)).expire_time) <= 41
    provider.fault = None
    assert (await time.finish(client)).text == "ok" and len(model.requests) == 2


async def test_an_address_that_never_answered_fails_a_turn_at_once_but_no_loop(outage):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}/v1"
        client, _, _ = await outage(providers={"scripted": {"base_url": url}})
        assert (await client.run("hi")).turn.result.failure.reason == "PROVIDER_UNREACHABLE"
        await client.submit(start_loop(every={"seconds": 60}))
        assert not (await parked(client)).outage.HasField("give_up_time")


async def test_a_parked_turn_outlasts_a_restart(time, tmp_path):
    settings = {"store": str(tmp_path / "sojourn.db"), "scheduler": False}
    async with ScriptedServer(Provider(DOWN), **settings) as server, Client(server.address) as one:
        await start(one)
        wait = await parked(one)
    async with ScriptedServer(Provider(), **settings) as server, Client(server.address) as two:
        assert await parked(two) == wait
        assert (await time.finish(two)).text == "ok"


async def test_a_parked_turn_can_be_cancelled(outage):
    client, _, _ = await outage()
    await start(client)
    await parked(client)
    await client.submit(command(cancel={}))
    session = await client.session()
    assert session.last_result.status == pb.TURN_STATUS_CANCELLED and not session.waits


async def test_a_parked_turn_can_be_steered_and_paused(outage, time):
    client, model, provider = await outage()
    await start(client, "one")
    await parked(client)
    await client.submit(steer("two"))
    await client.submit(command(pause={}))
    provider.fault, before = None, len(model.requests)
    await time.passes(client, HOUR)
    session = await client.until(lambda session: not session.waits)
    assert session.status == pb.SESSION_STATUS_PAUSED and len(model.requests) == before
    await client.submit(command(resume={}))
    assert (await time.finish(client)).text == "ok"
    assert seen(model.requests[-1]).split() == ["one", "two"]


async def test_another_model_ends_the_wait_at_once(outage):
    client, _, _ = await outage()
    await start(client)
    await parked(client)
    ack = await client.submit(command(update_agent={"agent": {"profile": {"model": "scripted:b"}}}))
    assert not ack.HasField("failure")
    assert (await client.until(lambda s: not s.active_turn)).last_result.text == "ok"


@pytest.mark.parametrize("how", ["fork", "import"])
async def test_a_copy_of_a_parked_session_works(outage, time, how):
    client, _, provider = await outage()
    await start(client)
    wait = await parked(client)
    if how == "fork":
        await client.ForkSession(session_id="s", new_session_id="copy")
    else:
        await import_(client, await export(client), "copy")
    assert await parked(client) == wait
    provider.fault = None
    await client.submit(command(resume={}), "copy")
    assert (await time.finish(client)).text == "ok"
    assert (await time.run(client, "next", "copy")).text == "ok"


def delegating(request):
    if request.results:
        return request.results[0].text
    return Call("helper", {"task": "POISON"}) if request.tools else "helped"


TEAM = {"agents": {"default": {"subagents": ["helper"]}, "helper": {}}}


@pytest.mark.parametrize("attended", [True, False])
async def test_a_subagent_has_the_patience_of_its_parents_turn(outage, time, attended):
    provider = Provider(DOWN, lambda request: not request.tools, delegating)
    client, _, _ = await outage(provider, **TEAM)
    await client.CreateSession(session_id="s")
    await (start(client) if attended else client.submit(start_loop(every={"seconds": 9 * HOUR})))
    wait = await parked(client)
    assert wait.outage.HasField("give_up_time") == attended
    provider.fault = None
    assert "helped" in (await time.finish(client)).text


async def test_a_loop_and_a_workflow_wait_for_hours_and_spend_no_attempt(outage, time):
    client, _, provider = await outage(workflows=one_step(attempts=1))
    instance = await Instance.open(client)
    await begin(client, start_loop(every={"seconds": 99 * HOUR}))
    for _ in range(7):
        await time.repark(client, HOUR)
    provider.fault = None
    assert (await time.finish(client)).text == "ok"
    await time.finish(client, "i")
    assert await instance.output() == "ok"
    assert (await client.ListLoops(session_id="s")).loops[0].iterations == 1


async def test_a_planner_spends_no_attempt(outage, time):
    plan = json.dumps({"stop": True, "delay_seconds": None, "reason": "done"})
    provider = Provider(DOWN, lambda request: request.instructions, lambda _: plan)
    client, _, _ = await outage(provider)
    await begin(client, start_loop(model_planner={}))
    for count in range(1, 8):
        await until(lambda: bodies(client, "loop_plan_failed"), lambda f, n=count: len(f) == n)
        provider.fault = DOWN if count < 7 else None
        await time.passes(client, HOUR)
    (finished,) = await until(lambda: bodies(client, "loop_finished"))
    assert finished.final.status == pb.LOOP_STATUS_COMPLETED


async def test_a_judge_spends_no_attempt(outage, time):
    verdict = json.dumps({"feedback": "", "passed": True})
    provider = Provider(DOWN, lambda request: request.instructions, lambda _: verdict)
    checks = {"j": {"judge": "scripted:model", "criteria": "Good."}}
    client, _, _ = await outage(
        provider, checks=checks, workflows=one_step(attempts=1, checks=["j"])
    )
    instance = await Instance.open(client)
    for count in range(1, 5):
        await until(lambda: bodies(client, "wait_started", "i"), lambda w, n=count: len(w) == n)
        provider.fault = DOWN if count < 4 else None
        await time.passes(client, HOUR)
    assert await instance.output() == verdict


async def test_a_summary_is_waited_for(outage, time):
    provider = Provider(DOWN, asks_for_summary)
    client, _, _ = await outage(provider, **agent(context_window=2000))
    await say(client, words(1000))
    await start(client, words(300))
    for _ in range(4):
        await time.repark(client, 30)
    provider.fault = None
    assert (await time.finish(client)).text == "ok"
    assert await bodies(client, "context_compacted")
    assert not await bodies(client, "content_withdrawn")


@pytest.mark.parametrize(
    ("fault", "lines"), [(DOWN, ("is down", "is back")), (Reply(status=402), ("fails", "again"))]
)
async def test_a_failing_model_is_skipped_and_tried_again(outage, time, caplog, fault, lines):
    client, model, provider = await outage(Provider(fault), **agent(**FALLBACK))
    await say(client, "one")
    time.advance(-HOUR)  # However slow this machine is, no trial comes due by itself.
    before = len(model.requests)
    await say(client, "two", "other")
    provider.fault = None
    time.advance(2 * HOUR)
    await say(client, "three")
    assert [request.model for request in model.requests[before:]] == ["spare", "model"]
    assert [len(logged(caplog, line)) for line in lines] == [1, 1]


@pytest.mark.parametrize("status", [400, 403, 500, 503])
async def test_bad_requests_do_not_mark_a_model_down_for_others(outage, time, caplog, status):
    config = {"agents": {"default": {"patience": 0}, "backed": FALLBACK}}
    client, model, _ = await outage(Provider(Reply(status=status), poisoned), **config)
    await asyncio.gather(*(client.run("POISON", f"bad{number}") for number in range(10)))
    await client.run("POISON", "worse", agent={"name": "backed"})
    await say(client, "hi", agent={"name": "backed"})
    assert model.requests[-1].model == "model" and not logged(caplog, "the model")


async def test_a_reply_that_began_before_an_outage_does_not_end_it(outage, caplog):
    client, model, _ = await outage(**agent(patience=0))
    model.add(Reply(["Slow ", gate := Gate(), "reply"]))
    stream = await client.attach("slow", agent={})
    await start(client, session_id="slow")
    await stream.until(lambda: stream.preview)
    await client.run("hi")
    gate.open()
    assert (await stream.result()).text == "Slow reply"
    assert logged(caplog, "is down") and not logged(caplog, "is back")


@pytest.mark.parametrize("headers", [{}, {"retry-after-ms": "20"}])
async def test_turns_queue_under_a_rate_limit(serve, headers):
    client, model = await serve(Provider())
    model.add(*[Reply(status=429, headers=headers, hold=(gate := Gate()))] * 12)
    texts = asyncio.gather(*(say(client, "hi", f"s{number}") for number in range(12)))
    await model.request(11)
    gate.open()
    assert (await texts, len(model.requests)) == (["ok"] * 12, 24)


async def test_text_from_a_try_that_broke_off_is_not_kept_over_a_wait(outage, time):
    client, _, provider = await outage(Provider(Reply("Half ", drop=True)))
    stream = await client.attach("s", agent={})
    await start(client)
    await stream.next("wait_started")
    await stream.until(lambda: not stream.preview)
    provider.fault = None
    await time.finish(client)
    assert [reply.text for reply in await bodies(client, "assistant_message")] == ["ok"]


async def test_the_default_log_has_one_line_each_way_and_one_for_each_stop(tmp_path):
    more = '[workflows.w.steps.a]\nparticipant = "default"\ntask = "POISON"\nattempts = 1\n'
    with (
        ScriptedModel(provider := Provider(DOWN)) as model,
        ServerProcess(tmp_path, model_config(model) + more) as server,
    ):
        async with Client(server.address) as client:
            turns = asyncio.gather(*(say(client, "hi", f"s{number}") for number in range(30)))
            await until(lambda: "is down" in server.log)
            provider.fault = None
            await turns
            provider.fault = Reply(status=401)
            await (await Instance.open(client)).failure()
            await client.submit(
                start_loop(every={"seconds": 1}, limits={"max_iterations": 1}), "s0"
            )
            await until(lambda: "loop 1" in server.log)
    expected = ["is down", "is back", "fails (BAD_API_KEY)", "'w' failed", "loop 1 has stopped"]
    lines = server.log.splitlines()
    assert len(lines) == 5 and all(map(str.__contains__, lines, expected)), lines


async def test_200_long_turns_resume_at_once_after_a_kill(tmp_path):
    with (
        ScriptedModel(lambda _: Reply(hold=Gate())) as model,
        ServerProcess(tmp_path, model_config(model)) as server,
    ):
        async with Client(server.address) as client:
            await asyncio.gather(*(start(client, "hi", f"s{number}") for number in range(200)))
        await until(lambda: len(model.requests) == 200)
        server.kill()
        server.start()
        assert await until(lambda: len(model.requests) == 400)


async def test_a_stream_says_when_the_session_rests_and_a_parked_one_does_not(outage, time):
    client, _, provider = await outage(**with_tools(lookup, review="always"))
    stream = await client.attach("s", agent={})

    def rests():
        return [update.rested for update in stream.updates if update.HasField("rested")]

    await start(client, "use lookup")
    await stream.next("wait_started")
    provider.fault = None
    await time.passes(client, 60)
    await stream.until(lambda: any(rest.status != pb.SESSION_STATUS_NEW for rest in rests()))
    assert rests()[-1] == pb.Rested(
        status=pb.SESSION_STATUS_WAITING, last_seq=stream.events[-1].seq
    )
    assert stream.events[-1].wait_started.wait.HasField("review")
    await client.submit(command(cancel={}))
    await stream.until(lambda: rests()[-1].status == pb.SESSION_STATUS_FINISHED)
    assert rests()[-1].last_seq == (await client.session()).last_seq
