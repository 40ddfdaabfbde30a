"""WatchSessions: the tenant's feed of sessions that begin to wait, pause or finish."""

import asyncio

import pytest

from sojourn import v1 as pb
from sojourn_server.testing import Gate, Reply
from tests.harness import Client, command, reason, refusal, send
from tests.operations.support import CALLS, Feed, approve, respond, running, scrape

FINISHED, WAITING = pb.SESSION_STATUS_FINISHED, pb.SESSION_STATUS_WAITING


async def test_waits_pauses_and_ends_come_as_they_happen(model, tmp_path):
    async with running(model, tmp_path / "db") as client:
        feed = Feed(client)
        await client.CreateSession(session_id="quiet")
        await client.run("pay")
        (waiting,) = await feed.take(1)
        assert (waiting.id, waiting.waits[0].review.call.name) == ("s", "pay")

        await approve(client)
        assert await feed.statuses(1) == [("s", FINISHED)]
        await client.run("fail")
        assert await feed.statuses(1) == [("s", pb.SESSION_STATUS_ERROR)]
        await client.submit(command(pause={}))
        assert await feed.statuses(1) == [("s", pb.SESSION_STATUS_PAUSED)]


async def test_a_pause_in_the_middle_of_a_step_comes_once_it_has_taken_hold(model, tmp_path):
    model.add(Reply(calls=[CALLS["look"]], hold=(gate := Gate())))
    async with running(model, tmp_path / "db") as client:
        await client.CreateSession(session_id="s")
        await client.submit(send("hello"))
        await gate.reached
        await client.submit(command(pause={}))
        feed = Feed(client)
        gate.open()
        assert await feed.statuses(1) == [("s", pb.SESSION_STATUS_PAUSED)]


async def test_a_cursor_resumes_across_a_restart_and_wakes_nothing(model, tmp_path):
    async with running(model, tmp_path / "db") as client:
        for name in ("seen", "again"):
            await client.run("hello", name)
        await (feed := Feed(client)).take(2)
        for name, text in (("a", "pay"), ("gone", "hi"), ("again", "hi"), ("again", "pay")):
            await client.run(text, name)
        await client.DeleteSession(session_id="gone")
    async with running(model, tmp_path / "db") as client:
        resumed = Feed(client, feed.cursor)
        assert await resumed.statuses(2) == [("a", WAITING), ("again", WAITING)]
        assert all(session.hibernated for session in (await client.ListSessions()).sessions)
        assert [session.id for session in await Feed(client).take(3)] == ["seen", "a", "again"]


async def test_deleting_the_newest_session_does_not_hide_the_next(model, tmp_path):
    async with running(model, tmp_path / "db") as client:
        await client.CreateSession(session_id="older")
        await client.run("hello", "newer")
        await (feed := Feed(client)).take(1)
        await client.DeleteSession(session_id="newer")
        await client.run("hello", "older")
        assert await feed.statuses(1) == [("older", FINISHED)]


async def test_more_than_a_page_at_once_loses_and_doubles_none(model, tmp_path):
    names = [f"s{number}" for number in range(150)]
    async with running(model, tmp_path / "db") as client:
        live = asyncio.create_task(Feed(client).take(150))
        await asyncio.gather(*(client.run("hi", name) for name in names))
        for sessions in (await live, await Feed(client).take(150)):
            assert sorted(session.id for session in sessions) == sorted(names)


async def test_a_tenant_sees_its_own_sessions_only(model, tmp_path, monkeypatch):
    tokens = {}
    for name in ("ACME", "OTHER"):
        monkeypatch.setenv(name, name)
        tokens[name] = {"token_env": name, "tenant": name, "scopes": ["chat", "review", "admin"]}
    async with (
        running(model, tmp_path / "db", tokens=tokens, telemetry={"metrics": 0}) as anyone,
        Client(anyone.server.address, "ACME") as acme,
        Client(anyone.server.address, "OTHER") as other,
    ):
        await other.run("pay", "theirs")
        await acme.run("pay", "ours")
        assert await Feed(acme).statuses(1) == [("ours", WAITING)]
        assert await Feed(other).statuses(1) == [("theirs", WAITING)]
        assert (await scrape(anyone))["sessions waiting"] == 2


@pytest.mark.parametrize("cursor", ["junk", "1.junk", "-1.0", "9" * 30])
async def test_a_cursor_that_no_server_gave_is_refused(model, tmp_path, cursor):
    async with running(model, tmp_path / "db") as client:
        error = await refusal(Feed(client, cursor).take(1))
    assert (reason(error), error.details().split()[0]) == ("INVALID_ARGUMENT", "cursor")


async def test_a_cursor_from_ahead_of_a_restored_store_is_refused_and_not_left_deaf(
    model, tmp_path
):
    async with running(model, tmp_path / "db") as client:
        for _ in range(3):
            await client.run("hello")
        await (feed := Feed(client)).take(1)
    async with running(model, tmp_path / "restored") as client:
        error = await refusal(asyncio.wait_for(Feed(client, feed.cursor).take(1), 5))
    assert reason(error) == "CURSOR_PAST_END"


async def test_a_feed_of_waits_leaves_out_the_rest_and_says_when_it_has_caught_up(tmp_path):
    async with running(respond, tmp_path / "sojourn.db") as client:
        for text, session_id in ("hello", "done"), ("pay", "early"), ("pay", "answered"):
            await client.run(text, session_id)
        await approve(client, "answered")
        call, seen = client.WatchSessions(with_waits=True), []
        while not (response := await call.read()).caught_up:
            seen += [session.id for session in response.sessions]
        assert (seen, list(response.sessions)) == (["early"], [])
        call.cancel()
        call = client.WatchSessions(with_waits=True, cursor=response.cursor)
        await client.run("hello", "done")
        await client.run("pay", "late")
        while not (response := await call.read()).sessions:
            pass
        assert [session.id for session in response.sessions] == ["late"]
        call.cancel()
