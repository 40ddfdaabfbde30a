"""A redaction finds each journal that shares the message, and no other."""

import contextlib
import sqlite3

import pytest

from sojourn import v1 as pb
from sojourn_server.core.session import lifecycle
from sojourn_server.engine import facts
from sojourn_server.testing import Reply, ScriptedServer
from tests.compatibility.agents import CONFIG
from tests.compatibility.test_conversion import format_1
from tests.erasure.support import (
    MARK,
    at_rest,
    check_gone,
    exported,
    imported,
    position,
    redact,
    running,
)
from tests.harness import Client, command


async def fork_at(client, kind):
    seq = await position(client, kind)
    await client.ForkSession(session_id="s", new_session_id="early", seq=seq)


async def test_a_fork_within_a_history_is_found_after_a_later_message_has_gone(tmp_path):
    history = [{"role": "user", "text": text} for text in (MARK, "Something else")]
    async with running(tmp_path) as client:
        await client.CreateSession(session_id="s", history=history)
        await fork_at(client, "turn_finished")
        assert len(await redact(client, "turn_queued", which=1)) == 1
        assert len(await redact(client, "turn_queued")) == 2
        await check_gone(client, tmp_path)


async def test_an_old_export_is_found_by_a_repeat(tmp_path):
    async with running(tmp_path) as client:
        await client.run(MARK, annotations={"title": MARK})
        data = await exported(client)
        await redact(client, "turn_queued")
        await imported(client, data, "restored")
        assert len(await redact(client, "turn_queued")) == 2
        await check_gone(client, tmp_path)


async def test_a_fork_from_before_a_regeneration_loses_the_message(tmp_path):
    async with running(tmp_path) as client:
        await client.run(MARK)
        await fork_at(client, "turn_finished")
        await client.submit(command(rewind={"regenerate": True}))
        await at_rest(client)
        await client.ForkSession(session_id="s", new_session_id="late")
        done = await redact(client, "turn_queued", which=1)
        assert [each.session_id for each in done] == ["s", "late", "early"]
        await check_gone(client, tmp_path)


async def test_a_fork_from_before_an_iteration_loses_the_loops_message(tmp_path):
    spec = {"input": {"text": MARK}, "every": {"seconds": 3600}, "limits": {"unlimited": True}}
    async with running(tmp_path) as client:
        await client.CreateSession(session_id="s")
        await client.submit(command(start_loop={"spec": spec}))
        await client.until(lambda session: session.loops[0].iterations == 1)
        await client.submit(command(stop_loop={"loop": 1}))
        await at_rest(client)
        await fork_at(client, "loop_started")
        await redact(client, "turn_queued")
        await check_gone(client, tmp_path)


async def test_a_title_goes_with_a_later_message_that_it_repeats(tmp_path):
    async with running(tmp_path) as client:
        await client.run("Hello", annotations={"title": MARK})
        await client.run(MARK)
        await redact(client, "turn_queued", which=1)
        await check_gone(client, tmp_path)


async def test_a_message_goes_from_the_failure_of_its_retry(tmp_path):
    refusals = [Reply(status=404, error=f"Nothing for {MARK}")] * 2
    async with running(tmp_path, [*refusals, *["Fine."] * 3]) as client:
        await client.run(MARK)
        await client.submit(command(retry={}))
        await at_rest(client)
        assert MARK in (await client.events())[-1].turn_finished.result.failure.message
        await redact(client, "turn_queued")
        await check_gone(client, tmp_path)


async def test_a_session_that_began_alike_in_the_same_moment_keeps_its_message(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(facts, "now_ms", lambda: 1_700_000_000_000)
    async with running(tmp_path) as client:
        first, twin = [
            (await client.RunTurn(agent={}, input={"text": text})).session.id
            for text in (MARK, "Hello")
        ]
        await client.ForkSession(session_id=first, new_session_id="fork")
        await client.ForkSession(session_id=twin, new_session_id="twins_fork")
        for _ in range(2):
            done = await redact(client, "turn_queued", first)
            assert [each.session_id for each in done] == [first, "fork"]


async def test_an_import_is_found_where_format_1_wrote_the_labels_in_any_order(tmp_path):
    path = format_1(tmp_path)
    where = "seq = 1 AND session = (SELECT key FROM sessions WHERE id = 'guards')"
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        (body,) = database.execute(f"SELECT body FROM events WHERE {where}").fetchone()
        # Encodings that follow each other are merged, so the labels stand as no server sorts them.
        for name in "ba":
            body += pb.Event(session_created={"metadata": {name: name}}).SerializeToString()
        database.execute(f"UPDATE events SET body = ? WHERE {where}", [body])
        database.execute("DELETE FROM snapshots")
    async with (
        ScriptedServer([], CONFIG, store=str(path)) as server,
        Client(server.address) as client,
    ):
        await imported(client, await exported(client, "guards"), "restored")
        done = await redact(client, "turn_queued", "guards")
        assert [each.session_id for each in done] == ["guards", "restored"]


@pytest.mark.parametrize("named", ["s", "twin", "early", "restored", "twins_fork"])
async def test_identical_sessions_of_format_1_are_no_copies_of_each_other(
    tmp_path, monkeypatch, named
):
    monkeypatch.setattr(facts, "now_ms", lambda: 1_700_000_000_000)
    async with running(tmp_path) as client:
        names = {}
        with monkeypatch.context() as unmarked:
            unmarked.setattr(lifecycle, "journal_mark", lambda _: b"")
            for name in ("s", "twin"):
                names[name] = (await client.RunTurn(agent={}, input={"text": MARK})).session.id
        await client.ForkSession(session_id=names["s"], new_session_id="middle")
        await client.ForkSession(session_id="middle", new_session_id="early", seq=3)
        await client.ForkSession(session_id=names["twin"], new_session_id="twins_fork")
        await imported(client, await exported(client, names["s"]), "restored")
        done = await redact(client, "turn_queued", names.get(named, named))
        families = {names["s"], "middle", "early", "restored"}, {names["twin"], "twins_fork"}
        assert {each.session_id for each in done} == families["twin" in named]
