"""A fork or an import that is cut short or raced leaves a whole session or none."""

import asyncio

import grpc
import pytest

from sojourn import v1 as pb
from sojourn_server.engine.host import Host
from sojourn_server.engine.session import LiveSession
from sojourn_server.engine.tasks import Launcher
from sojourn_server.store import Store
from sojourn_server.store.directory import Directory
from sojourn_server.testing import Gate, Reply
from tests.acting.support import ended
from tests.compatibility.reading import joined
from tests.conversation.support import refused
from tests.faults.support import assert_takes_a_message, count, spy
from tests.harness import insist, reason, send, until


@pytest.fixture
def leftovers(monkeypatch):
    """A function that reads the journals which belong to no session."""
    made = spy(monkeypatch, Store, "__init__")
    sql = """SELECT session FROM staged
        UNION SELECT session FROM events WHERE session NOT IN (SELECT key FROM sessions)"""
    return lambda: made[0][0].database.fetch(sql)


async def original(serve):
    """A client, with a session "original" that is in the middle of a reply."""
    client, model = await serve()
    model.add(Reply("Never.", hold=(gate := Gate())))
    await client.CreateSession(session_id="original")
    await client.submit(send("first"), "original")
    await gate.reached
    return client


async def copying(client, how):
    """A function that begins the call."""
    if how == "fork":
        return lambda: client.ForkSession(session_id="original", new_session_id="s")
    data = await joined(client.ExportSession(session_id="original"))
    return lambda: client.stub.ImportSession([pb.ImportSessionRequest(session_id="s", data=data)])


def pause_before(monkeypatch, name):
    """Holds calls of one of the directory's methods. Gives them as a list, and what opens it."""
    real, waiting, opened = getattr(Directory, name), [], asyncio.Event()

    async def held(*arguments):
        waiting.append(arguments)
        await opened.wait()
        return await real(*arguments)

    monkeypatch.setattr(Directory, name, held)
    return waiting, opened


@pytest.mark.parametrize("how", ["fork", "import"])
async def test_hanging_up_before_the_commit_leaves_nothing(serve, monkeypatch, leftovers, how):
    client = await original(serve)
    copy = await copying(client, how)
    waiting, opened = pause_before(monkeypatch, "unveil")
    call = copy()
    await until(lambda: waiting)
    call.cancel()
    await until(leftovers, lambda rows: not rows)
    opened.set()
    assert (await refused(client.session()))[1] == "SESSION_NOT_FOUND"
    await copy()
    await assert_takes_a_message(client)


@pytest.mark.parametrize("how", ["fork", "import"])
async def test_hanging_up_in_the_commit_leaves_a_session_that_goes_on(
    serve, disk, monkeypatch, how
):
    client = await original(serve)
    copy = await copying(client, how)
    held = disk.hold("session_forked" if how == "fork" else "session_imported")
    call = copy()
    await held.sprung.wait()
    posted = spy(monkeypatch, LiveSession, "post")
    call.cancel()
    await until(lambda: posted)
    # A server that read the store now would find no session, and would have time to believe it.
    assert (await refused(client.session()))[1] == "SESSION_NOT_FOUND"
    held.lift()
    await insist(client.session, grpc.StatusCode.NOT_FOUND)
    status = pb.TURN_STATUS_CANCELLED if how == "fork" else pb.TURN_STATUS_COMPLETED
    assert (await ended(client)).status == status
    await assert_takes_a_message(client)


@pytest.mark.parametrize("same", [True, False], ids=["a-retry", "two-callers"])
async def test_of_two_forks_that_race_for_an_id_one_is_made(serve, monkeypatch, leftovers, same):
    client = await original(serve)
    waiting, opened = pause_before(monkeypatch, "copy")
    calls = [
        client.ForkSession(session_id="original", new_session_id="s", metadata={"by": name})
        for name in ("a", "a" if same else "b")
    ]
    await until(lambda: len(waiting) == 2)
    opened.set()
    answers = await asyncio.gather(*calls, return_exceptions=True)
    refusals = [reason(each) for each in answers if isinstance(each, Exception)]
    assert refusals == ([] if same else ["SESSION_EXISTS"])
    made = {each.session.metadata["by"] for each in answers if not isinstance(each, Exception)}
    assert made == {(await client.session()).metadata["by"]}
    assert await count(client, "session_forked") == 1
    assert not await leftovers()
    await assert_takes_a_message(client)


async def test_an_import_that_lands_as_its_node_lets_go_starts_no_work_there(
    serve, disk, monkeypatch
):
    hosts = spy(monkeypatch, Host, "__init__")
    client = await original(serve)
    copy = await copying(client, "import")
    held, started = disk.hold("session_imported"), spy(monkeypatch, Launcher, "outcome")
    call = copy()
    await held.sprung.wait()
    dropped = asyncio.create_task(hosts[0][0].drop_all())
    await asyncio.sleep(0)
    held.lift()
    await asyncio.gather(call, dropped)
    assert not started
    await assert_takes_a_message(client)
