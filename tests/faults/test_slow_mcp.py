"""kill -9 in an MCP tool, whose server is then slow to come back."""

import contextlib
import sys
from pathlib import Path

import pytest

from sojourn import v1 as pb
from sojourn_server.store import Store
from sojourn_server.testing import Call, ScriptedModel, ScriptedServer
from sojourn_server.tools.mcp import connection
from sojourn_server.tools.toolbox import Toolbox
from tests.acting.support import approve, ended, give, outcomes, waits
from tests.faults.support import logged, plant
from tests.harness import Client, ServerProcess, command, model_config, send, until


class Bank:
    def __init__(self, folder, model):
        self.folder, self.model = folder, model
        (folder / "ledger").touch()

    @property
    def payments(self):
        return (self.folder / "ledger").read_text().split()

    def configure(self, on_crash="report", review="never"):
        config = f"""{model_config(self.model)}
            tools = ["bank"]
            [mcp.bank]
            command = ["{sys.executable}", "{Path(__file__).with_name("bank.py")}"]
            cwd = "{self.folder}"
            protocol = "legacy"
            on_crash = "{on_crash}"
            review = "{review}"
        """
        return ServerProcess(self.folder, config)

    async def crash(self, on_crash="report", review="never"):
        """Kills the server in the middle of the call, or while that waits for its review."""
        (self.folder / "hang").touch()
        with self.configure(on_crash, review) as server:
            async with Client(server.address) as client:
                await client.CreateSession(session_id="s")
                await client.submit(send("Pay."))
                await (waits(client) if review == "always" else until(lambda: self.payments))
        (self.folder / "hang").unlink()

    @contextlib.asynccontextmanager
    async def slow_start(self):
        (self.folder / "slow").touch()
        config, store = self.folder / "sojourn.toml", str(self.folder / "sojourn.db")
        async with (
            ScriptedServer(self.model, config, store=store) as server,
            Client(server.address) as client,
        ):
            try:
                yield client
            finally:
                self.answer()

    def answer(self):
        (self.folder / "slow").unlink(missing_ok=True)


@pytest.fixture
def bank(tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "WAIT_SECONDS", 0.05)
    with ScriptedModel(lambda r: "Done." if r.results else Call("bank_pay")) as model:
        yield Bank(tmp_path, model)


async def waits_for_the_list(client):
    session = await client.until(lambda s: any(wait.HasField("provider") for wait in s.waits))
    assert [wait.provider.name for wait in session.waits] == ["mcp.bank"]


@pytest.mark.parametrize(("answer", "payments"), [("result", 1), ("retry", 2)])
async def test_a_call_to_reconcile_waits_for_a_person(bank, answer, payments):
    await bank.crash("reconcile")
    async with bank.slow_start() as client:
        (wait,) = await waits(client)
        assert wait.reconcile.call.name == "bank_pay"
        retry = command(retry_tool={"wait_id": wait.id})
        await client.submit(retry if answer == "retry" else give(wait, "It was paid."))
        await waits_for_the_list(client)
        bank.answer()
        assert (await ended(client)).text == "Done."
        assert bank.payments == bank.payments[:1] * payments
        assert await outcomes(client) == ["SUCCEEDED"]


@pytest.mark.parametrize(
    ("on_crash", "payments", "outcome"), [("retry", 2, "SUCCEEDED"), ("report", 1, "UNKNOWN")]
)
async def test_another_cut_call_waits_for_the_list_and_goes_on(bank, on_crash, payments, outcome):
    await bank.crash(on_crash)
    async with bank.slow_start() as client:
        await waits_for_the_list(client)
        assert await outcomes(client) == []
        bank.answer()
        assert (await ended(client)).text == "Done."
        assert bank.payments == bank.payments[:1] * payments
        assert await outcomes(client) == [outcome]


async def test_an_approved_call_waits_for_the_list_and_runs(bank):
    await bank.crash(review="always")
    async with bank.slow_start() as client:
        (wait,) = await waits(client)
        await client.submit(approve(wait))
        await waits_for_the_list(client)
        bank.answer()
        assert (await ended(client)).text == "Done."
        assert len(bank.payments) == 1 and await outcomes(client) == ["SUCCEEDED"]


async def test_a_fresh_turn_fails_with_the_cause(bank):
    bank.configure()
    async with bank.slow_start() as client:
        failure = (await client.run("Pay.")).turn.result.failure
        assert failure.reason == "MCP_UNAVAILABLE"
        assert failure.message == "the MCP server 'bank' is unavailable: it has not answered yet"


async def test_a_bug_in_announcing_the_list_only_delays_the_turn(bank, monkeypatch, caplog):
    await bank.crash("retry")
    async with bank.slow_start() as client:
        await waits_for_the_list(client)
        plant(monkeypatch, Store, "flush")
        bank.answer()
        assert (await ended(client)).status == pb.TURN_STATUS_COMPLETED
        assert logged(caplog) == 1


async def test_a_bug_in_connecting_is_logged_and_tried_again(bank, monkeypatch, caplog):
    await bank.crash("retry")
    async with bank.slow_start() as client:
        await waits_for_the_list(client)
        plant(monkeypatch, Toolbox, "_publish")
        bank.answer()
        assert (await ended(client)).status == pb.TURN_STATUS_COMPLETED
        assert await outcomes(client) == ["SUCCEEDED"] and "Bug: _publish" in caplog.text
