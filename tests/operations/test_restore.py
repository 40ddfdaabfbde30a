"""`sojourn store restore`."""

import asyncio
import contextlib
import errno
import os
import shutil
import sqlite3
import stat

import pytest

from sojourn_server.config import load
from sojourn_server.errors import StartupError
from sojourn_server.store.maintenance import restore as restoring
from tests.harness import Client, ServerProcess, reason, refusal
from tests.operations.support import Feed, contents, flaws, ids, rows, running, sql
from tests.operations.test_store_commands import DAMAGE, populated  # noqa: F401


@pytest.fixture
def saved(populated, cli):  # noqa: F811
    return shutil.copy(populated, cli.folder / "saved.db")


async def restore(cli, *arguments, **options):
    return "".join(await asyncio.to_thread(cli, "store", "restore", *arguments, **options))


async def test_a_cursor_is_refused_after_a_restore_however_far_the_feed_has_come(cli, model):
    async with running(model, store := cli.folder / "sojourn.db") as client:
        await asyncio.to_thread(cli, "store", "backup", "monday.db")
        await client.run("hello", "lost")
        await (feed := Feed(client)).take(1)
    await restore(cli, "monday.db", "--replace")
    async with running(model, store) as client:
        for name in ("a", "b"):
            await client.run("hello", name)
        assert reason(await refusal(Feed(client, feed.cursor).take(1))) == "CURSOR_PAST_END"
        await (feed := Feed(client)).take(2)
        await client.run("hello", "c")
        # A cursor of release 0.1.0 has only the first two parts.
        for cursor in (feed.cursor, feed.cursor.rpartition(".")[0]):
            assert [session.id for session in await Feed(client, cursor).take(1)] == ["c"]


async def test_a_backup_becomes_the_store_where_a_server_has_only_started(cli, model, saved):
    async with running(model, saved) as client:
        before = await contents(client)
    unchanged = saved.read_bytes()
    async with running(model, store := cli.folder / "sojourn.db"):
        pass

    assert (await restore(cli, "saved.db")).startswith("Restored. Sessions: ")
    assert saved.read_bytes() == unchanged
    assert stat.S_IMODE(store.stat().st_mode) == 0o600
    assert not [*cli.folder.glob("*replaced*"), *cli.folder.glob(".sojourn-*")]
    async with running(model, store) as client:
        assert await contents(client) == before
        assert (await client.run("hello")).turn.result.text


async def test_neither_a_server_nor_data_is_overrun_and_a_crashs_log_is_kept(cli, model, saved):
    store = cli.folder / "sojourn.db"
    with ServerProcess(cli.folder, cli.config) as server:
        async with Client(server.address) as client:
            await client.run("hello", "newer")
        assert "stop it first" in await restore(cli, "saved.db", "--replace", status=1)
        server.kill()
    assert (cli.folder / "sojourn.db-wal").stat().st_size
    assert "holds data: give --replace" in await restore(cli, "saved.db", status=1)
    with contextlib.closing(sqlite3.connect(f"file:{store}?mode=ro", uri=True)) as reader:
        reader.execute("SELECT count(*) FROM sessions").fetchall()
        assert "another program" in await restore(cli, "saved.db", "--replace", status=1)

    assert "sojourn.db.replaced-1" in await restore(cli, "saved.db", "--replace")
    assert await flaws(store) == [] and rows(store, "events") == rows(saved, "events")
    assert "sojourn.db.replaced-2" in await restore(cli, "sojourn.db.replaced-1", "--replace")
    async with running(model, store) as client:
        assert await ids(client) == {"newer"}


async def test_a_store_that_cannot_be_read_is_set_aside_only_when_asked(cli, saved):
    (store := cli.folder / "sojourn.db").write_bytes(b"garbage" * 1000)
    assert "holds data" in await restore(cli, "saved.db", status=1)
    await restore(cli, "saved.db", "--replace")
    assert (cli.folder / "sojourn.db.replaced-1").read_bytes() == b"garbage" * 1000
    assert await flaws(store) == []


async def test_a_bad_backup_changes_nothing(cli, saved):
    whole = shutil.copy(saved, cli.folder / "sojourn.db").read_bytes()
    (cli.folder / "cut.db").write_bytes(whole[: len(whole) // 2])
    sql(cli.folder / "other.db", "CREATE TABLE orders (id)")
    sql(shutil.copy(saved, cli.folder / "newer.db"), "PRAGMA user_version = 999")
    sql(saved, DAMAGE["event 3 is missing"])
    for file, cause in {
        "cut.db": "malformed",
        "other.db": "not a Sojourn database",
        "newer.db": "newer Sojourn",
        "sojourn.db": "the store itself",
        "saved.db": "accept that with --despite-damage",
    }.items():
        assert cause in await restore(cli, file, "--replace", status=1)
        assert (cli.folder / "sojourn.db").read_bytes() == whole
    assert "event 3 is missing" in await restore(cli, "saved.db", "--replace", "--despite-damage")
    assert rows(cli.folder / "sojourn.db", "events") == rows(saved, "events")


async def replace_in_process(store, saved):
    def progress(*_):
        return contextlib.nullcontext(lambda _: None)

    config = load({}, store=str(store))
    await restoring.restore(config, saved, progress, print, over_data=True, despite_damage=False)


@pytest.mark.parametrize("step", ["link", "replace"])
async def test_a_swap_that_fails_leaves_the_store_with_its_log(cli, saved, step, monkeypatch):
    (store := cli.folder / "sojourn.db").write_bytes(b"garbage" * 1000)
    (log := cli.folder / "sojourn.db-wal").write_bytes(b"commits" * 1000)
    usual = getattr(os, step)

    def failing(source, target):
        if str(store) in (str(source), str(target)):
            raise OSError(errno.EBUSY, "It is mounted")
        usual(source, target)

    monkeypatch.setattr(os, step, failing)
    with pytest.raises(StartupError, match="It is mounted"):
        await replace_in_process(store, saved)
    assert store.read_bytes() == b"garbage" * 1000 and log.read_bytes() == b"commits" * 1000
    assert not [*cli.folder.glob("*replaced*"), *cli.folder.glob(".sojourn-*")]


async def test_a_store_that_cannot_be_read_keeps_its_log(cli, saved):
    (cli.folder / "sojourn.db").write_bytes(b"garbage" * 1000)
    (cli.folder / "sojourn.db-wal").write_bytes(b"commits" * 1000)
    assert f"The store is {cli.folder.resolve()}" in await restore(cli, "saved.db", "--replace")
    assert (cli.folder / "sojourn.db.replaced-1-wal").read_bytes() == b"commits" * 1000


async def test_the_commits_behind_a_damaged_part_of_the_log_are_kept(cli, saved):
    with ServerProcess(cli.folder, cli.config) as server:
        async with Client(server.address) as client:
            await client.run("Only the log has this.")
        server.kill()
    damaged = bytearray((log := cli.folder / "sojourn.db-wal").read_bytes())
    damaged[damaged.index(b"Only the log has this.") - 1] ^= 1
    log.write_bytes(damaged)
    assert "holds data" in await restore(cli, "saved.db", status=1)
    await restore(cli, "saved.db", "--replace")
    assert (cli.folder / "sojourn.db.replaced-1-wal").read_bytes() == damaged
