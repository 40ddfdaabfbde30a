"""Databases and exports that earlier releases wrote open in this one, and their sessions go on."""

import contextlib
import gzip
import json
import re
import sqlite3
import subprocess
import sys

import pytest
from google.protobuf.json_format import ParseDict

from sojourn import v1 as pb
from sojourn_server.store.schema import MIGRATIONS
from tests.compatibility.agents import CONFIG
from tests.compatibility.reading import plain, read_session, read_store, within
from tests.compatibility.write_fixture import FIXTURES
from tests.harness import command, reason, refusal
from tests.workers.support import RawWorker

FOLDERS = sorted(path for path in FIXTURES.iterdir() if path.is_dir())
with_and_without_snapshots = pytest.mark.parametrize("snapshots", [True, False])


def unzipped(path):
    return gzip.decompress(path.read_bytes())


def expected_of(folder):
    return json.loads(unzipped(folder / "expected.json.gz"))


@pytest.fixture(params=FOLDERS, ids=lambda folder: folder.name)
def folder(request):
    return request.param


@pytest.fixture
def expected(folder):
    return expected_of(folder)


@pytest.fixture
def snapshots():
    return True


@pytest.fixture
def store(folder, snapshots, tmp_path):
    path = tmp_path / "sojourn.db"
    path.write_bytes(unzipped(folder / "store.sqlite.gz"))
    if not snapshots:
        with contextlib.closing(sqlite3.connect(path)) as database, database:
            assert database.execute("DELETE FROM snapshots").rowcount
    return path


@pytest.fixture
async def client(serve, store):
    client, _ = await serve(config=CONFIG, store=str(store))
    return client


async def assert_takes_a_message(client, session_id):
    await client.submit(command(cancel={"clear_queue": True}), session_id)
    result = (await client.run("Still there?", session_id)).turn.result
    assert result.status == pb.TURN_STATUS_COMPLETED, (session_id, result)
    assert result.text.endswith("Still there?"), session_id


@with_and_without_snapshots
async def test_everything_reads_as_recorded(client, expected):
    read = await read_store(client)
    assert within(read, expected["store"]) == expected["store"]


async def test_past_requests_are_given_and_only_a_record_makes_one_exact(client, folder):
    events = await client.events("tools")
    seqs = [event.seq for event in events if event.HasField("assistant_message")]
    assert seqs
    for seq in seqs:
        request = (await client.ReadModelRequest(session_id="tools", seq=seq).read()).request
        assert json.loads(request.body)["messages"]
        if folder == FOLDERS[0]:
            assert not request.exact and list(request.gaps) == [pb.REQUEST_GAP_NO_RECORD]
        else:
            assert request.exact or list(request.gaps) == [pb.REQUEST_GAP_ENCODER]


async def test_the_store_verifies(client, store):
    program = [sys.executable, "-m", "sojourn_server", "store", "verify", "--store", store]
    done = subprocess.run(program, cwd=store.parent, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout


async def test_a_repeated_command_is_a_duplicate(client, expected):
    for each in expected["commands"]:
        ack = await client.submit(ParseDict(each["command"], pb.Command()), each["session"])
        assert within(plain(ack), each["ack"]) == each["ack"] | {"duplicate": True}


async def test_a_deleted_id_stays_deleted(client, expected):
    for session_id in expected["deleted"]:
        assert reason(await refusal(client.run("Hello.", session_id))) == "SESSION_DELETED"


@with_and_without_snapshots
async def test_waiting_turns_can_be_answered(client):
    waiting = (await client.ListSessions(status=pb.SESSION_STATUS_WAITING)).sessions
    topmost = [session for session in waiting if not session.HasField("parent")]
    assert topmost
    for session in topmost:
        for wait in session.waits:
            review = {"wait_id": wait.id, "decision": pb.DECISION_APPROVE}
            answer = {"wait_id": wait.id, "text": "large"}
            kind = {"answer": answer} if wait.HasField("question") else {"review": review}
            await client.submit(command(**kind), session.id)
        await client.until(lambda now: now.status == pb.SESSION_STATUS_FINISHED, session.id)
        turns = (await client.ListTurns(session_id=session.id)).turns[session.active_turn - 1 :]
        assert {turn.status for turn in turns} == {pb.TURN_STATUS_COMPLETED}


@with_and_without_snapshots
@pytest.mark.parametrize("folder", FOLDERS[1:], ids=lambda folder: folder.name)
async def test_a_call_that_waits_for_a_worker_is_given_to_one(client):
    """The first format had no workers."""
    worker = await RawWorker.connect(client)
    call = await worker.next("call")
    assert call.context.session_id == "waiting_for_worker"
    await worker.answer(call)
    session = await client.until(lambda session: not session.active_turn, "waiting_for_worker")
    assert session.last_result.status == pb.TURN_STATUS_COMPLETED
    worker.die()


async def test_a_cut_turn_finishes_at_start_up(serve, store):
    client, _ = await serve(["The end."], config=CONFIG, store=str(store), recover=True)
    session = await client.until(lambda session: not session.active_turn, "cut")
    assert session.last_result.text == "The end."


async def test_each_session_takes_another_message(client, expected):
    for session_id in expected["store"]["listing"]:
        await assert_takes_a_message(client, session_id)


def with_numbered_children(events):
    """An import gives each child that comes with it a new id."""
    numbers = {}

    def numbered(found):
        return f"child-{numbers.setdefault(found[0], len(numbers))}"

    return json.loads(re.sub(r"child-[0-9a-f]{24}", numbered, json.dumps(events, sort_keys=True)))


async def test_each_export_imports_and_goes_on(serve, folder, expected):
    client, _ = await serve(config=CONFIG)
    exports = sorted(folder.glob("*.sojourn.gz"))
    assert exports
    # A turn waits for the tools of a section until some worker has offered them.
    (await RawWorker.connect(client)).die()
    for export in exports:
        request = pb.ImportSessionRequest(data=unzipped(export))
        session_id = (await client.stub.ImportSession([request])).session.id
        recorded = expected["store"]["sessions"][session_id]
        read = await read_session(client, session_id)
        events = with_numbered_children(recorded["events"])
        assert within(with_numbered_children(read["events"][: len(events)]), events) == events
        assert read["blobs"] == recorded["blobs"]
        await assert_takes_a_message(client, session_id)
    own = [m["text"] for m in expected["store"]["memories"] if m["scope"].startswith("session/")]
    assert [memory.text for memory in (await client.ListMemories()).memories] == own


def test_the_fixtures_hold_every_kind_of_event():
    """A new kind needs a story, and a new fixture."""
    sessions = [s for folder in FOLDERS for s in expected_of(folder)["store"]["sessions"].values()]
    held = {key for session in sessions for event in session["events"] for key in event}
    kinds = {field.name for field in pb.Event.DESCRIPTOR.oneofs_by_name["kind"].fields}
    assert kinds - held == set(), (
        "emit these in tests/compatibility/stories.py, then run: .venv/bin/python -m "
        f"tests.compatibility.write_fixture format-{len(MIGRATIONS)}"
    )


def test_the_present_format_has_a_fixture():
    assert FIXTURES / f"format-{len(MIGRATIONS)}" in FOLDERS
