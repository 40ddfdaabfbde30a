"""The server that dies is a process, and the one that recovers runs here."""

import asyncio
import contextlib
import signal
from pathlib import Path

import grpc
import pytest

from sojourn_server.testing import Call, Gate, Reply, ScriptedModel, ScriptedServer
from tests.acting.support import approve, ended
from tests.delegation.support import chain, children, everyone, released, start, team
from tests.harness import PATIENCE, Client, ServerProcess, kinds, model_config, refusal

# The message; the order, its taking and its receipt; the same three of the report; the answer.
COMMITS = 8


@contextlib.asynccontextmanager
async def running(model, folder, config=None, **settings):
    async with (
        ScriptedServer(model, config, store=str(folder / "sojourn.db"), **settings) as server,
        Client(server.address) as client,
    ):
        yield client


@pytest.mark.parametrize("commit", range(1, COMMITS + 1))
@pytest.mark.parametrize("side", ["before", "after"])
async def test_a_kill_on_either_side_of_any_commit_starts_no_second_child(tmp_path, side, commit):
    env = {"KILL_AT": f"{side} {commit}", "PYTHONPATH": str(Path(__file__).parents[2])}
    with ScriptedModel(chain(1, "Done.")) as model:
        config = f"""{model_config(model)}
            subagents = ["helper"]
            [agents.helper]
            [tools.charge]
            python = "tests.acting.till:charge"
        """
        with ServerProcess(tmp_path, config, env) as server:
            async with Client(server.address) as client:
                with contextlib.suppress(grpc.aio.AioRpcError):
                    await client.run("top", command_id="once")
            assert await asyncio.to_thread(server.process.wait, PATIENCE) == -signal.SIGKILL
        async with running(model, tmp_path, tmp_path / "sojourn.toml") as client:
            result = (await client.run("top", command_id="once")).turn.result
            assert (result.text, result.usage.output_tokens) == ("Done.", 3)
            _, child = sorted(await everyone(client), key=lambda s: s.HasField("parent"))
            assert kinds(await client.events(child.id)).count("turn_queued") == 1
            recovered = "turn_recovered" in kinds(await client.events())
            assert (side, commit) != ("after", COMMITS) or not recovered, "there are more commits"


@pytest.mark.parametrize("recover", [True, False], ids=["by-itself", "when-the-top-is-woken"])
async def test_work_that_a_shutdown_cut_goes_on_in_the_same_children(tmp_path, recover):
    config, _ = team()
    with ScriptedModel(chain(2, Reply("Done.", hold=(gate := Gate())))) as model:
        async with running(model, tmp_path, **config) as client:
            await start(client)
            await gate.reached
        gate.open()
        async with running(model, tmp_path, recover=recover, **config) as client:
            if not recover:
                await (await client.attach("s")).result()
            assert (await ended(client)).text == "Done." and len(await everyone(client)) == 3


async def test_a_child_that_finishes_during_a_shutdown_is_not_asked_again(tmp_path):
    config, _ = team()
    with ScriptedModel(chain(1, Reply("Done.", hold=(gate := Gate())))) as model:
        store = str(tmp_path / "sojourn.db")
        async with ScriptedServer(model, store=store, shutdown_grace=PATIENCE, **config) as first:
            async with Client(first.address) as client:
                await start(client)
                feed = client.WatchSessions()
                await gate.reached
                stopping = asyncio.create_task(first.server.stop())
                with pytest.raises(grpc.aio.AioRpcError, match="shutting down"):
                    _ = [batch async for batch in feed]
            gate.open()
            await stopping
        async with running(model, tmp_path, **config) as client:
            assert (await ended(client)).text == "Done."
        assert [request.text for request in model.requests] == ["top", "work", "top"]


async def test_a_childs_review_outlives_a_restart(tmp_path):
    config, paid = team(review="always")
    with ScriptedModel(chain(2, Call("refund", {"amount": 5}))) as model:
        async with running(model, tmp_path, **config) as client:
            (wait,) = (await client.run("top")).session.waits
        async with running(model, tmp_path, **config) as client:
            await client.submit(approve(wait))
            assert (await released(client)).last_result.text == "Refunded 5."
            assert paid == [5] and len(await children(client)) == 1


# The answer's commits: the parent's order, the child's decision, and the parent's receipt.
@pytest.mark.parametrize("at", ["after 1", "after 2", "after 3"])
async def test_an_answer_that_the_parent_has_stored_arrives_once_after_a_kill(tmp_path, at):
    (ledger := tmp_path / "ledger").touch()
    with ScriptedModel(chain(1, Call("charge", {"ledger": str(ledger)}))) as model:
        config = f"""{model_config(model)}
            subagents = ["helper"]
            [agents.helper]
            tools = ["charge"]
            [tools.charge]
            python = "tests.acting.till:charge"
            review = "always"
            on_crash = "retry"
        """
        env = {"KILL_AT": at, "PYTHONPATH": str(Path(__file__).parents[2])}
        server = ServerProcess(tmp_path, config, env)
        async with running(model, tmp_path, tmp_path / "sojourn.toml", shutdown_grace=9) as client:
            (wait,) = (await client.run("top")).session.waits
        answer = approve(wait)
        with server:
            async with Client(server.address) as client:
                await refusal(client.submit(answer))
            assert await asyncio.to_thread(server.process.wait, PATIENCE) == -signal.SIGKILL
        async with running(model, tmp_path, tmp_path / "sojourn.toml") as client:
            assert (await released(client)).last_result.text == "Charged."
            assert (await client.submit(answer)).duplicate
            events = await client.events(wait.child_session_id)
            assert kinds(events).count("wait_ended") == 1
            assert len(set(ledger.read_text().split())) == 1
