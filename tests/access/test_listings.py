"""An owner's conversations, the filter by agent, and tokens for some agents."""

import asyncio
import itertools
import random

import pytest

from sojourn import v1 as pb
from sojourn_server.clock import now_ms
from sojourn_server.store import listings
from sojourn_server.store.journal import Journal
from sojourn_server.testing import Call, Gate, Reply
from tests.access.support import ALL, fault, workflow
from tests.harness import PATIENCE, command, send, steer, until

AGENTS = {
    "default": {"subagents": ["helper"]},
    "helper": {},
    "triage": {"handoffs": ["billing"]},
    "billing": {},
}
TOKENS = {
    "all": {"tenant": "acme", "scopes": ALL},
    "rival": {"tenant": "rival", "scopes": ALL},
    "desk": {"tenant": "acme", "scopes": ALL, "agents": ["triage"]},
}
BRIEF = {"id", "status", "hibernated", "last_seq", "metadata", "owner", "annotations"}
BRIEF |= {"create_time", "activity_time", "forked_from", "workflow"}


@pytest.fixture
async def site(start):
    flows = {name: workflow(name) for name in ("triage", "billing")}
    return await start(tokens=TOKENS, agents=AGENTS, workflows=flows, hibernate_after=0.05)


async def later():
    """Activity is told apart by the millisecond."""
    began = now_ms()
    await until(lambda: now_ms() > began)


async def create(client, *ids, agent="default", **fields):
    for session_id in ids:
        await client.CreateSession(session_id=session_id, agent={"name": agent}, **fields)
    await later()


async def pages(client, **wanted):
    found, token = [], ""
    while not found or token:
        page = await client.ListSessions(page_token=token, **wanted)
        found.append([session.id for session in page.sessions])
        token = page.next_page_token
    return found


async def listed(client, **wanted):
    return [*itertools.chain(*await pages(client, **wanted))]


async def test_only_the_conversation_moves_a_session_up(site):
    client = site["all"]
    await client.run("hi", "a", owner="ann")
    await create(client, "b", "c", owner="ann")
    await create(client, "bobs", owner="bob")
    await create(client, "nobodys")
    await create(site["rival"], "rivals", owner="ann")
    assert await listed(client, owner="ann") == ["c", "b", "a"]

    await client.submit(command(annotate={"values": {"title": "Renamed"}}), "a")
    await client.submit(command(feedback={"turn": 1, "rating": pb.RATING_GOOD}), "a")
    for kind in ({"anchor": {"label": "x"}}, {"pause": {}}, {"resume": {}}):
        await client.submit(command(**kind), "a")
    await client.submit(command(update_agent={"agent": {"name": "billing"}}), "a")
    await client.until(lambda session: session.hibernated, "a")
    (await client.attach("a")).call.cancel()
    assert await listed(client, owner="ann") == ["c", "b", "a"]

    site.model.add(Reply([gate := Gate(), "Done."]))
    await client.submit(send("slow"), "a")
    await gate.reached
    assert await listed(client, owner="ann") == ["a", "c", "b"]

    async def finish():
        gate.open()
        await client.until(lambda session: not session.active_turn, "a")

    for move in (lambda: client.submit(steer("and", after_step=True), "a"), finish):
        await later()
        await client.run("hi", "b")
        assert await listed(client, owner="ann") == ["b", "a", "c"]
        await later()
        await move()
        assert await listed(client, owner="ann") == ["a", "b", "c"]
    assert await listed(client, owner="ann", order=pb.SESSION_ORDER_CREATION) == ["c", "b", "a"]


async def test_pages_repeat_nothing_and_lose_nothing_that_stands_still(site):
    client = site["all"]
    await asyncio.gather(*(create(client, f"s{n}", owner="ann") for n in range(12)))
    before = await listed(client, owner="ann")
    first = await client.ListSessions(owner="ann", page_size=4)
    await client.run("hi", before[1])
    await later()
    await client.run("hi", before[9])
    await client.DeleteSession(session_id=before[3])
    await client.DeleteSession(session_id=before[5])
    await create(client, "new", owner="ann")
    rest = await client.ListSessions(owner="ann", page_token=first.next_page_token)
    assert [each.id for each in rest.sessions] == [before[n] for n in (4, 6, 7, 8, 10, 11)]
    assert (await listed(client, owner="ann"))[:3] == ["new", before[9], before[1]]


async def test_children_are_listed_only_under_their_parent(site):
    site.model.add(Call("helper", {"task": "Help."}))
    await (client := site["all"]).run("Delegate.", owner="ann")
    assert await listed(client, owner="ann") == ["s"]
    assert await listed(client, owner="ann", order=pb.SESSION_ORDER_CREATION) == ["s"]
    (child,) = await listed(client, owner="ann", parent_session_id="s")
    assert (await client.session(child)).parent.ancestors == ["s"]
    assert await listed(client, owner="bob", parent_session_id="s") == []


async def test_a_brief_session_is_part_of_the_whole_and_reads_no_journal(site, monkeypatch):
    client = site["all"]
    site.model.add(Call("handoff", {"agent": "billing"}))
    labels, notes = {"plan": "pro"}, {"title": "First", "draft": "x"}
    await client.run(
        "hi", agent={"name": "triage"}, owner="ann", metadata=labels, annotations=notes
    )
    await client.ForkSession(session_id="s", new_session_id="fork", metadata={"more": "1"})
    await client.submit(command(annotate={"values": {"title": "Second"}, "remove": ["draft"]}))
    await client.StartWorkflow(name="triage", session_id="flow", owner="ann")
    wholes = await until(
        lambda: whole_page(client),
        lambda found: all(each.hibernated and not each.active_turn for each in found),
    )
    monkeypatch.setattr(Journal, "state", None)
    briefs = (await client.ListSessions(owner="ann")).sessions
    assert [each.agent.name for each in briefs] == ["", "billing", "billing"]
    for brief, whole in zip(briefs, wholes, strict=True):
        kept = {field.name: value for field, value in whole.ListFields() if field.name in BRIEF}
        agent = None if whole.workflow else {"name": "billing"}
        assert brief == pb.Session(brief=True, agent=agent, **kept)
        assert not whole.brief


async def whole_page(client):
    return (await client.ListSessions(owner="ann", full=True)).sessions


async def test_a_token_for_some_agents_lists_and_watches_just_what_it_can_read(site):
    client, desk = site["all"], site["desk"]
    for name in AGENTS:
        await client.run("hi", name, agent={"name": name}, owner="ann")
    for name, was, now in (("left", "triage", "helper"), ("came", "helper", "triage")):
        await client.run("hi", name, agent={"name": was}, owner="ann")
        await client.submit(command(update_agent={"agent": {"name": now}}), name)
    for name in ("triage", "billing"):
        await client.StartWorkflow(name=name, session_id=f"{name}-flow", owner="ann")
        await client.until(lambda session: session.last_result.status, f"{name}-flow")
    await client.run("hi", "last", agent={"name": "triage"})

    everything = await listed(client)
    reads = await asyncio.gather(*map(desk.session, everything), return_exceptions=True)
    readable = [each.id for each in reads if isinstance(each, pb.Session)]
    own = {"triage", "billing", "came", "triage-flow"}
    assert own < {*readable} and not {"left", "default", "billing-flow"} & {*readable}
    assert await listed(desk, page_size=2) == readable
    assert {*await listed(desk, owner="ann")} == own
    assert await listed(desk, workflows=True) == ["triage-flow"]
    assert await listed(desk, agent="helper") == []
    assert await listed(client, agent="helper") == ["left", "helper"]
    assert await listed(client, agent="default") == ["default"]

    feed, seen = desk.WatchSessions(), set()
    async with asyncio.timeout(PATIENCE):
        while "last" not in seen:
            seen |= {session.id for session in (await feed.read()).sessions}
    assert seen == {*readable}


async def test_every_mix_of_filters_gives_what_a_scan_does_in_bounded_steps(site, monkeypatch):
    monkeypatch.setattr(listings, "_STRIDE", 4)
    monkeypatch.setattr(listings, "MOST_EXAMINED", 6)
    client, chance = site["all"], random.Random(1)
    for number in range(40):
        fields = {"owner": chance.choice(["ann", "bob", ""]), "agent": chance.choice([*AGENTS])}
        await create(client, f"s{number}", metadata={"team": chance.choice("ab")}, **fields)
    for number in chance.sample(range(40), 15):
        await client.run("hi", f"s{number}")
    everything = list((await client.ListSessions()).sessions)
    finished, short = pb.SESSION_STATUS_FINISHED, 0
    for token, owner, agent, team, status in itertools.product(
        ("all", "desk"), ("", "ann"), ("", "billing"), ("", "a"), (0, finished)
    ):
        expected = [
            each
            for each in everything
            if (token == "all" or each.agent.name in ("triage", "billing"))
            and owner in ("", each.owner)
            and agent in ("", each.agent.name)
            and team in ("", each.metadata["team"])
            and status in (0, each.status)
        ]
        if owner:
            expected.sort(key=lambda each: -each.activity_time.ToMilliseconds())
        wanted = {"owner": owner, "agent": agent, "status": status, "page_size": 3}
        found = await pages(site[token], metadata={"team": team} if team else {}, **wanted)
        assert [*itertools.chain(*found)] == [each.id for each in expected], (token, team, wanted)
        is_short = any(len(page) < 3 for page in found[:-1])
        assert not is_short or owner or agent or token == "desk"
        short += is_short
    assert short


@pytest.mark.parametrize(
    ("wanted", "field"),
    [
        ({"owner": "a\0"}, "owner"),
        ({"agent": "\ntriage"}, "agent"),
        ({"order": 9}, "order"),
        ({"order": pb.SESSION_ORDER_ACTIVITY}, "order"),
        ({"owner": "a", "parent_session_id": "s", "order": pb.SESSION_ORDER_ACTIVITY}, "order"),
        *(({"owner": "a", "page_token": bad}, "page_token") for bad in ("1", "1.", "1.2.3", "x.1")),
        ({"page_token": "1.2"}, "page_token"),
    ],
)
async def test_a_bad_request_names_its_field(site, wanted, field):
    assert (await fault(site["all"].ListSessions(**wanted))).message.startswith(field)
