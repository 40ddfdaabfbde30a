"""Secrets pass from node to node, and never through the store."""

import pytest

from sojourn_server.testing import ScriptedModel
from tests import postgres
from tests.acting.keyholders import MARKER, WORDS, mark, obedient
from tests.acting.support import approve, ended
from tests.cluster.support import holders
from tests.harness import send
from tests.workers.support import RawWorker

SECRETS = {"token": MARKER}
CONFIG = """
    [agents]
    payer = { tools = ["use"], subagents = ["junior"] }
    junior = { tools = ["sign"] }
    shopper = { tools = ["shop"] }
    [workers.shop]
    [tools.use]
    python = "tests.acting.keyholders:use"
    [tools.sign]
    python = "tests.acting.keyholders:use"
    review = "always"
    secrets = ["token"]
"""


@pytest.fixture
def model():
    with ScriptedModel(obedient) as model:
        yield model


def is_stored(store):
    tables = "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()"
    rows = [postgres.sql(store, f"SELECT * FROM {name}") for (name,) in postgres.sql(store, tables)]
    text = str([tuple(row) for table in rows for row in table])
    assert "payer" in text or "shopper" in text
    return WORDS[0] in text


async def test_a_forwarded_command_keeps_them(nodes, store):
    a, b = await nodes(CONFIG)
    await a.client.CreateSession(session_id="s", agent={"name": "payer"})
    assert (await b.client.run("use", secrets=SECRETS)).turn.result.text == mark(**SECRETS)
    (sent := send("use")).secrets.update(SECRETS)
    stream = await b.client.attach("s")
    for submit in (b.client.submit, stream.submit):
        sent.id = ""
        await submit(sent)
        assert (await stream.result()).text == mark(**SECRETS)
    assert holders(store) == {"s": a.address} and not is_stored(store)


@pytest.mark.parametrize("by", ["approval", "repeat"])
async def test_they_reach_a_child_on_another_node(nodes, store, by):
    a, b = await nodes("hibernate_after = 0\n" + CONFIG)
    parent = await a.client.attach("s", agent={"name": "payer"})
    await parent.submit(first := send("junior sign"))
    wait = (await parent.next("wait_started")).wait
    await a.client.until(lambda session: session.hibernated, wait.child_session_id)
    child = await b.client.attach(wait.child_session_id)
    assert holders(store) == {"s": a.address, wait.child_session_id: b.address}
    if by == "repeat":
        await b.client.submit(approve(wait))
        assert (await parent.next("wait_started")).wait.HasField("secret")
    (sent := first if by == "repeat" else approve(wait)).secrets.update(SECRETS)
    await b.client.submit(sent)
    assert (await child.result()).text == mark(**SECRETS)
    assert not is_stored(store)


async def test_a_worker_at_another_node_is_given_them_and_its_result_is_cleaned(nodes, store):
    a, b = await nodes(CONFIG)
    worker = await RawWorker.connect(b.client, tools=[{"name": "buy"}])
    stream = await a.client.attach("s", agent={"name": "shopper"})
    (sent := send("buy")).secrets.update(SECRETS)
    await stream.submit(sent)
    call = await worker.next("call")
    assert call.context.secrets == SECRETS
    await worker.answer(call, f"Paid with {MARKER}.")
    assert (await ended(a.client)).text == "Paid with [secret]."
    assert not is_stored(store)
    worker.die()
