"""A failed instance goes on, and repeats nothing that has completed."""

import asyncio
import io
from collections import Counter

import pytest

import sojourn
from sojourn import v1 as pb
from sojourn_server import Context
from sojourn_server.testing import Call, Gate, Reply
from tests.harness import command, refusal
from tests.workflows.support import Instance, flow, step


class Shop:
    def __init__(self, *broken):
        self.broken, self.runs, self.keys = set(broken), Counter(), set()

    def ship(self, item: str, context: Context):
        self.runs[item] += 1
        self.keys.add(context.idempotency_key)
        if item in self.broken:
            raise ValueError(f"no {item}")
        return item.upper()

    def step(self, **keys):
        return {"python": self.ship, "for_each": "input", **keys}


async def why_not(instance):
    return (
        await refusal(instance.client.submit(command(retry_workflow={}), instance.id))
    ).details()


async def exported(session):
    await session.export(file := io.BytesIO())
    return file.getvalue()


async def test_only_failed_items_run_again_and_approvals_are_kept(lab, tmp_path):
    shop = Shop("b", "d")
    steps = flow(plan=step(checks=["c"]), ship=shop.step(after=["plan"]), tell=step(after=["ship"]))
    config = {"c": {"approval": "Go?"}, "workflows": steps, "store": str(tmp_path / "db")}
    first = await lab(["Plan."], **config)
    await (instance := await first.open(list("abcd"))).review()
    await instance.failure()
    await first.stop()
    it = await lab(["Told."], **config)
    async with sojourn.AsyncClient(it.address) as client:
        workflow = client.workflow("i")
        shop.broken.remove("b")
        await workflow.retry()
        with pytest.raises(sojourn.WorkflowFailedError, match="1 of its 4 items"):
            await workflow.wait()
        shop.broken.clear()
        for _ in range(2):
            await workflow.retry(command_id="once")
        assert await workflow.wait() == {"plan": "Plan.", "ship": list("ABCD"), "tell": "Told."}
    assert shop.runs == Counter("abbcddd") and len(shop.keys) == 4


async def test_the_blocking_sdk_retries_and_a_participant_keeps_its_conversation(lab):
    workflows = flow(a=step(checks=["c"], attempts=1))
    it = await lab(["bad", "good"], c=lambda answer: answer.value == "good", workflows=workflows)
    await (await it.open()).failure()

    def retry():
        with sojourn.Client(it.address) as client:
            client.workflow("i").retry()
            return client.workflow("i").wait()

    assert await asyncio.to_thread(retry) == {"a": "good"}
    assert (
        len(it.model.requests[1].messages) == 3 and "failed the check" in it.model.requests[1].text
    )


async def test_steps_that_the_failure_cancelled_go_on_where_they_were(lab):
    gate, broken = Gate(), asyncio.Event()

    async def fails_once():
        if not broken.is_set():
            await broken.wait()
            raise ValueError

    def script(request):
        if request.text.startswith("Held"):
            return "Mine."
        return "Resumed." if "now goes on" in request.text else Reply([gate])

    checks = {"first": {"approval": "First?"}, "second": {"approval": "Second?"}}
    steps = flow(a={"python": fails_once}, held=step("Held", checks=list(checks)), slow=step())
    it = await lab(script, checks=checks, workflows=steps)
    await (instance := await it.open()).review()
    await instance.waits("Second?")
    await gate.reached
    broken.set()
    await instance.failure()
    await instance.submit(retry_workflow={})
    assert (await instance.review()).reason == "Second?"
    assert await instance.output() == {"a": None, "held": "Mine.", "slow": "Resumed."}
    assert len(it.model.requests) == 3


async def test_a_call_in_doubt_runs_again_only_when_someone_says_so(lab):
    runs = []

    async def pay():
        runs.append(1)
        if len(runs) == 1:
            await asyncio.Event().wait()

    it = await lab(workflows=flow(a={"python": pay, "timeout": 0.5}))
    instance = await it.open()
    assert (await instance.failure()).reason == "OUTCOME_UNKNOWN"
    await instance.submit(retry_workflow={})
    (wait,) = (await instance.waits("an earlier attempt was cut short")).waits
    assert len(runs) == 1 and wait.step == "a"
    await instance.submit(retry_tool={"wait_id": wait.id})
    assert await instance.output() == {"a": None} and len(runs) == 2


async def test_a_moved_instance_is_retried_with_its_keys(lab):
    shop = Shop("b")
    old, new = [await lab(workflows=flow(a=shop.step())) for _ in range(2)]
    await (await old.open(list("ab"))).failure()
    async with sojourn.AsyncClient(old.address) as one, sojourn.AsyncClient(new.address) as two:
        await two.import_session(io.BytesIO(await exported(one.session("i"))))
        shop.broken.clear()
        await two.workflow("i").retry()
        assert await two.workflow("i").wait() == {"a": ["A", "B"]}
    assert shop.runs == Counter("abb") and len(shop.keys) == 2


async def test_only_a_failed_original_can_be_retried(lab):
    it = await lab(workflows=flow(a=Shop("bad").step(review="always")))
    await (instance := await it.open(["x"])).waits()
    assert "has not ended" in await why_not(instance)
    await instance.submit(cancel={})
    assert "was cancelled" in await why_not(instance)
    await (instance := await it.open([], id="done")).output()
    assert "has completed" in await why_not(instance)
    await (instance := await it.open(["bad"], id="failed")).review()
    await instance.failure()
    fork = (await it.client.ForkSession(session_id="failed")).session
    assert "is a fork" in await why_not(Instance(it.client, fork.id))


async def test_a_redaction_takes_the_input_out_of_calls_and_ends_retries(lab):
    it = await lab(
        workflows=flow(
            a={"python": lambda item: 1, "for_each": "input"},
            b={"command": ["false"], "after": ["a"]},
        )
    )
    await (instance := await it.open(["my-address"])).failure()
    async with sojourn.AsyncClient(it.address) as client:
        await (session := client.session("i")).redact(2)
        assert b"my-address" not in await exported(session)
    assert "redacted" in await why_not(instance)
    assert (await instance.read()).steps[0].status == pb.STEP_STATUS_COMPLETED


async def test_a_message_changes_neither_a_failed_instances_status_nor_its_retry(lab):
    shop = Shop("a")
    it = await lab(["It broke."], workflows=flow(a=shop.step()))
    await (instance := await it.open(["a"])).failure()
    async with sojourn.AsyncClient(it.address) as client:
        await client.session("i").call("Why?")
        assert (await client.get_session("i")).workflow_status == pb.TURN_STATUS_FAILED
    shop.broken.clear()
    await instance.submit(retry_workflow={})
    assert await instance.output() == {"a": ["A"]}


async def test_a_retry_waits_for_a_provider_that_has_gone_before_it_enters_an_attempt(lab):
    it = await lab(c=lambda answer: False, workflows=flow(a=step(checks=["c"], attempts=1)))
    await (instance := await it.open()).failure()
    it.providers.unbind("c")
    before = (await instance.read()).last_seq
    await instance.submit(retry_workflow={})
    # The retry's turn is queued and started, and the wait begins.
    assert (await instance.waits("'c' is not bound")).last_seq == before + 3


async def test_a_participant_cannot_repeat_the_call_that_the_failure_cut_without_a_review(lab):
    paying, failures = asyncio.Event(), [ValueError()]

    async def pay():
        paying.set()
        await asyncio.Event().wait()

    async def fails_once():
        await paying.wait()
        if failures:
            raise failures.pop()

    workflows = flow(a={"python": fails_once}, b=step())
    it = await lab(
        [Call("pay"), Call("pay")],
        tools={"pay": {"python": pay}},
        agents={"default": {"tools": ["pay"]}},
        workflows=workflows,
    )
    await (instance := await it.open()).failure()
    await instance.submit(retry_workflow={})
    await instance.waits("an identical call of pay may already have taken effect")
