"""Operations on PostgreSQL. Collected only where SOJOURN_TEST_POSTGRES is set."""

import asyncio
from urllib.parse import urlsplit

import asyncpg
import pytest

from sojourn import v1 as pb
from sojourn_server.errors import StartupError
from sojourn_server.store.notices import Notices
from tests import postgres
from tests.harness import command, reason, refusal, until
from tests.operations.support import (
    READY,
    STORE_DOWN,
    Feed,
    approve,
    contents,
    flaws,
    health,
    ids,
    populate,
    respond,
    running,
    scrape,
    sql,
)


@pytest.fixture
def url():
    assert postgres.URL, f"set {postgres.VARIABLE}"
    with postgres.schema() as url:
        yield url


async def copy(cli, url, **options):
    return "".join(await asyncio.to_thread(cli, "store", "copy", url, **options))


async def test_a_backup_is_restored_only_into_an_empty_store(cli, model, url):
    async with running(model, saved := cli.folder / "saved.db") as client:
        await populate(client)
        before = await contents(client)

    restore = "store", "restore", saved, "--store", url
    await asyncio.to_thread(cli, *restore)
    assert "is not empty" in await asyncio.to_thread(cli.refused, *restore)
    async with running(model, url) as client:
        assert await contents(client) == before


async def test_a_copy_serves_all_that_the_file_did(cli, model, url):
    async with running(model, cli.folder / "sojourn.db") as client:
        await populate(client)
        before = await contents(client)
        await (stale := Feed(client)).take(1)

    assert "Memories: 1. Tombstones: 1." in await copy(cli, url)
    assert await flaws(url) == []
    assert postgres.sql(url, "SELECT DISTINCT position FROM notices") == [(0,)]
    async with running(model, url, telemetry={"metrics": 0}) as client:
        assert await contents(client) == before
        assert reason(await refusal(client.session("deleted"))) == "SESSION_DELETED"
        assert (await client.run("more", "fork", command_id="second")).turn.number == 7
        assert (await scrape(client))["sessions waiting"] == 1
        assert reason(await refusal(Feed(client, stale.cursor).take(1))) == "CURSOR_PAST_END"
        feed = Feed(client)
        assert ("waiting", pb.SESSION_STATUS_WAITING) in await feed.statuses(1)
        await approve(client, "waiting")
        assert await feed.statuses(1) == [("waiting", pb.SESSION_STATUS_FINISHED)]
        assert "in use" in await copy(cli, url, status=1)
    assert "not empty" in await copy(cli, url, status=1)


async def test_a_copy_that_fails_half_way_leaves_nothing_and_can_be_run_again(cli, model, url):
    async with running(model, file := cli.folder / "sojourn.db") as client:
        await client.run("hello")
    sql(file, "INSERT INTO tombstones VALUES ('default', 'a' || char(0) || 'b')")

    assert "invalid byte sequence" in await copy(cli, url, status=1)
    assert postgres.sql(url, "SELECT count(*) FROM events") == [(0,)]
    sql(file, "DELETE FROM tombstones")
    assert "Sessions: 1." in await copy(cli, url)


async def test_verify_reads_beside_a_node_and_rebuilds_without_one(model, url):
    async with running(model, url) as client:
        await populate(client)
        assert await flaws(url) == []
        with pytest.raises(StartupError, match="in use"):
            await flaws(url, rebuild=True)
    for statement in (
        "UPDATE sessions SET status = 1, due_ms = NULL",
        "UPDATE events SET landmark = NULL",
        "UPDATE snapshots SET state = substr(state, 1, 40)",
        "UPDATE notices SET position = 2^60",
        "DELETE FROM labels",
        "DELETE FROM blob_refs",
    ):
        postgres.sql(url, statement)
        found = await flaws(url, rebuild=True)
        assert found and all(flaw.mend for flaw in found)
        assert await flaws(url) == []


async def test_a_rebuild_for_another_cluster_refuses_the_old_ones_cursors(model, url):
    async with running(model, url) as client:
        await client.run("hello")
        await (stale := Feed(client)).take(1)
    postgres.sql(url, "UPDATE notices SET position = 2^60")
    await flaws(url, rebuild=True)
    async with running(model, url) as client:
        assert reason(await refusal(Feed(client, stale.cursor).take(1))) == "CURSOR_PAST_END"
        assert [session.id for session in await Feed(client).take(1)] == ["s"]


async def test_two_nodes_expire_each_session_once_wherever_it_is_held(model, url, caplog):
    async with (
        running(model, url, retention="0.5s") as one,
        running(model, url, retention="0.5s") as other,
    ):
        await one.run("pay", "paused")
        await one.submit(command(pause={}), "paused")
        for number in range(6):
            await (one, other)[number % 2].run("delegate", f"s{number}")
        await until(lambda: ids(one), {"paused"}.__eq__)
    assert postgres.sql(url, "SELECT count(*) FROM tombstones") == [(12,)]
    assert "retention could not" not in caplog.text


async def test_the_feed_follows_other_nodes_and_resumes_on_any(model, url):
    async with running(model, url) as one, running(model, url) as other:
        feed = Feed(other)
        await one.run("pay", "first")
        assert await feed.statuses(1) == [("first", pb.SESSION_STATUS_WAITING)]
        await other.run("pay", "second")
        assert await Feed(one, feed.cursor).statuses(1) == [("second", pb.SESSION_STATUS_WAITING)]


async def test_health_and_metrics_outlive_the_database(model):
    with postgres.Postgres() as database:
        async with running(model, database.url, telemetry={"metrics": 0}) as client:
            assert await health(client) == READY
            await asyncio.to_thread(database.crash)
            await until(lambda: health(client), STORE_DOWN.__eq__)
            seen = await scrape(client)
            assert "resident_sessions" in seen and "sessions waiting" not in seen
            await asyncio.to_thread(database.start)
            await until(lambda: health(client), READY.__eq__)


def test_check_and_verify_make_no_tables_and_show_no_password(cli, url):
    assert "a server will make it" in cli("check", "--store", url)[0]
    assert "there is no store" in cli.refused("store", "verify", "--rebuild", "--store", url)
    assert postgres.sql(url, "SELECT to_regclass('sojourn')") == [(None,)]

    place = urlsplit(url).netloc.rpartition("@")[2]
    for password in ("swordfish", "sword@fish"):
        out, err = cli("check", "--store", f"postgresql://nobody:{password}@{place}/x", status=1)
        assert "FAILED  store" in out and "fish" not in out + err


async def test_the_storage_quota_holds_across_nodes_and_outlives_them(model, url):
    quota = {"tenant_defaults": {"max_stored_bytes": 100_000}}
    async with running(model, url, **quota) as one, running(model, url, **quota) as other:
        await one.CreateSession(session_id="small")
        await one.run("word " * 19_950, "large")
        assert reason(await refusal(other.run("hello", "new"))) == "STORAGE_QUOTA"
    async with running(model, url, **quota) as later:
        assert postgres.sql(url, "SELECT node FROM stored_bytes") == [(0,)]
        assert reason(await refusal(later.ForkSession(session_id="small"))) == "STORAGE_QUOTA"
        await later.DeleteSession(session_id="large")
        assert (await later.run("hello", "new")).turn.result.text


async def test_a_feed_has_not_caught_up_while_an_open_transaction_holds_a_change_back(monkeypatch):
    looks, after = [], Notices.after

    async def look(*given):
        looks.append(page := await after(*given))
        return page

    monkeypatch.setattr(Notices, "after", look)
    with postgres.schema() as url:
        async with running(respond, url) as client:
            other = await asyncpg.connect(url)
            try:
                await other.execute("BEGIN; SELECT pg_current_xact_id()")
                await client.run("pay", "early")
                call, seen = client.WatchSessions(with_waits=True), []
                await until(lambda: len(looks) > 1)
            finally:
                await other.close()
            while not (response := await call.read()).caught_up:
                seen += [session.id for session in response.sessions]
            call.cancel()
    assert seen == ["early"]
