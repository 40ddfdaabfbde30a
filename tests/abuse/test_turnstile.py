"""One tenant's work is not served whole before another tenant's next step."""

import asyncio
import contextlib
import itertools
import math
import random

import pytest

from sojourn_server import turnstile
from sojourn_server.testing import Call
from sojourn_server.turnstile import CREDIT, LEAST_STEP, QUANTUM, STRANGERS, Turnstile
from tests.abuse import test_admission
from tests.harness import refusal

node = test_admission.node
FREE_STEPS, STEPS_IN_A_QUANTUM = round(CREDIT / LEAST_STEP), round(QUANTUM / LEAST_STEP)
PASS = LEAST_STEP / 4


class Clock:
    """It moves only with each pass of the loop, and by what a step says that it takes."""

    def __init__(self):
        self.now, self.cpu, self.passes = 1000.0, 0.0, 0

    def spend(self, seconds):
        self.now += seconds
        self.cpu += seconds

    async def tick(self):
        while True:
            self.now += PASS
            self.passes += 1
            await asyncio.sleep(0)


@pytest.fixture
async def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(turnstile, "monotonic", lambda: clock.now)
    monkeypatch.setattr(turnstile, "thread_time", lambda: clock.cpu)
    monkeypatch.setattr(turnstile, "_TIMER_RESOLUTION", math.inf)
    ticking = asyncio.create_task(clock.tick())
    yield clock
    ticking.cancel()


def calls(stile, tenant, count, passed):
    async def enter(number):
        await stile.enter(tenant)
        passed.append((tenant, number))

    return [asyncio.create_task(enter(number)) for number in range(count)]


def jobs(stile, clock, tenant, count, steps, cost):
    """Each gives the time at which it ended."""

    async def work():
        for _ in range(steps):
            clock.spend(cost)
            await asyncio.sleep(0)
        return clock.now

    return [asyncio.create_task(stile.run(tenant, work)) for _ in range(count)]


async def test_a_burst_of_calls_goes_on_in_order_while_another_tenant_walks_through(clock):
    stile, passed = Turnstile(shared=True), []
    tasks = calls(stile, "a", 300, passed) + calls(stile, "b", 1, passed)
    await asyncio.sleep(0)
    assert passed[-1] == ("b", 0) and len(passed) <= FREE_STEPS + 2
    while (before := len(passed)) < 301:
        await asyncio.sleep(0)
        assert len(passed) <= before + STEPS_IN_A_QUANTUM
    await asyncio.gather(*tasks)
    assert [number for tenant, number in passed if tenant == "a"] == list(range(300))


@pytest.mark.parametrize(("count", "cost"), [(2000, LEAST_STEP), (100, 0.002), (8, 0.03)])
@pytest.mark.parametrize("abusers", ["a", "abc"])
async def test_work_that_is_under_way_hardly_delays_a_turn(clock, abusers, count, cost):
    stile = Turnstile(shared=True)
    load = [task for name in abusers for task in jobs(stile, clock, name, count, 10, cost)]
    await asyncio.sleep(0)
    began = clock.now
    ended = await jobs(stile, clock, "bystander", 1, 30, LEAST_STEP)[0]
    assert ended - began < 0.015 + 2 * len(abusers) * cost
    assert not any(task.done() for task in load)
    await asyncio.gather(*load)


async def test_tenants_in_line_get_equal_time_however_many_tasks_they_have(clock):
    stile, began = Turnstile(shared=True), clock.now
    many, few = jobs(stile, clock, "a", 1000, 2, 0.0005), jobs(stile, clock, "b", 10, 20, 0.0005)
    assert max(await asyncio.gather(*few)) - began < 0.35
    await asyncio.gather(*many)


async def test_a_tenant_that_is_alone_gets_nearly_all_of_the_loop(clock):
    began = clock.now
    await asyncio.gather(*jobs(Turnstile(shared=True), clock, "a", 200, 10, 0.0005))
    assert clock.cpu / (clock.now - began) > 0.75


async def test_a_new_call_gets_in_although_its_tenants_work_never_ends(clock):
    stile = Turnstile(shared=True)
    load = jobs(stile, clock, "a", 100, 10**9, 0.0005)
    await asyncio.sleep(0)
    began = clock.now
    await stile.enter("a")
    assert clock.now - began < 0.01
    for task in load:
        task.cancel()
    await asyncio.wait(load)


async def test_a_step_that_only_waited_for_the_processor_costs_its_tenant_nothing(clock):
    async def stalled():
        clock.now += 1
        before = clock.passes
        await asyncio.sleep(0)
        return clock.passes - before

    assert await Turnstile(shared=True).run("a", stalled) == 1


@pytest.mark.parametrize("tenant", ["only", STRANGERS])
async def test_with_one_tenant_only_strangers_wait(clock, tenant):
    tasks = calls(Turnstile(shared=False), tenant, 300, passed := [])
    await asyncio.sleep(0)
    assert len(passed) == (FREE_STEPS + 1 if tenant == STRANGERS else 300)
    await asyncio.gather(*tasks)


async def test_a_full_line_lets_its_first_through(clock, monkeypatch):
    monkeypatch.setattr(turnstile, "LONGEST_LINE", 10)
    tasks = calls(Turnstile(shared=True), "a", 300, passed := [])
    await asyncio.sleep(0)
    await asyncio.sleep(0)
    assert len(passed) == 290
    await asyncio.gather(*tasks)


async def test_tenants_that_have_left_are_forgotten(clock):
    stile = Turnstile(shared=True)
    for number in range(5000):
        await stile.enter(str(number))
        clock.spend(LEAST_STEP)
    assert len(stile._shares) < 200


@pytest.mark.parametrize("seed", range(5))
async def test_work_that_is_cancelled_in_line_cleans_up_and_does_nothing_more(clock, seed):
    stile, chance, lock = Turnstile(shared=True), random.Random(seed), asyncio.Lock()
    cancelled, begun, cleaned = set(), set(), set()

    async def work(number):
        begun.add(number)
        try:
            for _ in range(5):
                async with lock if chance.random() < 0.1 else contextlib.nullcontext():
                    assert number not in cancelled
                    clock.spend(chance.choice([0, 0.0002, 0.003]))
                    await asyncio.sleep(0)
        finally:
            cleaned.add(number)

    tenants = itertools.cycle("abc")
    tasks = [asyncio.create_task(stile.run(next(tenants), work, n)) for n in range(300)]
    for number in chance.choices(range(300), k=200):
        for _ in range(chance.randrange(10)):
            await asyncio.sleep(0)
        if tasks[number].cancel():
            cancelled.add(number)
    await asyncio.wait(tasks)
    assert {number for number, task in enumerate(tasks) if task.cancelled()} == cancelled
    assert all(task.cancelled() or not task.exception() for task in tasks)
    assert begun == cleaned and not lock.locked()


async def test_a_cancel_does_not_wait_in_line(clock):
    stile = Turnstile(shared=True)
    load = jobs(stile, clock, "a", 1000, 3, LEAST_STEP)
    await asyncio.sleep(0)
    load[-1].cancel()
    before = clock.passes
    await asyncio.wait(load[-1:])
    assert load.pop().cancelled() and clock.passes - before <= 3
    await asyncio.gather(*load)


@pytest.fixture
def stuck(monkeypatch):
    """While the list holds a tenant's name, that tenant is in a line that does not move."""
    names, walks, begin = [], Turnstile._walks, turnstile._Share.begin_quantum
    shares = set()

    def walking(self, share, now):
        shares.update(self._share(name) for name in names)
        return not (names and share in shares) and walks(self, share, now)

    def beginning(share, now):
        if not (names and share in shares):
            begin(share, now)

    monkeypatch.setattr(Turnstile, "_walks", walking)
    monkeypatch.setattr(turnstile._Share, "begin_quantum", beginning)
    return names


async def test_a_result_that_waits_in_line_does_not_time_out(node, stuck):
    async def pay() -> str:
        """Pays."""
        stuck.append("a")
        # The call's own timer is due before this one.
        asyncio.get_running_loop().call_later(0.6, stuck.clear)
        return "Paid."

    def script(request):
        return request.results[0].text if request.results else Call("pay", {})

    tools = {"pay": {"python": pay, "timeout": 0.5}}
    await node.start(script, agents={"default": {"tools": ["pay"]}}, tools=tools)
    assert (await node.a.run("hi")).turn.result.text == "Paid."


async def test_calls_rounds_effects_and_strangers_pass_the_turnstile(node, monkeypatch):
    passed, enter, run = [], Turnstile.enter, Turnstile.run

    def entering(self, tenant):
        passed.append((tenant, "call"))
        return enter(self, tenant)

    def running(self, tenant, work, *args, **keywords):
        passed.append((tenant, work.__qualname__.partition(".")[0]))
        return run(self, tenant, work, *args, **keywords)

    monkeypatch.setattr(Turnstile, "enter", entering)
    monkeypatch.setattr(Turnstile, "run", running)
    await node.start()
    await refusal(node.nobody.run("hi"))
    await node.a.run("hi")
    kinds = "call", "Route", "LiveSession", "EffectTasks", "LiveSession"
    assert passed == [(STRANGERS, "call"), *(("a", kind) for kind in kinds)]
