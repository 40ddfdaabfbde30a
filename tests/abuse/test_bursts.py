"""One tenant's burst is not served whole before another tenant's next step."""

import asyncio
import json

import pytest

from sojourn import v1 as pb
from sojourn.adapter.results import result_of
from sojourn_server import turnstile
from sojourn_server.memory import MIB
from sojourn_server.models.sse import EventSplitter
from sojourn_server.store.journal import Journal
from sojourn_server.testing import Call, Reply
from sojourn_server.transports.grpc.intake import Intake
from sojourn_server.turnstile import FREE_PASSAGES, STRANGERS, Turnstile
from tests.abuse import test_admission
from tests.harness import command, refusal, send, until

node = test_admission.node


@pytest.fixture
def still(monkeypatch):
    """The clock stands still, so that every pass is idle and no window ends."""
    monkeypatch.setattr(turnstile, "monotonic", lambda: 1.0)


def burst(stile, tenant, count, passed):
    async def enter(number):
        await stile.enter(tenant)
        passed.append((tenant, number))

    return [asyncio.create_task(enter(number)) for number in range(count)]


async def test_a_burst_goes_on_one_by_one_and_in_order_while_another_tenant_walks_through(still):
    stile, passed = Turnstile(shared=True), []
    tasks = burst(stile, "a", 100, passed) + burst(stile, "b", 1, passed)
    await asyncio.sleep(0)
    assert passed == [*(("a", number) for number in range(FREE_PASSAGES)), ("b", 0)]
    while (before := len(passed)) < 101:
        await asyncio.sleep(0)
        assert len(passed) <= before + 1
    await asyncio.gather(*tasks)
    assert [number for tenant, number in passed if tenant == "a"] == list(range(100))


async def test_lines_take_turns_and_skip_those_who_have_left(still):
    stile, passed = Turnstile(shared=True), []
    tasks = burst(stile, "a", 100, passed) + burst(stile, "b", FREE_PASSAGES + 3, passed)
    await asyncio.sleep(0)
    tasks.pop(FREE_PASSAGES).cancel()
    await asyncio.gather(*tasks)
    assert "".join(tenant for tenant, _ in passed[2 * FREE_PASSAGES :][:7]) == "abababa"


@pytest.mark.parametrize(("tenant", "at_once"), [("only", 100), (STRANGERS, FREE_PASSAGES)])
async def test_with_one_tenant_only_strangers_wait(still, tenant, at_once):
    tasks = burst(Turnstile(shared=False), tenant, 100, passed := [])
    await asyncio.sleep(0)
    assert len(passed) == at_once
    await asyncio.gather(*tasks)


async def test_a_tenant_that_waits_for_each_answer_never_stands_in_line(still):
    stile = Turnstile(shared=True)
    for _ in range(10 * FREE_PASSAGES):
        with pytest.raises(StopIteration):
            stile.enter("a", call=True).send(None)
        stile.asked("a")
        stile.answered("a")


async def test_a_full_line_lets_its_first_through(still, monkeypatch):
    monkeypatch.setattr(turnstile, "LONGEST_LINE", 10)
    tasks = burst(Turnstile(shared=True), "a", 100, passed := [])
    await asyncio.sleep(0)
    await asyncio.sleep(0)
    assert len(passed) == 90
    await asyncio.gather(*tasks)


async def test_a_line_moves_on_a_loop_that_is_never_idle(monkeypatch):
    monkeypatch.setattr(turnstile, "_IDLE_PASS", 0)
    stile = Turnstile(shared=True)
    async with asyncio.timeout(60):
        await asyncio.gather(*(stile.enter("a", call=True) for _ in range(100)))
    await until(lambda: not stile._lines)


async def test_calls_rounds_effects_and_strangers_pass_the_turnstile(node, monkeypatch):
    entered, enter = [], Turnstile.enter

    async def noted(self, tenant, *, call=False):
        entered.append((tenant, call))
        await enter(self, tenant, call=call)

    monkeypatch.setattr(Turnstile, "enter", noted)
    await node.start()
    await refusal(node.nobody.run("hi"))
    await node.a.run("hi")
    assert entered == [(STRANGERS, True), ("a", True), *[("a", False)] * 3]


async def test_watchers_without_room_do_not_each_hold_a_large_reply(node, monkeypatch):
    reading, most, page = set(), [0, 0], Journal.page

    async def counted(*args):
        reading.add(asyncio.current_task())
        most[0] = max(most[0], len(reading))
        most[1] = max(most[1], node.budget.responses.held("a"))
        try:
            return await page(*args)
        finally:
            reading.remove(asyncio.current_task())
            looked.add(asyncio.current_task())

    looked = set()
    monkeypatch.setattr(Journal, "page", counted)
    await node.start(lambda _: Reply(["word " * 100_000]), max_memory_mib=64)
    await node.a.CreateSession(session_id="s")
    stub, request = await node.stalled(), pb.WatchSessionRequest(session_id="s")
    watches = [stub.WatchSession(request, metadata=node.a.metadata) for _ in range(100)]
    await asyncio.gather(*(watch.read() for watch in watches))
    await node.a.run("hi", "s")
    await until(lambda: len(looked) >= 80)
    assert most[0] <= 5 and most[1] < 2 * node.budget.responses.size


async def test_calls_that_wait_for_earlier_results_to_be_stored_all_run(node):
    ran = []

    async def give() -> str:
        """Gives a long text."""
        ran.append(True)
        return "word " * 100_000

    def script(request):
        return "Done." if request.results else Reply(calls=[Call("give", {})] * 60)

    agents = {"default": {"tools": ["give"], "context_window": 100_000_000}}
    await node.start(script, max_memory_mib=8, agents=agents, tools={"give": {"python": give}})
    assert (await node.a.run("hi")).turn.result.text == "Done."
    assert len(ran) == 60


async def test_large_commands_are_read_a_few_at_a_time(node, monkeypatch):
    reading, counts, read = set(), [], Intake.read

    async def counted(*args, **keywords):
        reading.add(asyncio.current_task())
        counts.append(len(reading))
        try:
            return await read(*args, **keywords)
        finally:
            reading.remove(asyncio.current_task())

    await node.start()
    await node.a.CreateSession(session_id="s")
    await node.a.submit(command(pause={}), "s")
    monkeypatch.setattr(Intake, "read", counted)
    await asyncio.gather(*(node.a.submit(send("x" * MIB), "s") for _ in range(10)))
    assert len(counts) == 10 and max(counts) <= 2


def test_a_large_value_is_written_as_a_small_one_is():
    rows = [{"id": index, "name": "é", "share": 0.5, "none": None} for index in range(20_000)]
    assert result_of(rows).content == json.dumps(rows, ensure_ascii=False)


@pytest.mark.parametrize("cut", range(1, 32))
def test_events_are_the_same_wherever_a_read_ends(cut):
    stream, splitter = b"data: {1}\n\n\ndata: {2}\n\ndata: 3\n\n", EventSplitter()
    assert splitter.feed(stream[:cut]) + splitter.feed(stream[cut:]) == [b"{1}", b"{2}", b"3"]
