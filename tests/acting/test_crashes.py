"""kill -9 around a tool. The server that dies is a process; the one that recovers runs here."""

import asyncio
import contextlib
import signal
from pathlib import Path

import pytest

from sojourn import v1 as pb
from sojourn_server.testing import Call, ScriptedModel, ScriptedServer
from tests.acting.support import approve, ended, give, outcomes, shown, waits
from tests.harness import PATIENCE, Client, ServerProcess, command, model_config, reason, refusal


class Shop:
    """An agent that charges once and then says so."""

    def __init__(self, folder):
        self.folder, self.ledger = folder, folder / "ledger"
        self.ledger.touch()
        self.call = Call("charge", {"ledger": str(self.ledger)})
        self.model = ScriptedModel(lambda request: "Done." if request.results else self.call)

    @property
    def charges(self):
        """The idempotency key of each."""
        return self.ledger.read_text().split()

    async def crash(self, at, on_crash="report"):
        config = f"""{model_config(self.model)}
            tools = ["charge"]
            [tools.charge]
            python = "tests.acting.till:charge"
            on_crash = "{on_crash}"
        """
        env = {"KILL_AT": at, "PYTHONPATH": str(Path(__file__).parents[2])}
        with ServerProcess(self.folder, config, env) as server:
            async with Client(server.address) as client:
                await refusal(client.run("Charge me.", command_id="once"))
            assert await asyncio.to_thread(server.process.wait, PATIENCE) == -signal.SIGKILL

    @contextlib.asynccontextmanager
    async def restart(self, token=None, **settings):
        config, store = self.folder / "sojourn.toml", str(self.folder / "sojourn.db")
        async with (
            ScriptedServer(self.model, config, store=store, **settings) as server,
            Client(server.address, token) as client,
        ):
            yield client


@pytest.fixture
def shop(tmp_path):
    shop = Shop(tmp_path)
    with shop.model:
        yield shop


# The four commits: the message, the call's start, its result, the answer.
@pytest.mark.parametrize(
    ("at", "charges", "outcome"),
    [
        ("before 1", 1, "SUCCEEDED"),
        ("after 1", 1, "SUCCEEDED"),
        ("before 2", 1, "SUCCEEDED"),
        ("after 2", 0, "UNKNOWN"),
        ("before 3", 1, "UNKNOWN"),
        ("after 3", 1, "SUCCEEDED"),
        ("before 4", 1, "SUCCEEDED"),
        ("after 4", 1, "SUCCEEDED"),
    ],
)
async def test_a_kill_on_either_side_of_any_commit_never_repeats_a_call(shop, at, charges, outcome):
    await shop.crash(at)
    async with shop.restart() as client:
        turn = (await client.run("Charge me.", command_id="once")).turn
        assert (turn.number, turn.result.text) == (1, "Done.")
        assert len(shop.charges) == charges and await outcomes(client) == [outcome]
        assert ("unknown" in shown(shop.model)[0]) == (outcome == "UNKNOWN")
    assert at != "after 4" or len(shop.model.requests) == 2, "the turn has more commits"


async def test_the_model_cannot_repeat_a_call_in_doubt_without_a_review(shop):
    await shop.crash("tool")
    shop.model.add(Call("charge", f" {shop.call.arguments_json} "))
    async with shop.restart() as client:
        (wait,) = await waits(client)
        assert "may already have taken effect" in wait.reason and len(shop.charges) == 1
        await client.submit(approve(wait))
        await ended(client)
        assert len(set(shop.charges)) == 2


async def test_retry_runs_the_call_again_with_the_same_key_and_no_client(shop):
    await shop.crash("tool", "retry")
    async with shop.restart() as client:
        assert (await shop.model.request(1)).results[0].text == "Charged."
        assert (await ended(client)).text == "Done."
        assert shop.charges == [shop.charges[0]] * 2


async def test_reconcile_waits_for_an_order_to_retry(shop):
    await shop.crash("tool", "reconcile")
    async with shop.restart(hibernate_after=0) as client:
        (wait,) = (await client.until(lambda s: s.waits and s.hibernated)).waits
        assert wait.reconcile.call.name == "charge" and len(shop.charges) == 1
        await client.submit(command(retry_tool={"wait_id": wait.id}))
        assert (await ended(client)).status == pb.TURN_STATUS_COMPLETED
        assert shop.charges == [shop.charges[0]] * 2 and shown(shop.model) == ["Charged."]


async def test_only_a_reviewer_can_settle_a_call_in_doubt(shop, monkeypatch):
    await shop.crash("tool", "reconcile")
    tokens = {}
    for scope in ("chat", "review"):
        monkeypatch.setenv(f"{scope}_TOKEN", f"{scope}-token")
        tokens[scope] = {"token_env": f"{scope}_TOKEN", "scopes": [scope]}
    async with shop.restart("chat-token", tokens=tokens) as client:
        (wait,) = await waits(client)
        assert reason(await refusal(client.submit(give(wait, "It failed.")))) == "MISSING_SCOPE"
    async with shop.restart("review-token", tokens=tokens) as client:
        await client.submit(give(wait, "The bank confirms it."))
        await ended(client)
        assert shown(shop.model) == ["The bank confirms it."] and len(shop.charges) == 1
