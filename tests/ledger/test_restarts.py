"""The ledger and its quotas, through a server process that is killed or shut down."""

import contextlib
import signal
import sqlite3

import pytest

from sojourn_server.engine.crashes import wreck
from sojourn_server.testing import Call, Gate, Reply, ScriptedModel
from tests import postgres
from tests.access.support import fault
from tests.harness import Client, ServerProcess, command, model_config, send, until
from tests.ledger.support import agreed, costing, total, totals
from tests.operations.support import rows, store_at

LONG = "word " * 400
EITHER_WAY = pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM], ids=["kill", "stop"])


def config(model, settings="", price=1000):
    prices = f"prices.scripted = {{ input = {price}, output = 0 }}"
    return f"shutdown_grace = 0\n{prices}\n{settings}\n{model_config(model)}"


@pytest.fixture
def model():
    with ScriptedModel() as model:
        yield model


@pytest.fixture
def server(model, tmp_path, monkeypatch):
    # On PostgreSQL, the recorder's file goes there.
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with ServerProcess(tmp_path, config(model)) as process:
        yield process


@pytest.fixture
async def client(server):
    async with Client(server.address) as client:
        yield client


@EITHER_WAY
async def test_a_reply_under_way_is_one_priced_estimate(model, server, client, how):
    model.add(Reply(["Half", gate := Gate()]), Reply("Whole.", usage=(7, 3)))
    await client.CreateSession(session_id="s")
    await client.submit(send(LONG))
    await gate.reached
    server.stop(how)
    server.start()
    done = await client.until(lambda session: session.last_result.text == "Whole.")
    row = await agreed(client)
    assert (row.calls, row.estimated_calls) == (2, 1) and 0.4 < row.cost < 0.8
    assert done.last_result.usage == row.usage


async def test_a_summary_that_is_cut_again_and_again_counts_each_time(model, server, client):
    await client.run("one")
    await client.run("two")
    model.add(*[Reply("Notes", hold=Gate())] * 2, "Notes.")
    await client.submit(command(compact={}))
    for index, how in enumerate([signal.SIGTERM, signal.SIGKILL], 2):
        await model.request(index)
        server.stop(how)
        server.start()
    await until(client.events, lambda events: events[-1].HasField("context_compacted"))
    row = (await totals(client, "purpose"))["summary"]
    assert (row.calls, row.estimated_calls) == (3, 2)
    await agreed(client)


async def test_a_kill_during_a_retry_loses_neither_try(model, server, client, tmp_path):
    model.add(Reply(LONG, garbage=True), Reply("Half", hold=(gate := Gate())), "Whole.")
    await client.CreateSession(session_id="s")
    await client.submit(send("hi"))
    await gate.reached
    server.kill()
    server.start()
    await client.until(lambda session: session.last_result.text == "Whole.")
    row = await agreed(client)
    assert (row.calls, row.estimated_calls) == (3, 2) and row.usage.output_tokens > 400
    assert postgres.URL or not rows(tmp_path / "sojourn.db", "tabs")["tabs"]


async def test_a_try_before_a_kill_is_spent_from_the_budget(model, server, client):
    model.add(Reply(LONG, garbage=True), Reply("Half", hold=(gate := Gate())))
    await client.CreateSession(session_id="s", agent={"max_session_tokens": 400})
    await client.submit(send("hi"))
    await gate.reached
    server.kill()
    server.start()
    done = await client.until(lambda session: session.HasField("last_result"))
    assert done.last_result.failure.reason == "SESSION_BUDGET"


async def test_what_had_streamed_by_a_kill_is_in_the_estimate(model, server, client, tmp_path):
    def noted():
        (path,) = tmp_path.glob("*.running-*")
        return [tally.usage.output_tokens for tally in wreck._read(path.read_bytes()).tallies]

    model.add(Reply([LONG, Gate()]), Reply("Whole.", usage=(7, 3)))
    await client.CreateSession(session_id="s")
    await client.submit(send("hi"))
    (written,) = await until(noted, lambda counts: sum(counts) > 400)
    server.kill()
    server.start()
    await client.until(lambda session: session.last_result.text == "Whole.")
    row = await agreed(client)
    assert row.usage.output_tokens == written + 3 and row.usage.estimated_tokens > written


async def test_a_call_that_a_kill_cuts_pays_for_its_hosted_tools(model, tmp_path):
    fee = "prices.scripted = { input = 0, output = 0, hosted_tools = { web_search = 0.25 } }"
    searching = "[agents.finder]\nmodel = 'scripted:m'\nextra_body.web_search_options = {}"
    model.add(Reply(["Half", gate := Gate()]), "Whole.")
    with ServerProcess(tmp_path, f"{fee}\n{model_config(model)}\n{searching}") as server:
        async with Client(server.address) as client:
            await client.CreateSession(session_id="s", agent={"name": "finder"})
            await client.submit(send("hi"))
            await gate.reached
            server.stop(signal.SIGKILL)
            server.start()
            await client.until(lambda session: session.last_result.text == "Whole.")
            assert (await agreed(client)).cost == 0.5


async def test_a_new_price_leaves_past_calls_alone(model, server, client):
    model.add(costing(1), costing(1))
    await client.run("one")
    server.stop()
    server.configure(config(model, price=5000))
    server.start()
    await client.run("two")
    assert (await agreed(client)).cost == 6


@pytest.mark.parametrize(
    ("quota", "reason"),
    [("tokens_per_period = 1000", "TOKEN_QUOTA"), ("cost_per_period = 1", "COST_QUOTA")],
)
async def test_a_quota_holds_across_a_kill_and_a_deletion(model, server, client, quota, reason):
    server.stop()
    server.configure(config(model, f"tenant_defaults.{quota}"))
    server.start()
    model.add(Reply("One.", usage=(600, 0)), Reply("Two.", usage=(600, 0)))
    for text in ("one", "two"):
        await client.run(text)
        before = (await fault(client.run("more"))) if text == "two" else None
        server.kill()
        server.start()
    await client.DeleteSession(session_id="s")
    after = await fault(client.run("more", "new"))
    assert before.reason == after.reason == reason
    assert after.retry_delay == pytest.approx(before.retry_delay, abs=300)


@pytest.mark.parametrize("text", ["hi", "delegate"])
async def test_deleting_a_crashed_session_counts_the_cut_call_and_makes_no_other(crashed, text):
    model, client = await crashed(text)
    before = len(model.requests)
    await client.DeleteSession(session_id="s")
    row = await total(client)
    assert (row.calls, row.estimated_calls) == (before, 1) and len(model.requests) == before


async def test_a_deletion_that_is_refused_lets_the_crashed_work_go_on(crashed):
    model, client = await crashed("delegate")
    (child,) = (await client.ListSessions(parent_session_id="s")).sessions
    model.add("Helped.", "Done.")
    assert await fault(client.DeleteSession(session_id=child.id))
    await client.until(lambda session: session.last_result.text == "Done.")


@pytest.fixture
async def crashed(model, tmp_path, monkeypatch):
    """A server that has left the session "s" asleep, whose reply or whose child's was cut."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    helper = "subagents = ['clerk']\n[agents.clerk]\nmodel = 'scripted:m'\ndescription = 'Helps.'"
    with ServerProcess(tmp_path, f"{config(model, 'recover = false')}\n{helper}") as server:
        async with Client(server.address) as client:

            async def crash(text):
                model.add(*[Call("clerk", {"task": "Go."})] * (text == "delegate"))
                model.add(Reply(["Half", gate := Gate()]))
                await client.CreateSession(session_id="s")
                await client.submit(send(text))
                await gate.reached
                server.kill()
                server.start()
                return model, client

            yield crash


@pytest.mark.parametrize(
    ("limit", "is_sent"), [("quota", False), ("quota", True), ("provider", False)]
)
async def test_a_call_that_waited_in_line_counts_at_a_kill_only_if_it_was_sent(
    model, tmp_path, monkeypatch, limit, is_sent
):
    def noted(where="length(usage) > 0"):
        sql = f"SELECT 1 FROM tabs WHERE {where}"
        if postgres.URL:
            return postgres.sql(store_at(tmp_path / "sojourn.db"), sql)
        with contextlib.closing(sqlite3.connect(tmp_path / "sojourn.db")) as connection:
            return connection.execute(sql).fetchall()

    monkeypatch.setenv("TMPDIR", str(tmp_path))
    settings = f"prices.scripted = {{ input = 0, output = 100 }}\n{model_config(model)}"
    if limit == "provider":
        settings = settings.replace("base_url", "max_concurrent = 1\nbase_url")
    else:
        settings = f"tenant_defaults.cost_per_period = 1\n{settings}"
    model.add(Reply("One.", hold=(gate := Gate())), *[Reply("Two.", hold=Gate())] * is_sent)
    model.add("Whole.", "Whole.")
    with ServerProcess(tmp_path, settings) as server:
        async with Client(server.address) as client:
            for name in ("first", "second"):
                await client.CreateSession(session_id=name)
                await client.submit(send("hi"), name)
                await model.request(0)
            await until(noted)
            if is_sent:
                gate.open()
                await model.request(1)
                await client.until(lambda session: session.last_result.text, "first")
            server.kill()
            server.start()
            for name in ("first", "second"):
                await client.until(lambda session: session.last_result.text, name)
            row = await total(client)
            assert (row.calls, row.estimated_calls) == (len(model.requests), 1) == (3, 1)
            assert not noted("true")
