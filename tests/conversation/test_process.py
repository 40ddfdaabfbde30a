"""A real server process: killed, stopped, and out of disk."""

import asyncio
import resource
import signal

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from sojourn import v1 as pb
from sojourn_server.testing import ScriptedServer
from tests.conversation.support import (
    COMPLETED,
    MIB,
    assert_goes_on,
    dialogue,
    failure,
    finished,
    held_reply,
    mid_reply,
    refused,
    running,
    to_end,
    turns,
)
from tests.harness import (
    PATIENCE,
    Client,
    ServerProcess,
    command,
    kinds,
    model_config,
    refusal,
    send,
    steer,
    until,
)

SHUTTING_DOWN = ("UNAVAILABLE", "SHUTTING_DOWN")
STORE_UNAVAILABLE = ("UNAVAILABLE", "STORE_UNAVAILABLE")


@pytest.fixture
def server(model, tmp_path):
    with ServerProcess(tmp_path, model_config(model)) as process:
        yield process


@pytest.fixture
async def client(server):
    async with Client(server.address) as connected:
        yield connected


async def test_after_a_kill_the_steer_the_queue_and_the_history_are_intact(server, client, model):
    stream, _ = await mid_reply(client, model, send("a story"))
    second = held_reply(model)
    commands = [steer("shorter"), send("two"), send("three")]
    acks = [await stream.submit(each) for each in commands]
    await second.reached
    await stream.until(lambda: stream.preview == "Once " and stream.events[-1].turn == 3)
    server.kill()

    third = held_reply(model)
    server.start()
    assert dialogue(await third.reached) == dialogue(model.requests[1])  # with no client's help
    resumed = await client.attach("s", after_seq=stream.events[-1].seq)
    for each, ack in zip(commands, acks, strict=True):
        ack.duplicate = True
        assert await resumed.submit(each) == ack
    third.open()
    await resumed.call.done_writing()
    await to_end(resumed)

    assert kinds(resumed.events)[0] == "turn_recovered"
    assert next(update.delta for update in resumed.updates if update.HasField("delta")).restart
    assert stream.events + resumed.events == await client.events()
    assert [turn.status for turn in await turns(client)] == [COMPLETED] * 3
    await assert_goes_on(client, "a story", "two", "three")


async def test_a_kill_under_load_loses_no_acked_command_and_doubles_none(
    server, client, model, tmp_path
):
    acked = {name: [] for name in "abcdef"}

    async def talk(name):
        await client.CreateSession(session_id=name)
        for number in range(50):
            await client.submit(send(str(number), id=str(number)), name)
            acked[name].append(str(number))

    talkers = [asyncio.create_task(talk(name)) for name in acked]
    await model.request(15)
    server.kill()
    for talker in talkers:
        talker.cancel()
    await asyncio.gather(*talkers, return_exceptions=True)

    async with running(model, tmp_path) as after:
        for name, said in acked.items():
            in_doubt = str(len(said))
            await after.run(in_doubt, name, command_id=in_doubt)
            await assert_goes_on(after, *said, in_doubt, session_id=name)
            assert {turn.status for turn in await turns(after, name)} == {COMPLETED}


async def test_cut_turns_resume_a_bounded_number_at_a_time(server, client, model, tmp_path):
    for name in "abcde":
        await mid_reply(client, model, send(name), name)
    server.kill()

    gates = [held_reply(model) for _ in range(5)]
    async with running(model, tmp_path, max_waking_sessions=2) as after:
        for done, gate in enumerate(gates):
            await gates[min(done + 1, 4)].reached
            await gate.reached
            sessions = (await after.ListSessions()).sessions
            assert sum(session.hibernated for session in sessions) == max(0, 3 - done)
            gate.open()
        for name in "abcde":
            assert (await finished(after, name)).last_result.text == "Once upon a time."


async def test_no_number_of_kills_fails_a_turn_that_did_not_cause_them(
    server, client, model, tmp_path
):
    stream, _ = await mid_reply(client, model, send("one"))
    await stream.submit(send("two"))
    for _ in range(5):
        server.kill()
        gate = held_reply(model)
        server.start()
        await gate.reached
        # A kill that always found the turn's own code running would be evidence against it.
        async with Client(server.address) as watcher:
            seen = await watcher.attach("s")
            await seen.until(lambda seen=seen: seen.preview == "Once ")
    server.kill()

    async with running(model, tmp_path) as after:
        await finished(after)
        assert [turn.result.failure.reason for turn in await turns(after)] == ["", ""]
        await assert_goes_on(after, "one", "two")


async def test_graceful_restarts_count_as_no_crash(model, tmp_path):
    async with running(model, tmp_path) as client:
        await mid_reply(client, model, send("one"))
    for _ in range(4):
        gate = held_reply(model)
        async with running(model, tmp_path):
            await gate.reached
    async with running(model, tmp_path) as client:
        assert (await finished(client)).last_result.text == "You said: one"


async def test_sigterm_refuses_work_lets_the_reply_finish_and_leaves_the_queue(
    server, client, model, tmp_path
):
    stream, gate = await mid_reply(client, model, send("one"))
    waiting = asyncio.create_task(client.run("two", command_id="two"))
    await client.until(lambda session: session.queued_turns)
    health = health_pb2_grpc.HealthStub(client.channel)

    async def draining():
        answer = await health.Check(health_pb2.HealthCheckRequest())
        return answer.status == answer.NOT_SERVING

    server.process.send_signal(signal.SIGTERM)
    await until(draining)
    assert await refused(client.run("late", "other")) == SHUTTING_DOWN
    assert failure(await stream.submit(send("late"))) == SHUTTING_DOWN
    gate.open()

    assert (await stream.result()).text == "Once upon a time."
    assert await refused(to_end(stream)) == await refused(waiting) == SHUTTING_DOWN
    assert await asyncio.to_thread(server.process.wait) == 0
    assert len(model.requests) == 1
    assert "Traceback" not in server.log
    async with running(model, tmp_path) as after:
        assert (await after.run("two", command_id="two")).turn.result.text == "You said: two"
        await assert_goes_on(after, "one", "two")


async def test_a_reply_that_outlasts_the_grace_goes_on_at_the_next_start(model, tmp_path):
    with ServerProcess(tmp_path, "shutdown_grace = 0.05\n" + model_config(model)) as server:
        async with Client(server.address) as client:
            await mid_reply(client, model, send("one"))
            assert await asyncio.to_thread(server.stop, signal.SIGINT) == 0
        assert "Traceback" not in server.log
    async with running(model, tmp_path) as after:
        assert (await finished(after)).last_result.text == "You said: one"
        assert kinds(await after.events())[4:6] == ["work_suspended", "turn_recovered"]


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux, to limit a process")
async def test_a_full_disk_refuses_commands_and_loses_nothing(server, client, model):
    def limit_files(size):
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    ending, gate = await mid_reply(client, model, send("one"))
    cancelled, _ = await mid_reply(client, model, send("one"), "t")
    journal = await client.events()
    limit_files(0)

    gate.open()
    assert failure(await ending.submit(two := send("two"))) == STORE_UNAVAILABLE
    assert failure(await cancelled.submit(cancel := command(cancel={}))) == STORE_UNAVAILABLE
    assert await refused(client.CreateSession(session_id="new")) == STORE_UNAVAILABLE
    assert await refused(client.DeleteSession(session_id="s")) == STORE_UNAVAILABLE
    assert await client.events() == journal == ending.events

    limit_files(resource.RLIM_INFINITY)
    assert not (await cancelled.submit(cancel)).duplicate
    result = await cancelled.result()
    assert (result.status, result.text) == (pb.TURN_STATUS_CANCELLED, "Once ")
    assert (await ending.result()).text == "Once upon a time."
    assert len(model.requests) == 2
    assert not (await ending.submit(two)).duplicate
    await assert_goes_on(client, "one", "two")
    await assert_goes_on(client, session_id="new")


async def test_clients_that_never_read_or_attach_do_not_hold_up_a_stop(model):
    async with ScriptedServer(model) as server, Client(server.address) as client:
        asleep = await client.attach("s", agent={"checkpoints": {"before_model": True}})
        silent = client.stub.Converse()
        for _ in range(12):  # more than the transport buffers
            await client.submit(send("x" * MIB))
        await asyncio.wait_for(server.server.stop(), PATIENCE)

        for call in (to_end(asleep), silent.read()):
            assert (await refusal(call)).code().name == "UNAVAILABLE"
