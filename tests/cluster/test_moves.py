"""A tree whose sessions are on several nodes is moved like any other."""

from sojourn import v1 as pb
from tests.acting.support import approve
from tests.cluster.support import holders
from tests.harness import command, until
from tests.history.support import export, import_
from tests.operations.support import flaws


async def test_an_export_pauses_a_child_that_another_node_holds(nodes, store):
    a, b = await nodes("hibernate_after = 0\n")
    (child_id,) = (await a.client.run("helper pay once")).session.child_session_ids
    await until(lambda: not holders(store))
    streams = await a.client.attach("s"), await b.client.attach(child_id)
    assert holders(store) == {"s": a.address, child_id: b.address}

    await b.client.submit(command(pause={}))
    data = await export(b.client)
    await streams[1].next("session_paused")
    (wait,) = (await import_(a.client, data, "copy")).waits
    await b.client.DeleteSession(session_id="s")
    await b.client.submit(command(resume={}), "copy")
    await b.client.submit(approve(wait), "copy")
    copy = await b.client.until(lambda session: not session.active_turn, "copy")
    assert copy.last_result.status == pb.TURN_STATUS_COMPLETED and a.counted == ["once"]
    assert await flaws(store) == []
