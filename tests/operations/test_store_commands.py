"""`sojourn store backup` and `verify`, and what `copy` refuses before it reaches PostgreSQL."""

import asyncio
import contextlib
import os
import pty
import shutil
import stat

import pytest

from sojourn_server.config import load
from sojourn_server.errors import StartupError
from sojourn_server.store.maintenance.backup import backup
from sojourn_server.testing import ScriptedModel
from tests.operations.support import contents, flaws, no_bar, populate, respond, rows, running, sql

S = "(SELECT key FROM sessions WHERE id = 's')"
REBUILT = ("sessions", "labels", "events", "blobs", "blob_refs", "memories", "tombstones")
MENDABLE = {
    "wrong status": "UPDATE sessions SET status = 1 WHERE id = 'waiting'",
    "wrong has_loops, due_ms": "UPDATE sessions SET has_loops = 0, due_ms = NULL",
    "wrong parent_id": "UPDATE sessions SET parent_id = NULL",
    "labels differ": "UPDATE labels SET label = 7",
    "filed wrongly": "UPDATE events SET kind = 0, landmark = NULL",
    "filed wrongly, first event 2": f"UPDATE events SET command = NULL WHERE session = {S}",
    "snapshot differs": "UPDATE snapshots SET state = substr(state, 1, 40)",
    "references to blobs differ": "DELETE FROM blob_refs",
    "no session's key": "INSERT INTO labels VALUES (1, 'a', 'b', 2)",
    "nothing refers to it": "INSERT INTO blobs SELECT 'other', id, data, size, pieces FROM blobs",
}
DAMAGE = {
    "event 3 is missing": f"DELETE FROM events WHERE session = {S} AND seq = 3",
    "event 4 is damaged": f"UPDATE events SET body = x'ffff' WHERE session = {S} AND seq = 4",
    "journal is empty": f"DELETE FROM events WHERE session = {S}",
    "no row in sessions": "DELETE FROM sessions WHERE id = 's'",
    "do not match its hash": "UPDATE blobs SET data = x'00'",
    "it is damaged": "UPDATE memories SET body = x'ff'",
    "recorded as deleted": "INSERT INTO tombstones VALUES ('default', 's')",
}


@pytest.fixture(scope="module")
def populated(tmp_path_factory):
    async def fill(path):
        with ScriptedModel(respond) as model:
            async with running(model, path) as client:
                await populate(client)
        return path

    return asyncio.run(fill(tmp_path_factory.mktemp("store") / "sojourn.db"))


@pytest.fixture
def store(populated, tmp_path):
    return shutil.copy(populated, tmp_path / "sojourn.db")


async def test_a_backup_of_a_running_server_is_private_whole_and_serves(cli, model, store):
    async with running(model, store) as client:
        await client.run("only in the log so far")
        before = await contents(client)
        out, _ = await asyncio.to_thread(cli, "store", "backup", "copy.db")

    copy = cli.folder / "copy.db"
    assert out.startswith("Wrote copy.db")
    assert stat.S_IMODE(copy.stat().st_mode) == 0o600
    assert await flaws(copy) == []
    assert [p.name for p in cli.folder.iterdir() if "copy" in p.name or "backup" in p.name] == [
        "copy.db"
    ]
    async with running(model, copy) as client:
        assert await contents(client) == before
        assert (await client.run("hello")).turn.result.text


def test_a_backup_is_of_one_moment_however_the_store_changes_meanwhile(store, tmp_path):
    sql(store, "INSERT INTO blobs VALUES ('big', 'big', zeroblob(10000000), NULL, NULL)")
    before, steps = rows(store, "events", "tombstones"), []

    def write(_):
        steps.append(len(steps))
        sql(store, f"DELETE FROM events; INSERT INTO tombstones VALUES ('t', {len(steps)})")

    backup(
        load({}, store=str(store)), tmp_path / "copy.db", lambda *_: contextlib.nullcontext(write)
    )
    assert len(steps) == 3
    assert rows(tmp_path / "copy.db", "events", "tombstones") == before


def test_size_shows_what_each_tenant_has_stored(cli, store):
    out, _ = cli("store", "size")
    stored, tenant = out.split()
    assert tenant == "default"
    assert 0 < int(stored.replace(",", "")) < 2 * store.stat().st_size


def test_a_damaged_session_can_be_deleted_from_the_terminal(cli, store):
    sql(store, "DELETE FROM snapshots; UPDATE events SET checksum = 0 WHERE seq = 2")
    assert cli("sessions", "delete", "s")[0] == "Deleted s.\n"


def test_a_backup_that_is_interrupted_leaves_nothing(store, tmp_path):
    def interrupt(_):
        raise KeyboardInterrupt

    (folder := tmp_path / "backups").mkdir()
    with pytest.raises(KeyboardInterrupt):
        backup(
            load({}, store=str(store)), folder / "a", lambda *_: contextlib.nullcontext(interrupt)
        )
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize(
    ("source", "target", "cause"),
    [
        ("sojourn.db", "sojourn.db", "exists already"),
        ("sojourn.db", "old.db", "old.db-wal exists already"),
        ("sojourn.db", "nowhere/new.db", "there is no folder"),
        ("absent.db", "new.db", "there is no store"),
        ("old.db-wal", "new.db", "not a database"),
        ("postgresql:///db?host={folder}", "new.db", "pg_dump"),
    ],
)
def test_a_backup_says_why_it_cannot_be_made(store, tmp_path, source, target, cause):
    (tmp_path / "old.db-wal").write_text("not a database " * 100)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(StartupError, match=cause):
        backup(
            load({"store": source.format(folder=tmp_path), "folder": str(tmp_path)}),
            tmp_path / target,
            no_bar,
        )
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


async def test_verify_finds_no_fault_beside_a_server_that_writes_and_deletes(model, store):
    async def churn(client):
        for number in range(10):
            await client.run("flood", f"n{number}")
            await client.ForkSession(session_id=f"n{number}")
            await client.DeleteSession(session_id=f"n{number}")

    async with running(model, store, hibernate_after=0) as client:
        work = asyncio.create_task(churn(client))
        while not work.done():
            assert await asyncio.to_thread(asyncio.run, flaws(store)) == []
        await work
        with pytest.raises(StartupError, match="in use"):
            await flaws(store, rebuild=True)


@pytest.mark.parametrize("problem", MENDABLE)
async def test_what_is_derived_is_found_wrong_and_rebuilt_as_it_was(store, problem):
    sound = rows(store, *REBUILT)
    sql(store, MENDABLE[problem])
    broken = store.read_bytes()

    found = await flaws(store)
    assert any(problem in flaw.problem for flaw in found), found
    assert store.read_bytes() == broken
    await flaws(store, rebuild=True)
    assert await flaws(store) == []
    assert rows(store, *REBUILT) == sound


async def test_a_snapshot_that_decodes_and_is_wrong_is_found(store):
    for key, state, _ in rows(store, "snapshots")["snapshots"]:
        changed = state.replace(b"\xa3ada", b"\xa3bob").hex()
        sql(store, f"UPDATE snapshots SET state = x'{changed}' WHERE session = {key}")
    assert {flaw.problem for flaw in await flaws(store)} == {
        "its snapshot differs from its journal"
    }


@pytest.mark.parametrize("problem", DAMAGE)
async def test_damaged_data_is_named_and_a_rebuild_leaves_it_alone(store, problem):
    sql(store, DAMAGE[problem])
    before = rows(store, *REBUILT, "snapshots")
    found = await flaws(store, rebuild=True)
    assert any(problem in flaw.problem and not flaw.mend for flaw in found), found
    assert rows(store, *REBUILT, "snapshots") == before


async def test_a_missing_blob_is_named_with_its_event(store):
    sql(store, "DELETE FROM blobs")
    assert any("of event 2 is missing" in f.problem and not f.mend for f in await flaws(store))


def test_verify_exits_with_1_until_the_faults_are_mended(cli, store):
    sql(store, MENDABLE["wrong status"])
    out, _ = cli("store", "verify", status=1)
    assert out.startswith("mendable  session 'waiting' of 'default': its row has the wrong status")

    ours, theirs = pty.openpty()
    process = cli.start("store", "verify", "--rebuild", stderr=theirs)
    assert process.communicate()[0].decode().endswith("Faults: 1. Mended: 1.\n")
    assert process.returncode == 0
    assert b"100%" in os.read(ours, 65536)
    os.close(ours)
    os.close(theirs)


def test_a_torn_file_gets_a_message(cli, store):
    with store.open("r+b") as file:
        file.seek(store.stat().st_size // 2)
        file.write(b"\xff" * 40_000)
    assert "sojourn.db" in "".join(cli("store", "verify", status=1))


async def test_copy_refuses_a_store_that_a_server_holds(cli, model, store):
    async with running(model, store):
        error = await asyncio.to_thread(
            cli.refused, "store", "copy", f"postgresql:///db?host={cli.folder}"
        )
    assert "in use by another Sojourn server" in error
