"""Reloads, faults of the config, and the commands that must send nothing."""

import pytest

from sojourn_server import ConfigRefused, Server
from sojourn_server.cli import trials
from sojourn_server.config import load
from tests.harness import Client, until
from tests.operations.support import query
from tests.reload.test_process import cli
from tests.webhooks.support import NEXT_SECRET, SECRET, URL_TOKEN, all_sent, is_signed, owed


def config(store, **webhooks):
    agents = {"default": {}, "second": {}}
    return {"listen": "127.0.0.1:0", "store": str(store), "agents": agents, "webhooks": webhooks}


async def test_a_reload_adds_a_webhook_rotates_its_secret_and_removes_it(receiver, store, tmp_path):
    file = tmp_path / "secret"
    section = {"url": receiver.url, "secret_file": str(file)}
    async with Server(config(store)) as server, Client(server.address) as client:
        await client.run("hello")
        assert not owed(store)
        for secrets in (SECRET, f"\ufeff{SECRET}\r\n{NEXT_SECRET.rstrip('=')}\r\n", NEXT_SECRET):
            file.write_text(secrets)
            await server.reload(config(store, hook=section))
            await client.run("hello")
            await all_sent(store)
        assert (await server.reload(config(store))).changed == ["webhooks.hook"]
        await client.run("hello")
        assert not owed(store)
    signed = [(e.data["turn"], is_signed(e), is_signed(e, NEXT_SECRET)) for e in receiver.requests]
    assert signed == [(2, True, False), (3, True, True), (4, False, True)]


async def test_what_is_owed_follows_the_section_as_far_as_that_covers_it(receiver, other, store):
    receiver.answer = None
    first = config(store, hook=receiver.section(timeout="1h"))
    async with Server(first) as server, Client(server.address) as client:
        await client.run("hello", "kept")
        await client.run("hello", "not-covered", agent={"name": "second"})
        await receiver.got(2)
        await server.reload(config(store))
        await server.reload(config(store, hook=other.section(agents=["default"])))
        await all_sent(store)
    assert other.told == [("turn.completed", "kept")]


@pytest.mark.parametrize("restart", [False, True], ids=["reload", "restart"])
async def test_a_corrected_url_is_tried_at_once(receiver, other, store, restart):
    receiver.answer = b"HTTP/1.0 503 Busy\r\nRetry-After: 3600\r\n\r\n"
    async with Server(config(store, hook=receiver.section())) as server:
        async with Client(server.address) as client:
            await client.run("hello")
        await until(lambda: owed(store) == [("hook", 1)])
        if not restart:
            await server.reload(config(store, hook=other.section()))
            await other.got(1)
    async with Server(config(store, hook=other.section())):
        await all_sent(store)
    assert {each.id for each in other.requests} == {receiver.requests[0].id}


async def test_what_a_removed_section_was_owed_goes_when_its_time_is_up(receiver, store, caplog):
    sections = {"brief": receiver.section(patience=0.001), "long": receiver.section()}
    async with (
        Server(config(store, **sections), send_webhooks=False) as server,
        Client(server.address) as client,
    ):
        await client.run("hello")
    query(store, "UPDATE notifications SET expire_ms = 1 WHERE webhook = 'brief'")
    async with Server(config(store)):
        await until(lambda: "webhooks.brief: dropped the oldest 1" in caplog.text)
    assert (owed(store), receiver.requests) == ([("long", 0)], [])


@pytest.mark.parametrize(
    ("keys", "fault"),
    [
        ({"url": ""}, "give either url or url_env"),
        ({"url": f"example.test/{URL_TOKEN}"}, "its URL must be http"),
        ({"url": f"http://127.0.0.1:99999/{URL_TOKEN}"}, "its URL must be http"),
        ({"url": f"http://127.0.0.1/a {URL_TOKEN}"}, "its URL must be http"),
        ({"url": "", "url_env": "NO_SUCH_URL"}, "the variable NO_SUCH_URL is not set"),
        ({"secret_env": SECRET}, "the variable that secret_env names is not set"),
        ({"secret_env": "", "secret_file": SECRET}, "its secret_file cannot be read"),
        ({"secret_env": "SHORT"}, "24 to 64 bytes in base64"),
        ({"secret_env": "BARE"}, "must be whsec_"),
        ({"secret": SECRET}, "unknown key `secret`"),
        ({"events": ["turn.finished"]}, '"turn.completed"'),
        ({"events": []}, "length >= 1"),
        ({"agents": ["third"]}, "there is no [agents.third] section"),
        ({"workflows": ["job"]}, "there is no [workflows.job] section"),
        ({"tenants": ["acme"]}, "has the tenant 'acme'"),
    ],
)
async def test_a_fault_is_named_and_quotes_no_secret(store, monkeypatch, keys, fault):
    monkeypatch.setenv("SHORT", "whsec_c2hvcnQ=")
    monkeypatch.setenv("BARE", SECRET[6:])
    section = {"url": "http://127.0.0.1:1/", "secret_env": "WEBHOOK_SECRET"} | keys
    with pytest.raises(ConfigRefused) as refusal:
        await Server(config(store, hook=section)).start()
    (named,) = refusal.value.faults
    assert "webhooks.hook: " in named
    assert fault in named
    assert SECRET[6:] not in named
    assert URL_TOKEN not in named


async def test_a_check_reads_the_secrets_and_sends_nothing(receiver, store):
    for variable, passed in ("WEBHOOK_SECRET", True), ("NO_SUCH_SECRET", False):
        loaded = load(config(store, hook=receiver.section(secret_env=variable)))
        results = {each.subject: each.passed async for each in trials.check(loaded)}
        assert results["webhooks"] == passed
    assert not receiver.requests


async def test_a_brief_command_records_without_the_secret_and_a_replay_does_not(
    receiver, tmp_path, monkeypatch
):
    (tmp_path / "sojourn.toml").write_text(receiver.toml())
    monkeypatch.delenv("WEBHOOK_SECRET")
    for words in (
        ("run", "hello", "--session", "s", "--agent", "default"),
        ("sessions", "export", "s", "s.sojourn"),
        ("replay", "s.sojourn"),
    ):
        done = await cli(tmp_path, *words[1:], verb=words[0])
        assert done.returncode == 0, done.stderr
    assert (owed(tmp_path / "sojourn.db"), receiver.requests) == ([("hook", 0)], [])
