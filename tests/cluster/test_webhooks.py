"""Each notification is one node's to send, until that node has gone."""

from sojourn_server.config import load
from sojourn_server.store.maintenance.copy import copy
from tests import postgres
from tests.harness import until
from tests.operations.support import no_bar, respond, running
from tests.webhooks.support import SECRET, Receiver, is_signed


async def test_a_node_sends_what_a_killed_one_owed(nodes, store):
    with Receiver(answer=None) as receiver:
        config = f'{receiver.toml()}timeout = "1h"\n'
        a, b = await nodes(config, env={"WEBHOOK_SECRET": SECRET})
        await a.client.run("pay 1", "of-a")
        (cut,) = await receiver.got(1)
        receiver.answer = 204
        await b.client.run("hello", "of-b")
        await receiver.got(2)
        a.kill()
        await until(lambda: not postgres.sql(store, "SELECT FROM notifications"))
    assert receiver.told == [("turn.completed", "of-b"), *[("wait.review", "of-a")] * 2]
    assert (receiver.requests[-1].id, is_signed(receiver.requests[-1])) == (cut.id, True)


async def test_what_a_node_had_put_off_is_tried_at_once_by_the_next(store, monkeypatch):
    monkeypatch.setenv("WEBHOOK_SECRET", SECRET)
    with Receiver(b"HTTP/1.0 503 Busy\r\nRetry-After: 3600\r\n\r\n") as wrong, Receiver() as right:
        async with running(respond, store, webhooks={"hook": wrong.section()}) as client:
            await client.run("hello")
            await until(lambda: postgres.sql(store, "SELECT FROM notifications WHERE tries = 1"))
            await client.server.reload(webhooks={"hook": wrong.section(timeout=20)})
            await until(lambda: postgres.sql(store, "SELECT FROM notifications WHERE tries = 2"))
        async with running(respond, store, webhooks={"hook": right.section()}):
            await right.got(1)


async def test_what_is_owed_moves_with_the_store(store, tmp_path, monkeypatch):
    monkeypatch.setenv("WEBHOOK_SECRET", SECRET)
    with Receiver() as receiver:
        webhooks, file = {"hook": receiver.section()}, tmp_path / "sojourn.db"
        async with running(respond, file, webhooks=webhooks, send_webhooks=False) as client:
            await client.run("pay")
        await copy(load({}, store=str(file)), store, no_bar)
        async with running(respond, store, webhooks=webhooks):
            await until(lambda: not postgres.sql(store, "SELECT FROM notifications"))
    assert receiver.told == [("wait.review", "s")]
