"""Times, children, deletions and the feed, when more than one node could see to them."""

import asyncio

from sojourn import v1 as pb
from tests.acting.support import approve, ended, waits
from tests.cluster.support import SHORT_LEASE, blocked, blocking, holders
from tests.conversation.support import refused, to_end
from tests.harness import command, insist, kinds, reason, refusal, until
from tests.history.support import show
from tests.loops.support import start_loop
from tests.postgres import sql

TABLES = ("sessions", "events", "snapshots", "blobs", "blob_refs", "labels", "staged")


def leftovers(store):
    return [table for table in TABLES if sql(store, f"SELECT FROM {table}")]


async def test_iterations_and_expiries_happen_once(nodes, model):
    pair = await nodes("hibernate_after = 0")
    loop = start_loop(every={"nanos": 200_000_000}, limits={"max_iterations": 4})
    for number in range(6):
        client = pair[number % 2].client
        await client.run("hurry 1", f"wait{number}")
        await client.CreateSession(session_id=f"loop{number}")
        await insist(lambda c=client, n=number: c.submit(loop, f"loop{n}"))
    for number in range(6):
        await client.until(lambda session: not session.loops, f"loop{number}")
        assert kinds(await client.events(f"loop{number}")).count("turn_finished") == 4
        await client.until(lambda session: not session.active_turn, f"wait{number}")
        assert kinds(await client.events(f"wait{number}")).count("wait_ended") == 1
    assert len(model.requests) == 6 * (4 + 2)


async def test_a_time_that_a_dead_node_was_to_keep_is_kept(nodes):
    a, b = await nodes(SHORT_LEASE)
    await a.client.run("hurry 1")
    a.kill()
    assert (await ended(b.client)).status == pb.TURN_STATUS_COMPLETED and not a.counted


async def family(nodes, store, config=""):
    """A parent on `a`, with a child on `b` that waits for a review, and a stream on each."""
    a, b = await nodes(config + "hibernate_after = 0")
    parent = await a.client.attach("s", agent={})
    await a.client.run("helper pay 1")
    (wait,) = await waits(a.client)
    await a.client.until(lambda session: session.hibernated, wait.child_session_id)
    child = await b.client.attach(wait.child_session_id)
    assert holders(store) == {"s": a.address, wait.child_session_id: b.address}
    return a, b, wait, parent, child


async def test_a_childs_wait_takes_one_answer_and_its_report_reaches_the_parent(nodes, store):
    a, b, wait, parent, _ = await family(nodes, store)
    answers = [node.client.submit(approve(wait)) for node in (a, b)]
    results = await asyncio.gather(*answers, return_exceptions=True)
    assert [reason(r) for r in results if not isinstance(r, pb.Ack)] == ["WAIT_NOT_PENDING"]
    assert (await parent.result()).text == "Got: Got: 1" and a.counted == ["1"]


async def test_a_cancel_reaches_a_child_on_another_node(nodes, store):
    _, b, _, _, child = await family(nodes, store)
    await b.client.submit(command(cancel={}))
    assert (await child.result()).status == pb.TURN_STATUS_CANCELLED


async def test_a_deletion_takes_a_child_on_another_node_with_it(nodes, store):
    _, b, _, parent, child = await family(nodes, store)
    await b.client.DeleteSession(session_id="s")
    for stream in (parent, child):
        assert await refused(to_end(stream)) == ("NOT_FOUND", "SESSION_DELETED")
    await until(lambda: not holders(store))
    assert not leftovers(store)


async def test_forks_that_two_nodes_delete_at_once_leave_no_blob(nodes, store):
    a, b = await nodes()
    await show(a.client)
    await b.client.ForkSession(session_id="s", new_session_id="fork")
    # This holds both sweeps open, after they have judged the blob
    async with blocking(store, "LOCK labels IN SHARE MODE"):
        deletions = [
            a.client.DeleteSession(session_id="s"),
            b.client.DeleteSession(session_id="fork"),
        ]
        await blocked(store, 2)
    await asyncio.gather(*deletions)
    assert not leftovers(store)


async def news(feed, count):
    """The ids of at least so many sessions, and the cursor after them."""
    ids = []
    while len(ids) < count:
        response = await feed.read()
        ids += [session.id for session in response.sessions]
    feed.cancel()
    return ids, response.cursor


async def test_the_feed_misses_no_commit_while_its_reader_changes_nodes(nodes):
    pair = await nodes()
    names, seen, cursor = {f"s{number}" for number in range(120)}, [], ""
    turns = asyncio.gather(*(pair[i % 2].client.run("hi", name) for i, name in enumerate(names)))
    while len(seen) < len(names):
        ids, cursor = await news(pair[len(seen) % 2].client.WatchSessions(cursor=cursor), 1)
        seen += ids
    await turns
    assert sorted(seen) == sorted(names)


async def test_the_feed_does_not_pass_a_commit_that_is_overtaken(nodes, store):
    a, b = await nodes()
    await a.client.run("hi", "slow")
    _, cursor = await news(b.client.WatchSessions(), 1)
    async with blocking(store, "SELECT FROM notices FOR UPDATE"):
        slow = asyncio.ensure_future(a.client.run("again", "slow"))
        await blocked(store)
        await b.client.run("hi", "quick")
        feed = b.client.WatchSessions(cursor=cursor)
        await b.client.run("again", "quick")
    await slow
    assert (await news(feed, 2))[0] == ["slow", "quick"]


async def test_an_answer_outlives_the_parents_node_and_is_then_a_duplicate(nodes, store):
    a, b, wait, _, _ = await family(nodes, store, "lease = 3\n")
    b.freeze()
    answer = approve(wait)
    lost = asyncio.create_task(refusal(a.client.submit(answer)))
    await until(a.client.events, lambda events: events[-1].order_given.order.HasField("answer"))
    assert not lost.done()
    a.kill()
    b.thaw()
    assert (await lost).code().name == "UNAVAILABLE"
    assert (await ended(b.client)).text == "Got: Got: 1" and b.counted == ["1"]
    assert (await b.client.submit(answer)).duplicate


async def test_an_answer_for_a_child_elsewhere_is_acked_once_the_parent_shows_it(nodes, store):
    a, b, wait, parent, _ = await family(nodes, store)
    assert not (await parent.submit(answer := approve(wait))).HasField("failure")
    assert not (await a.client.session()).waits
    assert (await b.client.submit(answer)).duplicate
    assert (await parent.submit(approve(wait))).failure.reason == "WAIT_NOT_PENDING"
    assert (await parent.result()).text == "Got: Got: 1" and a.counted == ["1"]
