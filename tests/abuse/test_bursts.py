"""One tenant's burst is not served whole before another tenant's next step."""

import asyncio
import json

import pytest

from sojourn import v1 as pb
from sojourn.adapter.results import result_of
from sojourn_server.memory import MIB
from sojourn_server.models.sse import EventSplitter
from sojourn_server.store.journal import Journal
from sojourn_server.testing import Call, Gate, Reply
from sojourn_server.transports.grpc.intake import Intake
from tests.abuse import test_admission
from tests.harness import command, send, until

node = test_admission.node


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


async def test_a_stalled_reader_keeps_no_place_for_a_deleted_session(node):
    script = ["word " * 100_000, Reply("Never.", hold=(gate := Gate())), "Done."]
    await node.start(script, tenant_defaults={"max_running_turns": 1})
    await node.a.run("hi")
    await node.a.submit(send("again"))
    await gate.reached
    stub, request = await node.stalled(), pb.WatchSessionRequest(session_id="s", after_seq=0)
    reader = stub.WatchSession(request, metadata=node.a.metadata)
    await until(lambda: node.budget.responses.held("a"))
    await node.a.DeleteSession(session_id="s")
    assert (await node.a.run("hi", "other")).turn.result.text == "Done."
    reader.cancel()
