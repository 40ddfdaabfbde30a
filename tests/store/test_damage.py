"""Damage to a SQLite file is never served, is named, and costs only the sessions that it hits."""

import asyncio
import contextlib
import shutil
import sqlite3

import grpc
import pytest

from sojourn import v1 as pb
from sojourn_server.errors import StartupError
from sojourn_server.testing import ScriptedModel
from tests.compatibility.reading import joined
from tests.harness import reason, refusal, until
from tests.operations.support import PICTURE, Feed, flaws, ids, respond, running, sql

PAGE = 4096
NAMES = {f"session-{number:03}" for number in range(120)}
HIT = "session-030"


@pytest.fixture(scope="module")
def model():
    with ScriptedModel(respond) as scripted:
        yield scripted


@pytest.fixture(scope="module")
def filled(model, tmp_path_factory):
    async def fill(path):
        async with running(model, path) as client:
            for name in sorted(NAMES):
                await client.run(f"<{name}> " + "filler " * 50, name)
        return path

    return asyncio.run(fill(tmp_path_factory.mktemp("store") / "sojourn.db"))


@pytest.fixture
def store(filled, tmp_path):
    return shutil.copy(filled, tmp_path / "sojourn.db")


def change(path, old, new):
    data = path.read_bytes()
    assert old in data
    path.write_bytes(data.replace(old, new))


def zero_page(path, offset):
    with path.open("r+b") as file:
        file.seek(offset // PAGE * PAGE)
        file.write(bytes(PAGE))


def first_leaf(path, tree):
    with contextlib.closing(sqlite3.connect(path)) as db:
        ((page,),) = db.execute("SELECT rootpage FROM sqlite_master WHERE name = ?", [tree])
    data = path.read_bytes()
    while data[start := (page - 1) * PAGE] in (2, 5):
        cell = start + int.from_bytes(data[start + 12 : start + 14])
        page = int.from_bytes(data[cell : cell + 4])
    return start


async def named(store):
    return {f.place.split("'")[1] for f in await flaws(store) if f.place.startswith("session ")}


async def works(client, name):
    try:
        return bool((await client.run("hello", name)).turn.result.text)
    except grpc.aio.AioRpcError as error:
        if reason(error) != "JOURNAL_DAMAGED":
            raise
        return False


async def test_a_changed_event_reaches_no_client_and_no_model(model, store):
    change(store, f"<{HIT}>".encode(), b"<session-999>")
    assert await named(store) == {HIT}
    async with running(model, store) as client:
        for read in (client.events(HIT), joined(client.ExportSession(session_id=HIT))):
            assert reason(await refusal(read)) == "JOURNAL_DAMAGED"
        assert (await client.run("hello", HIT)).turn.result.failure.reason == "JOURNAL_DAMAGED"
        assert "session-999" not in str(model.requests)
        await client.DeleteSession(session_id=HIT)
    assert await flaws(store) == []


async def test_a_changed_snapshot_blob_or_memory_is_not_taken_for_sound(model, tmp_path):
    async with running(model, store := tmp_path / "sojourn.db") as client:
        message = {"text": "remember", "attachments": [PICTURE]}
        await client.RunTurn(session_id="s", agent={}, metadata={"owner": "ada"}, input=message)
        blob_id = (await client.events())[1].turn_queued.input.attachments[0].blob_id
    change(store, b"\xa3ada", b"\xa3bob")
    change(store, b" a picture", b" a pasture")
    sql(store, "UPDATE memories SET body = CAST(replace(body, 'fact', 'fake') AS BLOB)")

    assert len(await flaws(store)) == 4
    async with running(model, store) as client:
        assert (await client.session()).metadata == {"owner": "ada"}
        read = joined(client.ReadBlob(session_id="s", blob_id=blob_id))
        assert reason(await refusal(read)) == "JOURNAL_DAMAGED"
        assert not (await client.ListMemories()).memories


async def test_a_damaged_session_is_listed_with_its_cause(model, store):
    change(store, f"<{HIT}>".encode(), b"<session-999>")
    sql(store, "DELETE FROM snapshots")
    async with running(model, store) as client:
        listed = (await client.ListSessions(page_size=1000)).sessions
    (failed,) = [each for each in listed if each.status == pb.SESSION_STATUS_ERROR]
    assert (failed.id, failed.last_result.failure.reason) == (HIT, "JOURNAL_DAMAGED")


@pytest.mark.parametrize("tree", ["events", "sqlite_autoindex_events_1", "snapshots", "sessions"])
async def test_a_zeroed_page_costs_only_the_sessions_on_it(model, store, tree):
    zero_page(store, first_leaf(store, tree))
    hit = await named(store)
    assert "session-000" in hit

    async with running(model, store) as client:
        assert {s.id for s in (await client.ListSessions(page_size=1000)).sessions} == NAMES
        assert {session.id for session in await Feed(client).take(len(NAMES))} == NAMES
        search = await client.SearchSessions(query="<session", page_size=1000)
        found = {match.session.id for match in search.matches}
        assert NAMES - hit <= found and found | {*search.damaged_session_ids} == NAMES
        assert await works(client, max(NAMES - hit))
        await client.DeleteSession(session_id="session-000")
        assert reason(await refusal(client.session("session-000"))) == "SESSION_DELETED"
        assert "session-000" not in await ids(client)

    await flaws(store, rebuild=True)
    assert store.with_name("sojourn.db.damaged").exists()
    # Only the table of events holds what nothing else does.
    lost = await named(store)
    assert lost == (hit - {"session-000"} if tree == "events" else set())
    async with running(model, store) as client:
        for name in lost:
            await client.DeleteSession(session_id=name)
        assert await works(client, min(NAMES - lost - {"session-000"}))
    assert await flaws(store) == []


async def test_sessions_on_a_zeroed_page_can_be_deleted_and_leave_no_text(model, store):
    zero_page(store, store.read_bytes().index(f"<{HIT}>".encode()))
    hit = await named(store)
    assert HIT in hit
    async with running(model, store) as client:
        for name in hit:
            await client.DeleteSession(session_id=name)
        assert not hit & await ids(client)
    assert not any(f"<{name}>".encode() in store.read_bytes() for name in hit)
    assert await named(store) == set()


async def test_retention_goes_past_a_zeroed_page_of_sessions(model, store):
    zero_page(store, first_leaf(store, "sessions"))
    last = max(NAMES)
    async with running(model, store, retention="1s") as client:
        await until(lambda: ids(client), lambda left: last not in left)


async def test_a_journal_that_has_lost_its_end_does_not_pass_for_a_shorter_one(model, store):
    sql(store, "DELETE FROM events WHERE seq > 4 AND session = (SELECT max(key) FROM sessions)")
    async with running(model, store) as client:
        assert reason(await refusal(client.session(max(NAMES)))) == "JOURNAL_DAMAGED"
        assert not await works(client, max(NAMES))


def sound_events(path):
    with contextlib.closing(sqlite3.connect(path)) as db:
        return db.execute("SELECT count(checksum) FROM events").fetchone()[0]


def root(path, tree):
    with contextlib.closing(sqlite3.connect(path)) as db:
        ((page,),) = db.execute("SELECT rootpage FROM sqlite_master WHERE name = ?", [tree])
    return (page - 1) * PAGE


@pytest.mark.parametrize("trees", [["events"], ["events", "snapshots", "sessions"]])
async def test_a_rebuild_saves_the_rows_under_a_zeroed_root(model, store, trees):
    for tree in trees:
        zero_page(store, root(store, tree))
    await flaws(store, rebuild=True)
    assert await flaws(store) == []
    async with running(model, store) as client:
        assert {s.id for s in (await client.ListSessions(page_size=1000)).sessions} == NAMES
        assert await works(client, HIT)


async def test_a_rebuild_says_what_is_lost(store):
    before = sound_events(store)
    zero_page(store, first_leaf(store, "events"))
    zero_page(store, root(store, "tombstones"))
    said = {flaw.place: flaw.problem for flaw in await flaws(store, rebuild=True)}
    assert said["events"].startswith(f"{before - sound_events(store)} of its rows are lost")
    assert said["tombstones"].startswith("rows of it may be lost")


async def test_damage_to_another_table_is_blamed_on_no_session(store):
    zero_page(store, root(store, "tombstones"))
    assert await named(store) == set()
    assert "Run verify --rebuild" in (await flaws(store))[0].problem


@pytest.mark.parametrize("tree", ["sessions", "stored_bytes"])
async def test_a_store_too_damaged_to_start_on_names_the_remedy(model, store, tree):
    zero_page(store, root(store, tree))
    with pytest.raises(StartupError, match="sojourn store verify"):
        async with running(model, store):
            pass
