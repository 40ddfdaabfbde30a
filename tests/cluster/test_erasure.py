"""An erasure and a redaction reach sessions on any node."""

from tests.cluster.support import holders
from tests.erasure.support import MARK, tables
from tests.harness import until
from tests.operations.support import flaws, ids


async def test_an_erasure_takes_the_sessions_that_other_nodes_hold(nodes, store):
    a, b = await nodes()
    for name, node in (("a", a), ("b", b)):
        await node.client.run(f"remember {MARK}", f"{MARK}-{name}", owner=MARK)
        await node.client.run(f"helper pay {MARK}", f"waiting-{name}", owner=MARK)
    await b.client.run("Hello", "his", owner="bob")
    assert len(set(holders(store).values())) == 2

    assert (await a.client.Erase(owner=MARK)).sessions == 6
    assert await ids(b.client) == {"his"}
    await until(lambda: MARK.encode() not in tables(store))
    assert await flaws(store) == []


async def test_a_redaction_goes_to_the_holder_and_on_to_its_forks(nodes, store):
    a, b = await nodes()
    await a.client.run(MARK)
    await b.client.ForkSession(session_id="s", new_session_id="fork")
    stream = await b.client.attach("fork")
    assert holders(store) == {"s": a.address, "fork": b.address}

    for seq in (2, 5):
        done = await b.client.RedactMessage(session_id="s", seq=seq)
        assert [each.session_id for each in done.redactions] == ["s", "fork"]
        assert (await stream.next("message_redacted")).seq == seq
    assert MARK.encode() not in tables(store)
    assert (await a.client.run("Hello", "fork")).turn.result.text == "You said: Hello"
    assert await flaws(store) == []
