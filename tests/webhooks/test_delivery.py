"""Receivers that fail, and servers that die."""

import base64
import logging
import signal
import socket

import pytest

from sojourn_server.clock import real_ms
from sojourn_server.effects.receiver import signatures
from sojourn_server.engine.webhooks import notifier, sender
from tests.access.support import TWO_TENANTS, secret_of, with_variables
from tests.harness import Client, ServerProcess, until
from tests.operations.support import flaws, query, respond, running, scrape, store_at
from tests.webhooks.support import SECRET, URL_TOKEN, all_sent, is_signed, owed

METRICS = {"telemetry": {"metrics": 0}}
SHARE = 16


def test_the_signature_is_that_of_the_reference_libraries():
    key = base64.b64decode("MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw")
    signed = signatures([key], "msg_p5jXN8AQM9LWM0D4loKWxJek", 1614265330, '{"test": 2432232314}')
    assert signed == "v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE="


def test_the_delay_doubles_up_to_an_hour(monkeypatch):
    monkeypatch.undo()
    for tries, longest in (1, 2), (2, 4), (11, 2048), (12, 3600), (10**6, 3600):
        assert longest / 2 <= sender.delay_after(tries) <= longest


async def test_a_kill_loses_nothing_and_keeps_the_id(receiver, store, tmp_path):
    receiver.answer = None
    with ServerProcess(tmp_path, receiver.toml() + 'timeout = "1h"') as server:
        async with Client(server.address) as client:
            await client.run("hello", "under-way")
            (cut,) = await receiver.got(1)
            await client.run("hello", "just-acked")
            server.stop(signal.SIGKILL)
        assert (len(owed(store)), await flaws(store_at(store))) == (2, [])
        receiver.answer = 204
        server.start()
        await all_sent(store)
    again = [each for each in receiver.requests if each.data["session_id"] == "under-way"]
    assert [(each.id, each.raw, is_signed(each)) for each in again] == [(cut.id, cut.raw, True)] * 2
    assert ("turn.completed", "just-acked") in receiver.told


async def test_every_kind_of_failure_is_tried_again_and_leaks_nothing(
    receiver, other, store, caplog
):
    caplog.set_level(logging.DEBUG)
    answers = [
        f"HTTP/1.0 307 Moved\r\nLocation: {other.url}\r\n\r\n".encode(),
        500,
        b"",
        f"{URL_TOKEN} is not HTTP \xff\r\n\r\n".encode("latin-1"),
        b"HTTP/1.0 200 OK\r\nLong: " + b"x" * 100_000 + b"\r\n\r\n",
        b"HTTP/1.0 503 Busy\r\nRetry-After: soon\r\n\r\n",
        # The body that it promises never comes.
        b"HTTP/1.0 200 OK\r\nContent-Length: 1000000000000\r\n\r\n",
    ]
    receiver.answer = lambda _: answers[len(receiver.requests)]
    section = receiver.section(url=receiver.url.replace("//", "//me:a-password@"))
    async with running(respond, store, webhooks={"hook": section}, **METRICS) as client:
        await client.run("hello")
        await all_sent(store)
        counts = await scrape(client)
    assert [each.id for each in receiver.requests] == [receiver.requests[0].id] * len(answers)
    basic = base64.b64encode(b"me:a-password").decode()
    assert (receiver.requests[0].headers["authorization"], other.requests) == (f"Basic {basic}", [])
    outcomes = "delivered", "retried", "dropped"
    assert [counts[f"notifications_total {each} hook"] for each in outcomes] == [1, 6, 0]
    assert "HTTP 307, and redirects are not followed" in caplog.text
    for hidden in (URL_TOKEN, "a-password", SECRET[6:], "Traceback"):
        assert hidden not in caplog.text


async def test_retry_after_holds_back_all_that_is_for_that_receiver(receiver, other, store):
    receiver.answer, began_ms = b"HTTP/1.0 429 Slow\r\nRetry-After: 7200\r\n\r\n", real_ms()
    webhooks = {"hook": receiver.section(), "other": other.section()}
    async with running(respond, store, webhooks=webhooks) as client:
        await client.run("hello")
        await until(lambda: owed(store) == [("hook", 1)])
        await client.run("hello")
        await until(lambda: sorted(owed(store)) == [("hook", 0), ("hook", 1)])
    ((due_ms,),) = query(store, "SELECT due_ms FROM notifications WHERE tries = 1")
    assert began_ms <= due_ms - 7_200_000 <= real_ms()
    assert (len(receiver.requests), len(other.requests)) == (1, 2)


@pytest.mark.parametrize(
    ("answer", "keys", "cause"),
    [
        (410, {}, "try 1 was its last (HTTP 410)"),
        (500, {"patience": 0.1}, "HTTP 500"),
        (None, {"patience": 0.1, "timeout": 0.05}, "no answer in 0.05 s"),
        ("closed", {"patience": 0.1}, "cannot connect"),
    ],
)
async def test_giving_up_is_logged_and_counted(receiver, store, caplog, answer, keys, cause):
    receiver.answer, section = answer, receiver.section(**keys)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        if answer == "closed":
            section["url"] = f"http://127.0.0.1:{deaf.getsockname()[1]}/{URL_TOKEN}"
        async with running(respond, store, webhooks={"hook": section}, **METRICS) as client:
            await client.run("hello")
            await all_sent(store)
            assert (await scrape(client))["notifications_total dropped hook"] == 1
    (error,) = [each.getMessage() for each in caplog.records if each.levelname == "ERROR"]
    assert error.startswith("webhooks.hook: dropped turn.completed of session 's'")
    assert cause in error
    assert URL_TOKEN not in caplog.text


async def test_a_receiver_that_hangs_holds_up_no_session_and_no_other(receiver, other, store):
    receiver.answer, turns = None, SHARE + 2
    webhooks = {"hook": receiver.section(timeout="1h"), "other": other.section()}
    async with running(respond, store, webhooks=webhooks, hibernate_after=0, **METRICS) as client:
        for _ in range(turns):
            await client.run("hello")
        await other.got(turns)
        await receiver.got(SHARE)
        await client.until(lambda session: session.hibernated)
        assert (await scrape(client))["notifications_owed hook"] == turns
    assert len(receiver.requests) == SHARE


@pytest.mark.parametrize(
    "answer", [None, b"HTTP/1.0 429 Slow\r\nRetry-After: 7200\r\n\r\n"], ids=["hangs", "asks"]
)
async def test_one_tenants_flood_holds_up_no_other(receiver, store, monkeypatch, answer):
    receiver.answer = lambda request: answer if request.data["tenant"] == "rival" else 204
    tokens, flood = with_variables(TWO_TENANTS, monkeypatch), sender.AT_ONCE + 2
    webhooks = {"hook": receiver.section(timeout="1h")}
    async with (
        running(respond, store, webhooks=webhooks, tokens=tokens) as client,
        Client(client.server.address, secret_of("acme")) as acme,
        Client(client.server.address, secret_of("rival")) as rival,
    ):
        for _ in range(flood):
            await rival.run("hello", "flood")
        await receiver.got(1 if answer else SHARE)
        await acme.run("hello", "calm")
        await until(lambda: ("turn.completed", "calm") in receiver.told)


async def test_one_that_is_refused_holds_up_no_later_one(receiver, store):
    receiver.answer = lambda request: 500 if request.data["turn"] == 1 else 204
    async with running(respond, store, webhooks={"hook": receiver.section()}) as client:
        await client.run("hello")
        await client.run("hello")
        await until(lambda: any(each.data["turn"] == 2 for each in receiver.requests))


async def test_the_oldest_beyond_the_backlog_are_dropped(receiver, store, monkeypatch, caplog):
    monkeypatch.setattr(notifier, "LOOK_EVERY", 0.02)
    receiver.answer = None
    webhooks = {"hook": receiver.section(max_backlog=2, timeout="1h")}
    async with running(respond, store, webhooks=webhooks, **METRICS) as client:
        for _ in range(5):
            await client.run("hello")
        await until(
            lambda: scrape(client), lambda got: got["notifications_total dropped hook"] == 3
        )
        ends = [(e.seq,) for e in await client.events() if e.HasField("turn_finished")]
        assert query(store, "SELECT seq FROM notifications ORDER BY seq") == ends[-2:]
        await until(lambda: "more than max_backlog were owed" in caplog.text)


async def test_what_a_server_only_records_is_tried_however_late(receiver, store):
    webhooks = {"hook": receiver.section(patience=0.001)}
    async with running(respond, store, webhooks=webhooks, send_webhooks=False) as client:
        await client.run("hello")
    assert not receiver.requests
    async with running(respond, store, webhooks=webhooks):
        await all_sent(store)
    assert receiver.told == [("turn.completed", "s")]


async def test_a_stop_lets_what_is_due_go_out(receiver, store, monkeypatch):
    monkeypatch.setattr(notifier, "CLOSING_SECONDS", 30)
    async with running(respond, store, webhooks={"hook": receiver.section()}) as client:
        await client.run("hello")
    assert (receiver.told, owed(store)) == ([("turn.completed", "s")], [])
