"""The SQLite file: whose it is, its format, and what other processes do to it."""

import contextlib
import sqlite3

import pytest

from sojourn import v1 as pb
from sojourn_server.errors import StartupError
from sojourn_server.store import schema
from sojourn_server.testing import ScriptedServer
from tests.conversation.support import assert_goes_on, dialogue, failure, running
from tests.harness import Client, send

FORMAT = len(schema.MIGRATIONS)


def connect(path):
    return contextlib.closing(sqlite3.connect(path, isolation_level=None))


def sql(path, statement):
    with connect(path) as db:
        return db.execute(statement).fetchall()


@pytest.fixture
async def path(tmp_path):
    """A store at rest, with one turn in the session "s"."""
    async with running(None, tmp_path) as client:
        await client.run("one")
    return tmp_path / "sojourn.db"


async def assert_refused(path, why):
    with pytest.raises(StartupError, match=why) as raised:
        async with ScriptedServer(store=str(path)):
            pass
    assert str(path.resolve()) in str(raised.value)


async def assert_intact(path):
    async with running(None, path.parent) as client:
        await assert_goes_on(client, "one")


async def test_every_file_is_private_to_its_owner(tmp_path):
    async with running(None, tmp_path) as client:
        await client.run("one")
        modes = {file.name: file.stat().st_mode & 0o777 for file in tmp_path.iterdir()}
    assert {"sojourn.db", "sojourn.db-wal"} <= modes.keys()
    assert set(modes.values()) == {0o600}


async def test_a_store_has_one_server_under_any_name(path):
    (link := path.with_name("link.db")).symlink_to(path)
    async with running(None, path.parent) as client:
        for name in (path, link):
            await assert_refused(name, "in use by another Sojourn server")
        await assert_goes_on(client, "one")


async def test_another_programs_file_is_refused_and_left_as_it_was(tmp_path):
    database, notes = tmp_path / "shop.db", tmp_path / "notes.txt"
    sql(database, "CREATE TABLE orders (id)")
    notes.write_text("Buy milk.\n" * 100)
    for file, why in ((database, "not a Sojourn database"), (notes, "not a database")):
        before = file.read_bytes()
        await assert_refused(file, why)
        assert file.read_bytes() == before


async def test_a_newer_format_is_refused_and_left_as_it_was(path):
    sql(path, f"PRAGMA user_version = {FORMAT + 1}")
    before = path.read_bytes()
    await assert_refused(path, "newer Sojourn")
    assert path.read_bytes() == before


async def test_a_damaged_file_is_named_and_not_kept_locked(path):
    whole = path.read_bytes()
    (page,) = sql(path, "SELECT rootpage FROM sqlite_master WHERE name = 'sessions_by_age'")[0]
    for damaged in (
        whole[: len(whole) // 2],
        whole[:4096] + bytes(4096 * page) + whole[4096 * (page + 1) :],
    ):
        path.write_bytes(damaged)
        await assert_refused(path, "malformed")
    path.write_bytes(whole)
    await assert_intact(path)


async def test_migrations_run_in_order_once_and_each_whole_or_not_at_all(path, monkeypatch):
    def add_migrations(*later):
        monkeypatch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS[:FORMAT], *later])

    create, fill = "CREATE TABLE later (n {int64})", "INSERT INTO later VALUES (1)"
    add_migrations([create], [fill, "not SQL"])
    await assert_refused(path, "syntax error")
    assert sql(path, "PRAGMA user_version") == [(FORMAT + 1,)]
    assert sql(path, "SELECT n FROM later") == []

    add_migrations([create], [fill])
    async with running(None, path.parent):
        pass
    await assert_intact(path)
    assert sql(path, "PRAGMA user_version") == [(FORMAT + 2,)]
    assert sql(path, "SELECT n FROM later") == [(1,)]


@pytest.mark.parametrize(
    "change",
    [
        "DELETE FROM snapshots",
        "UPDATE snapshots SET state = x'00ff'",
        "UPDATE snapshots SET state = substr(state, 1, 20)",
    ],
    ids=["missing", "of another version", "damaged"],
)
async def test_a_session_needs_no_snapshot(path, change):
    async with running(None, path.parent) as client:
        before = await client.session()
    assert sql(path, "SELECT count(*) FROM snapshots") == [(1,)]
    sql(path, change)

    async with ScriptedServer(store=str(path)) as server, Client(server.address) as client:
        assert (await client.ListSessions()).sessions == [before]
        await assert_goes_on(client, "one")
        assert dialogue(server.model.requests[0])[0] == ("user", "one")


async def test_a_write_lock_held_elsewhere_delays_commands_and_keeps_their_order(path):
    async with running(None, path.parent) as client:
        stream, commands = await client.attach("s"), [send("two"), send("three")]
        with connect(path) as other:
            other.execute("BEGIN IMMEDIATE")
            for each in commands:
                await stream.call.write(pb.ConverseRequest(command=each))
                assert len(await client.events()) == 6  # reads go on
            await stream.until(lambda: stream.acks)
        await stream.until(lambda: len(stream.acks) == 2)
        assert set(map(failure, stream.acks)) == {("UNAVAILABLE", "STORE_UNAVAILABLE")}

        for each in commands:
            assert not (await client.submit(each)).duplicate
        await assert_goes_on(client, "one", "two", "three")
