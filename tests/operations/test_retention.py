"""Retention deletes what has been at rest for long enough, and nothing else."""

import asyncio
import socket

import pytest

from sojourn_server.clock import now_ms
from sojourn_server.config import load
from sojourn_server.engine.deletion import Eraser
from sojourn_server.engine.retention import Retention
from sojourn_server.errors import StartupError
from tests.harness import command, reason, refusal, until
from tests.operations.support import AGENTS, flaws, ids, populate, running, sql


@pytest.fixture
def retentions(monkeypatch):
    """Takes the place of the timer, so that a test can run one pass with its own cut-off."""
    found = []

    async def note(retention):
        found.append(retention)

    monkeypatch.setattr(Retention, "keep_expiring", note)
    return found


async def next_ms():
    now = now_ms()
    while now_ms() == now:
        await asyncio.sleep(0.001)
    return now_ms()


async def test_sessions_at_rest_go_with_their_children_and_the_rest_stay(model, tmp_path):
    async with running(model, store := tmp_path / "db") as client:
        await populate(client)
        checkpoint = {"checkpoints": {"before_model": True}}
        await client.run("hello", "paused", options=checkpoint)
        await client.CreateSession(session_id="new")
    async with running(model, store, retention="0.001s") as client:
        await until(lambda: ids(client), lambda found: len(found) <= 2)
        assert await ids(client) == {"looping", "paused"}
        assert reason(await refusal(client.session("s"))) == "SESSION_DELETED"
    assert await flaws(store) == []


async def test_any_recent_event_keeps_a_session_and_a_childs_keeps_its_parent(
    model, tmp_path, retentions
):
    async with running(model, tmp_path / "db", retention="1d") as client:
        for name, text in (("old", "hello"), ("anchored", "hello"), ("parent", "delegate")):
            await client.run(text, name)
        (child,) = (await client.ListSessions(parent_session_id="parent")).sessions
        await client.until(lambda session: session.last_result.status, child.id)
        cut_off = await next_ms()
        for name in ("anchored", child.id):  # which leaves the session's row as it was
            await client.submit(command(anchor={"label": "here"}), name)

        assert await retentions[0].expire(cut_off) == 1
        assert await ids(client) == {"anchored", "parent", child.id}


async def test_a_message_that_races_the_deletion_saves_the_session(
    model, tmp_path, retentions, monkeypatch
):
    async def delete_late(*args, delete=Eraser.delete, **options):
        await client.run("just in time")
        await delete(*args, **options)

    monkeypatch.setattr(Eraser, "delete", delete_late)
    async with running(model, tmp_path / "db", retention="1d") as client:
        await client.run("hello")
        assert await retentions[0].expire(await next_ms()) == 0
        assert (await client.run("and again")).turn.number == 3
        monkeypatch.undo()
        assert await retentions[0].expire(await next_ms()) == 1


async def test_a_damaged_journal_does_not_keep_the_others(model, tmp_path):
    async with running(model, store := tmp_path / "db") as client:
        for name in ("damaged", "sound"):
            await client.run("hello", name)
    first = "(SELECT min(key) FROM sessions)"
    sql(store, f"DELETE FROM snapshots; UPDATE events SET body = x'ff' WHERE session = {first}")
    async with running(model, store, retention="0.001s") as client:
        await until(lambda: is_gone(client, "sound"), bool)


async def is_gone(client, session_id):
    (outcome,) = await asyncio.gather(client.session(session_id), return_exceptions=True)
    return isinstance(outcome, Exception) and reason(outcome) == "SESSION_DELETED"


def test_a_command_that_only_reads_deletes_nothing_and_opens_no_port(cli):
    cli("run", "hello", "--session", "s", "--agent", "default")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        settings = f'retention = "0.001s"\ntelemetry.metrics = {taken.getsockname()[1]}\n'
        (cli.folder / "sojourn.toml").write_text(settings + cli.config)
        cli("sessions", "list")
        assert "hello" in cli("sessions", "tail", "s", "--no-follow")[0]


@pytest.mark.parametrize("value", [30, "30", "0d", "-1d", "1y", ""])
def test_retention_needs_a_unit_and_a_length(value):
    with pytest.raises(StartupError, match='as in "30d" or "3600s"'):
        load({}, retention=value)


async def test_a_background_call_keeps_a_session_that_is_paused(model, tmp_path, retentions):
    tools = AGENTS["tools"] | {"pay": AGENTS["tools"]["pay"] | {"background": True}}
    async with running(model, tmp_path / "db", retention="1d", tools=tools) as client:
        await client.run("pay")
        await client.submit(command(pause={}))
        assert (await client.session()).background_calls
        assert await retentions[0].expire(await next_ms()) == 0
