"""One call reloads every node, and a session stays where it is while their configs differ."""

from tests import postgres
from tests.acting.support import approve
from tests.cluster.support import holders
from tests.harness import command, kinds, reason, refusal, send, until


def edit(node, old, new):
    node.configure((node.folder / "sojourn.toml").read_text().replace(old, new))


async def generations(node, **request):
    nodes = (await node.client.ReloadConfig(**request)).nodes
    return [(each.address, each.generation, len(each.faults)) for each in nodes]


async def test_each_node_answers_for_itself(nodes):
    a, b = await nodes()
    assert await generations(b) == [(b.address, 2, 0), (a.address, 2, 0)]
    assert await generations(a, this_node_only=True) == [(a.address, 3, 0)]
    edit(a, "description", "descripshun")
    assert await generations(b) == [(b.address, 3, 0), (a.address, 3, 1)]
    assert await generations(a) == [(a.address, 3, 1)]
    a.kill()
    assert await generations(b) == [(b.address, 4, 0), (a.address, 0, 1)]


async def test_a_forwarded_stream_outlasts_reloads_and_its_session_does_not_move(nodes, store):
    a, b = await nodes()
    await a.client.run("hi")
    stream = await b.client.attach("s")
    for number, node in enumerate((b, a, b, a)):
        edit(node, "Helps", "Helps more")
        await node.client.ReloadConfig(this_node_only=True)
        await stream.submit(send(f"number {number}"))
        assert (await stream.result()).text == f"You said: number {number}"
        assert holders(store)["s"] == a.address


async def test_a_session_does_not_go_back_on_a_node_whose_file_is_older(nodes, store, model):
    a, b = await nodes("hibernate_after = 0\n")
    await a.client.run("hi")
    edit(a, 'memory = "agent"', 'memory = "agent"\ninstructions = "New."')
    await a.client.ReloadConfig()
    for node in (a, b, a, b):
        await until(lambda: not holders(store))
        await node.client.run("hi")
        assert "New." in model.requests[-1].instructions
    assert kinds(await a.client.events()).count("agent_updated") == 1


async def on_each(store, model, *nodes):
    """Whether a turn on each of the nodes has the bad instructions."""
    sent = []
    for node in nodes:
        await until(lambda: not holders(store))
        await node.client.run("hi")
        sent.append("Bad." in model.requests[-1].instructions)
    return sent


async def test_a_revision_that_no_node_runs_any_more_is_left_at_once(nodes, store, model):
    a, b = await nodes("hibernate_after = 0\n")
    good, bad = 'memory = "agent"', 'memory = "agent"\ninstructions = "Bad."'
    for reached in ((a, b), (a,)):
        for node in reached:
            edit(node, good, bad)
        await a.client.ReloadConfig()
        assert await on_each(store, model, a, b) == [True, True]
        for node in reached:
            edit(node, bad, good)
        await a.client.ReloadConfig()
        assert await on_each(store, model, b, a) == [False, False]

    edit(a, good, bad)
    await a.client.ReloadConfig()
    assert await on_each(store, model, a) == [True]
    await until(lambda: not holders(store))
    await b.client.submit(command(update_agent={"agent": {"profile": {"temperature": 1}}}))
    assert await on_each(store, model, b) == [True]
    await a.close()
    postgres.sql(store, f"DELETE FROM nodes WHERE address = '{a.address}'")
    assert await on_each(store, model, b) == [False]


async def test_a_review_of_a_new_tool_outlasts_a_node_that_lacks_it_yet(nodes, store):
    a, b = await nodes("hibernate_after = 0\n")
    edit(a, "hurry", "rush")
    edit(a, ", review_timeout = 1", "")
    await a.client.ReloadConfig(this_node_only=True)
    (wait,) = (await a.client.run("rush once")).session.waits
    await until(lambda: not holders(store))
    assert reason(await refusal(b.client.submit(approve(wait)))) == "CONFIG_BEHIND"
    b.configure((a.folder / "sojourn.toml").read_text())
    await b.client.ReloadConfig(this_node_only=True)
    await b.client.submit(approve(wait))
    await until(lambda: b.counted == ["once"])
