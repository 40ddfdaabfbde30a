"""Callers are known by their headers, and what they make the node hold is bounded by bytes."""

import asyncio
import contextlib
import gc
import io
import os
import sys

import grpc
import pytest
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from grpc_health.v1 import health_pb2, health_pb2_grpc

import sojourn
from sojourn import v1 as pb
from sojourn.v1.service_pb2_grpc import SessionServiceStub
from sojourn_server import assembly, memory
from sojourn_server.api.service import SERVICE
from sojourn_server.core.context.prompt import Entry
from sojourn_server.core.state import State
from sojourn_server.effects.history import History
from sojourn_server.engine.feed import Feed
from sojourn_server.engine.session import LiveSession
from sojourn_server.memory import MIB
from sojourn_server.testing import Call, Gate, Reply, ScriptedServer
from sojourn_server.transports.grpc import sockets
from sojourn_server.transports.grpc.intake import Intake
from tests.harness import PATIENCE, Client, command, reason, refusal, send, until
from tests.history.support import export

EXHAUSTED = grpc.StatusCode.RESOURCE_EXHAUSTED
ROOMY = {"default": {"context_window": 100_000_000}}


class Node:
    """A server with the tenants `a` and `b`, and its budget."""

    async def start(self, script=lambda _: "Done.", **config):
        scopes = ["chat", "configure", "admin"]
        tokens = {n: {"token_env": f"TOKEN_{n}", "tenant": n, "scopes": scopes} for n in "ab"}
        server = ScriptedServer(script, tokens=tokens, **{"agents": ROOMY} | config)
        await self.stack.enter_async_context(server)
        self.address, self.model = server.address, server.model
        self.a, self.b, self.nobody = [await self.client(name) for name in ("a", "b", "")]
        return self

    async def client(self, tenant):
        return await self.stack.enter_async_context(Client(self.address, tenant * 32))

    async def stalled(self):
        """A stub whose calls take 64 KiB each, until they are read."""
        options = [("grpc.http2.bdp_probe", 0), ("grpc.use_local_subchannel_pool", 1)]
        channel = grpc.aio.insecure_channel(self.address, options)
        return SessionServiceStub(await self.stack.enter_async_context(channel))

    def held(self):
        return {name: pool.used for name, pool in vars(self.budget).items() if pool.used}


@pytest.fixture
async def node(monkeypatch):
    node = Node()

    def budget(config):
        node.budget = memory.Budget(config)
        return node.budget

    monkeypatch.setattr(assembly, "Budget", budget)
    for name in "ab":
        monkeypatch.setenv(f"TOKEN_{name}", name * 32)
    async with contextlib.AsyncExitStack() as node.stack:
        yield node


def image(size):
    return {"media_type": "image/png", "data": b"\x89PNG\r\n\x1a\n" + os.urandom(size)}


def retry_delay(error):
    status = Status.FromString(dict(tuple(error.trailing_metadata()))["grpc-status-details-bin"])
    return RetryInfo.FromString(status.details[1].value).retry_delay.ToSeconds()


async def test_every_rpc_is_refused_from_its_headers_alone(node):
    await node.start()
    paths = [f"/{SERVICE.full_name}/{method.name}" for method in SERVICE.methods]
    paths.append("/sojourn.v1.NodeService/Deliver")
    paths.append("/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo")
    for path in paths:
        # No request is ever sent.
        call = node.nobody.channel.stream_stream(path)(timeout=PATIENCE)
        assert await call.code() == grpc.StatusCode.UNAUTHENTICATED, path


async def test_a_call_that_ends_without_a_request_is_refused(node):
    await node.start()
    call = node.a.channel.stream_unary(f"/{SERVICE.full_name}/ListSessions")
    assert reason(await refusal(call(iter(()), metadata=node.a.metadata))) == "BAD_REQUEST"


async def test_a_compressed_request_is_refused(node):
    await node.start()
    request = pb.RunTurnRequest(input={"text": "x" * MIB})
    call = node.a.stub.RunTurn(request, metadata=node.a.metadata, compression=grpc.Compression.Gzip)
    assert (await refusal(call)).code() == grpc.StatusCode.UNIMPLEMENTED


async def test_health_needs_no_token_and_gets_little_room(node):
    await node.start()
    health = health_pb2_grpc.HealthStub(node.nobody.channel)
    assert reason(await refusal(health.Check(health_pb2.HealthCheckRequest(service="x" * 5000))))
    watches = [health.Watch(health_pb2.HealthCheckRequest(service=f"{n}")) for n in range(100)]
    await asyncio.gather(*(watch.read() for watch in watches))
    assert reason(await refusal(health.Check(health_pb2.HealthCheckRequest()))) == "STREAM_LIMIT"
    other = await health_pb2_grpc.HealthStub(node.b.channel).Check(health_pb2.HealthCheckRequest())
    assert other.status == other.SERVING


async def test_large_turns_wait_for_room_while_small_ones_and_other_tenants_pass(node):
    gate, at_once = Gate(), []

    def script(request):
        if "large" not in request.text:
            return "Done."
        at_once.append(request)
        return Reply("Done.", hold=gate)

    await node.start(script, max_memory_mib=64)
    for n in range(8):
        message = {"text": "large", "attachments": [image(MIB)]}
        await node.a.CreateSession(session_id=f"s{n}")
        await node.a.submit(command(send={"input": message}), f"s{n}")
    await until(lambda: len(at_once) >= 2)
    assert (await node.a.run("hi", "small")).turn.result.text == "Done."
    assert (await node.b.run("word " * 50_000)).turn.result.text == "Done."
    await node.a.submit(command(cancel={}), "s7")
    await node.a.DeleteSession(session_id="s6")
    assert len(at_once) <= 3
    assert node.budget.work.held("a") <= node.budget.work.size
    gate.open()
    for n in range(6):
        await node.a.until(lambda session: session.status == pb.SESSION_STATUS_FINISHED, f"s{n}")
    assert len(at_once) == 6


async def test_the_largest_requests_pass_one_by_one_in_the_smallest_budget(node):
    await node.start(max_memory_mib=1)
    turns = [node.a.RunTurn(input={"text": "x", "attachments": [image(2 * MIB)]}) for _ in range(2)]
    assert [each.turn.result.text for each in await asyncio.gather(*turns)] == ["Done."] * 2


async def test_a_request_with_no_room_is_refused_with_a_delay(node, monkeypatch):
    monkeypatch.setattr("sojourn_server.transports.grpc.intake.PATIENCE", 0.01)
    await node.start(tenants={"a": {"max_memory_mib": 16}})
    with node.budget.requests.claim("a") as claim:
        claim.set(4 * MIB)
        error = await refusal(node.a.run("x" * MIB))
        assert (error.code(), reason(error), retry_delay(error)) == (EXHAUSTED, "OVERLOADED", 1)
        assert "max_memory_mib" in error.details()
        assert (await node.a.run("hi")).turn.result.text == "Done."
        assert (await node.b.run("x" * MIB)).turn.result.text == "Done."
    assert (await node.a.run("x" * MIB)).turn.result.text == "Done."


async def test_idle_sessions_are_shed_first_and_no_other_tenants(node):
    await node.start(max_memory_mib=32, hibernate_after=3600)
    await node.b.run("hi")
    for n in range(20):
        await node.a.run("word " * 100_000, f"s{n}")
    await until(lambda: node.budget.work.fits("a"))
    assert (await node.a.session("s0")).hibernated
    assert not (await node.a.session("s19")).hibernated
    assert not (await node.b.session()).hibernated


async def test_a_watched_session_gives_up_its_memory_and_goes_on(node):
    await node.start(max_memory_mib=16)
    streams = [await node.a.attach(f"s{n}", agent={}) for n in range(12)]
    for n, stream in enumerate(streams):
        await stream.submit(send(f"{n} " + "word " * 100_000))
        await stream.result()
    await until(lambda: node.budget.work.fits("a"))
    await streams[0].submit(send("again"))
    assert (await streams[0].result()).text == "Done."
    assert len(node.model.requests[-1].messages) == 3


async def test_sessions_that_cannot_be_shed_stop_new_ones_from_starting(node):
    await node.start(lambda _: Reply("Done.", hold=Gate()), max_memory_mib=8)
    spec = {"instructions": "x" * 400_000}
    for n in range(8):
        await node.a.CreateSession(session_id=f"s{n}", agent=spec)
    with pytest.raises(grpc.aio.AioRpcError) as refused:
        for n in range(8):
            await node.a.submit(send("hi"), f"s{n}")
    assert reason(refused.value) == "OVERLOADED"
    await node.a.submit(command(cancel={}), "s0")


async def test_a_stalled_reader_holds_one_piece_of_a_blob_or_an_export(node):
    await node.start()
    file = image(8 * MIB)
    turn = (await node.a.RunTurn(session_id="s", agent={}, input={"attachments": [file]})).turn
    request = pb.ReadBlobRequest(session_id="s", blob_id=turn.input.attachments[0].blob_id)
    stub, metadata = await node.stalled(), node.a.metadata
    readers = [stub.ReadBlob(request, metadata=metadata) for _ in range(10)]
    readers.append(stub.ExportSession(pb.ExportSessionRequest(session_id="s"), metadata=metadata))
    await until(lambda: node.budget.responses.used > len(readers) * MIB // 2)
    assert b"".join([each.data async for each in readers[0]]) == file["data"]
    assert node.budget.responses.used < 2 * MIB * len(readers)
    pieces = [pb.ImportSessionRequest(data=each.data) async for each in readers[-1]]
    await node.b.stub.ImportSession(iter(pieces), metadata=node.b.metadata)
    copy = node.b.stub.ReadBlob(request, metadata=node.b.metadata)
    assert b"".join([each.data async for each in copy]) == file["data"]
    for reader in readers:
        reader.cancel()
    await until(lambda: not node.budget.responses.used)


async def test_stalled_streams_fill_only_their_tenants_share_and_lose_no_event(node):
    await node.start(max_memory_mib=64)
    await node.a.CreateSession(session_id="s")
    for _ in range(4):
        await node.a.run("word " * 100_000)
    await node.b.run("word " * 100_000)
    stub, request = await node.stalled(), pb.WatchSessionRequest(session_id="s", after_seq=0)
    readers = [stub.WatchSession(request, metadata=node.a.metadata) for _ in range(20)]
    await until(lambda: not node.budget.responses.fits("a", 2 * MIB))
    assert await node.b.events()
    last = (await node.a.session()).last_seq
    assert node.budget.responses.held("a") <= node.budget.responses.size

    async def seqs(reader):
        found = []
        while len(found) < last:
            found += [u.event.seq for u in (await reader.read()).updates if u.HasField("event")]
        return found

    assert await asyncio.gather(*map(seqs, readers)) == [list(range(1, last + 1))] * len(readers)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's counters")
async def test_a_connection_that_sends_too_much_at_once_is_refused_in_part(node):
    await node.start(max_memory_mib=64)
    idle = await node.b.attach("s", agent={})
    request = pb.GetSessionRequest(session_id="x" * 20 * MIB).SerializeToString()
    get = node.a.channel.unary_unary(f"/{SERVICE.full_name}/GetSession")
    errors = await asyncio.gather(
        *(refusal(get(request, metadata=node.a.metadata)) for _ in range(12))
    )
    assert any("this connection" in error.details() for error in errors)
    assert any(error.code() != EXHAUSTED for error in errors)
    await idle.submit(send("hi"))
    assert (await idle.result()).text == "Done."


async def test_a_skill_that_is_named_many_times_is_sent_once(node, tmp_path):
    (tmp_path / "pdf").mkdir()
    (tmp_path / "pdf/SKILL.md").write_text("---\nname: pdf\ndescription: PDFs.\n---\nUse a loupe.")
    await node.start(agents={"default": {"skills": [str(tmp_path)]}})
    await node.a.run("hi", options={"skills": ["pdf"] * 1000})
    assert str(node.model.requests[-1].body).count("Use a loupe.") == 1


def echo(text: str) -> str:
    """Repeats the text."""
    return text


async def test_a_hibernated_session_is_freed_without_a_collection(node):
    flaky = iter([Reply("Half", drop=True), Reply(status=500)])

    def script(request):
        if request.results:
            return "Done."
        return {
            "tool": Call("echo", {"text": "hi"}),
            "held": Reply(["Half", Gate()]),
            "refused": Reply(status=400),
            "no key": Reply(status=401),
            "flaky": next(flaky, "Done.") if request.text == "flaky" else "",
        }.get(request.text, "Done.")

    def alive():
        kinds = LiveSession, History, Feed, Entry, State
        return sorted(type(each).__name__ for each in gc.get_objects() if type(each) in kinds)

    agents = {"default": {"tools": ["echo"]}}
    await node.start(script, hibernate_after=0, agents=agents, tools={"echo": {"python": echo}})
    gc.collect()
    before = alive()
    gc.disable()
    try:
        for text in ("plain", "tool", "flaky", "refused", "no key"):
            await node.a.run(text, text)
        await refusal(node.a.submit(send("hi"), "missing"))
        await refusal(node.a.submit(command(send={}), "plain"))
        await refusal(node.a.attach("plain", after_seq=1000))
        await node.a.ForkSession(session_id="tool")
        for name in ("cancelled", "deleted"):
            stream = await node.a.attach(name, agent={})
            await stream.submit(send("held"))
            await stream.until(lambda: stream.preview)  # noqa: B023
            if name == "deleted":
                await node.a.DeleteSession(session_id=name)
            else:
                await stream.submit(command(cancel={}))
            stream.call.cancel()
        await until(lambda: not node.held())
        with contextlib.suppress(TimeoutError):
            await until(lambda: alive() == before)
        assert alive() == before
    finally:
        gc.enable()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the sockets' counters")
async def test_long_headers_do_not_add_up_to_an_unread_request(node, monkeypatch):
    intakes, init = [], Intake.__init__
    monkeypatch.setattr(Intake, "__init__", lambda *args: intakes.append(args[0]) or init(*args))
    await node.start()
    stream = await node.a.attach("s", agent={})
    for _ in range(300):
        headers = [("authorization", "Bearer " + "a" * 32), ("padding", os.urandom(3000).hex())]
        await node.a.stub.GetSession(pb.GetSessionRequest(session_id="s"), metadata=headers)
    intakes[0]._count(sockets.bytes_received(int(node.address.rpartition(":")[2])))
    assert not intakes[0]._unread
    assert not (await stream.submit(send("hi"))).HasField("failure")


async def test_a_reader_that_hangs_up_in_mid_write_leaves_nothing_in_the_log(node, caplog):
    await node.start()
    await node.a.run(os.urandom(400_000).hex())
    options = [("grpc.http2.bdp_probe", 0), ("grpc.use_local_subchannel_pool", 1)]
    async with grpc.aio.insecure_channel(node.address, options) as channel:
        watch = pb.WatchSessionRequest(session_id="s", after_seq=0)
        headers = [("authorization", "Bearer " + "a" * 32)]
        calls = [
            SessionServiceStub(channel).WatchSession(watch, metadata=headers) for _ in range(9)
        ]
        await until(lambda: node.held().get("responses", 0) > len(calls) * MIB)
    for call in calls:
        call.cancel()  # Closing a channel of grpcio 1.74 can miss one.
    await until(lambda: "responses" not in node.held())
    assert [record for record in caplog.records if record.exc_info] == []


async def test_a_request_just_over_the_window_gets_through_on_a_new_connection(node):
    await node.start()
    # The request races with the server's settings, so one try would prove little.
    for size in range(17_000, 32_000, 1000):
        client = await node.client("a")
        response = await client.run("x" * size, str(size))
        assert response.turn.result.text == "Done."


async def test_the_state_that_an_import_has_folded_counts_as_work(node):
    flow = {"steps": {name: {"participant": "default", "task": "Write."} for name in "abc"}}
    await node.start(lambda _: "x" * MIB, workflows={"w": flow}, max_memory_mib=160)
    await node.a.StartWorkflow(session_id="s", name="w")
    await node.a.until(lambda session: not session.active_turn)
    data, may_end = await export(node.a), asyncio.Event()
    await node.a.DeleteSession(session_id="s")

    async def stalling():
        yield pb.ImportSessionRequest(session_id="first", data=data[:MIB])
        for at in range(MIB, len(data) - 1, MIB):
            yield pb.ImportSessionRequest(data=data[at : min(at + MIB, len(data) - 1)])
        await may_end.wait()
        yield pb.ImportSessionRequest(data=data[-1:])

    first = node.a.stub.ImportSession(stalling(), metadata=node.a.metadata, timeout=PATIENCE)
    # It has reached the child. Without the two states, it would hold 12 MiB.
    await until(lambda: node.budget.work.held("a") > 26 * MIB)
    async with sojourn.AsyncClient(node.address, token="a" * 32) as client:
        with pytest.raises(sojourn.SojournError, match="no room for more imports"):
            await client.import_session(io.BytesIO(data), id="second")
        may_end.set()
        await first
        await client.import_session(io.BytesIO(data), id="second")
