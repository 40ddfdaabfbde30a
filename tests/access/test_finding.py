"""Finding a session among many: by time, failure and feedback, and by what was said in it."""

import itertools
import random

import pytest

from sojourn import v1 as pb
from sojourn_server import clock
from sojourn_server.api import tenant_search
from sojourn_server.core.units import timestamp
from sojourn_server.store import listings
from sojourn_server.store.journal import Journal
from sojourn_server.testing import Call, Gate, Reply
from tests.access.support import ALL, export_and_import, fault, why
from tests.access.test_listings import later, listed
from tests.harness import command, send
from tests.history.test_languages import FOUND_BY

HOUR_MS = 3_600_000
TOKENS = {
    "all": {"tenant": "acme", "scopes": ALL},
    "rival": {"tenant": "rival", "scopes": ALL},
    "desk": {"tenant": "acme", "scopes": ALL, "agents": ["billing"]},
}
AGENTS = {"default": {"tools": ["look"], "subagents": ["helper"]}, "helper": {}, "billing": {}}
GOOD, BAD, ANY = pb.FEEDBACK_FILTER_GOOD, pb.FEEDBACK_FILTER_BAD, pb.FEEDBACK_FILTER_ANY


def look() -> str:
    """Looks."""
    return "a hidden okapi"


def obedient(request):
    word, _, rest = ("", "", "") if request.results else request.text.partition(" ")
    return {
        "say": rest,
        "look": Call("look", {}),
        "delegate": Call("helper", {"task": "Find the walrus."}),
        "refuse": Reply("No.", finish="refused"),
        "break": Reply(status=401),
    }.get(word, "Fine.")


@pytest.fixture
async def site(start, issuer):
    tools = {"look": {"python": look}}
    return await start(obedient, TOKENS, agents=AGENTS, tools=tools, jwt=issuer.plain_config())


@pytest.fixture
def next_hour(monkeypatch):
    """Moves the clock on, and gives a time between what has happened and what will."""

    def next_hour():
        monkeypatch.setattr(clock, "_offset_ms", clock._offset_ms + HOUR_MS)
        return timestamp(clock.now_ms() - HOUR_MS // 2)

    return next_hour


@pytest.fixture
def small_pages(monkeypatch):
    for name, most in {"MOST_SESSIONS": 3, "MOST_EVENTS": 7, "MOST_BYTES": 500}.items():
        monkeypatch.setattr(tenant_search, name, most)
    monkeypatch.setattr(tenant_search, "_FIRST_EVENTS", 2)
    monkeypatch.setattr(listings, "_STRIDE", 4)
    monkeypatch.setattr(listings, "MOST_EXAMINED", 6)


async def pages(client, query, token="", **wanted):
    found = []
    while not found or (token := found[-1].next_page_token):
        found.append(await client.SearchSessions(query=query, page_token=token, **wanted))
    return found


async def matches(client, query, **wanted):
    return [match for page in await pages(client, query, **wanted) for match in page.matches]


async def found(client, query, **wanted):
    return [match.session.id for match in await matches(client, query, **wanted)]


async def rate(client, session_id, rating=0, turn=1, comment=""):
    given = {"turn": turn, "rating": rating, "comment": comment}
    await client.submit(command(feedback=given), session_id)


async def test_a_complaint_leads_to_its_conversation(site, next_hour):
    client = site["all"]
    await client.run("say Your refund was denied.", "earlier")
    await client.run("hi", "hers", owner="ann", annotations={"title": "Order 7"})
    noon = next_hour()
    await client.run("say Sorry, the REFUND is denied.", "hers")
    await client.run("Was my refund denied?", "asked")
    await site["rival"].run("say Your refund was denied.", "rivals")
    evening = next_hour()
    await client.run("say The refund is still denied.", "hers")
    await client.run("say Your refund was denied.", "later")

    assert await found(client, "refund denied") == ["later", "asked", "hers", "earlier"]
    afternoon = {"start_time": noon, "end_time": evening}
    assert await found(client, "refund denied", **afternoon) == ["asked", "hers"]
    (match,) = await matches(client, "refund denied", role="assistant", **afternoon)
    assert (match.hit.turn, match.hit.snippet) == (2, "Sorry, the REFUND is denied.")
    assert [match.session] == list((await client.ListSessions(owner="ann")).sessions)
    assert await listed(client, **afternoon) == ["asked", "hers"]


async def test_text_counts_from_the_start_and_up_to_the_end(site):
    await (client := site["all"]).run("needle")
    time_ms = (await matches(client, "needle"))[0].hit.time.ToMilliseconds()
    at, after = timestamp(time_ms), timestamp(time_ms + 1)
    assert await found(client, "needle", start_time=at, end_time=after) == ["s"]
    assert await found(client, "needle", start_time=after) == []
    assert await found(client, "needle", end_time=at) == []


async def test_a_turn_that_is_under_way_is_searched(start):
    first, second = Gate(), Gate()
    script = [Reply(calls=[Call("look", {})], hold=first), Reply("Done.", hold=second), "Next."]
    config = {"tools": {"look": {"python": look}}, "agents": {"default": {"tools": ["look"]}}}
    client = (await start(script, {"all": TOKENS["all"]}, **config))["all"]
    await client.CreateSession(session_id="s")
    await client.submit(send("hi"))
    await first.reached
    await later()
    noon = timestamp(clock.now_ms())
    first.open()
    await second.reached
    assert await found(client, "okapi", start_time=noon) == ["s"]
    assert await listed(client, start_time=noon) == []
    await client.submit(send("a queued message changes no status"))
    assert await listed(client, start_time=noon) == ["s"]
    second.open()


async def test_a_copy_has_its_own_times_failures_and_feedback(site, next_hour):
    client = site["all"]
    await client.run("refuse this needle")
    await rate(client, "s", pb.RATING_BAD)
    noon = next_hour()
    await client.ForkSession(session_id="s", new_session_id="fork")
    await export_and_import(client, "s", "import")
    await export_and_import(client, "fork", "imported-fork")
    assert await listed(client, end_time=noon) == ["import", "s"]
    assert await listed(client, start_time=noon) == ["imported-fork", "fork"]
    assert await listed(client, failure="REFUSED") == ["import", "s"]
    assert await listed(client, feedback=BAD) == ["import", "s"]
    assert await found(client, "needle", end_time=noon) == ["import", "s"]
    assert len(await found(client, "needle")) == 4


async def test_every_mix_of_filters_gives_what_a_scan_does(site, next_hour, small_pages):
    client, chance, hours = site["all"], random.Random(2), []
    names = [f"s{number}" for number in range(14)]
    origins = {
        name: {"owner": chance.choice(["ann", ""]), "agent": {"name": chance.choice([*AGENTS])}}
        for name in names
    }
    for hour in range(3):
        for name in chance.choices(names[: 6 + 4 * hour], k=14):
            text = chance.choice(["refuse", "refuse", "break", "say a needle", "needles", "hay"])
            turn = (await client.run(text, name, **origins[name])).turn.number
            if chance.random() < 0.4:
                await rate(client, name, chance.randrange(3), turn, chance.choice(["", "Hm."]))
        hours.append(next_hour())
    await site["rival"].run("refuse a needle", "rivals", owner="ann")
    await rate(site["rival"], "rivals", pb.RATING_BAD)
    everything = list((await client.ListSessions()).sessions)
    turns = {s.id: (await client.ListTurns(session_id=s.id)).turns for s in everything}
    hits = {
        s.id: (await client.SearchSession(session_id=s.id, query="needle")).hits for s in everything
    }

    spans = [{}, {"start_time": hours[1]}, {"start_time": hours[0], "end_time": hours[1]}]
    ratings = {0: None, ANY: {0, 1, 2}, GOOD: {pb.RATING_GOOD}, BAD: {pb.RATING_BAD}}
    matched = 0
    for (token, owner), span, failure, feedback in itertools.product(
        [("all", ""), ("all", "ann"), ("desk", "")], spans, ("", "any", "REFUSED"), ratings
    ):
        start = span["start_time"].seconds if span else 0
        end = span["end_time"].seconds if "end_time" in span else 2**40
        expected = []
        for each in everything:
            ends = (t.result for t in turns[each.id] if start <= t.end_time.seconds < end)
            reasons = {result.failure.reason for result in ends} - {""}
            given = {t.feedback.rating for t in turns[each.id] if t.HasField("feedback")}
            if (
                (token == "all" or each.agent.name == "billing")
                and owner in ("", each.owner)
                and (each.activity_time.seconds >= start and each.create_time.seconds < end)
                and (not failure or failure in reasons or (failure == "any" and reasons))
                and (not feedback or given & ratings[feedback])
            ):
                expected.append(each.id)
        wanted = {"owner": owner, "failure": failure, "feedback": feedback, "page_size": 2, **span}
        caller, order = site[token], pb.SESSION_ORDER_CREATION
        assert await listed(caller, order=order, **wanted) == expected, (token, wanted)
        assert sorted(await listed(caller, **wanted)) == sorted(expected), (token, wanted)
        newest = {
            name: hit
            for name in expected
            for hit in reversed(hits[name])
            if start <= hit.time.seconds < end
        }
        got = [(match.session.id, match.hit) for match in await matches(caller, "needle", **wanted)]
        assert got == [*newest.items()], (token, wanted)
        matched += bool(got and failure and feedback)
    assert matched > 10


async def test_each_script_is_found_as_in_one_session(site):
    client = site["all"]
    for number, text in enumerate(FOUND_BY):
        await client.run(text, f"s{number}")
    snippets = {
        (text, query): [match.hit.snippet for match in await matches(client, query)]
        for text, queries in FOUND_BY.items()
        for query in queries
    }
    assert {asked: got for asked, got in snippets.items() if got != [asked[0]]} == {}


@pytest.mark.usefixtures("small_pages")
async def test_the_words_as_written_win_over_newer_stems_across_pages(site):
    client = site["all"]
    for name, first in (("exact", "it was refunded"), ("similar", "one refund")):
        for text in (first, *["hay"] * 6, "two refunds", *["hay"] * 3):
            await client.run(text, name)
    got = [(m.session.id, m.hit.snippet, m.by_stems) for m in await matches(client, "refunded")]
    assert got == [("similar", "two refunds", True), ("exact", "it was refunded", False)]
    assert await found(client, '"refunded"') == ["exact"]


async def test_a_page_reads_a_bounded_part_and_no_event_twice(site, monkeypatch):
    client, read = site["all"], []
    await client.run("needle")
    for _ in range(30):
        await client.run("hay " * 250)
    for _ in range(60):
        await client.submit(command(anchor={"label": "nothing to search"}))
    page_back = Journal.page_back

    async def counted(self, key, before, kinds, after):
        read.extend(range(after + 1, before))
        return await page_back(self, key, before, kinds, after)

    monkeypatch.setattr(Journal, "page_back", counted)
    monkeypatch.setattr(tenant_search, "_FIRST_EVENTS", 10)
    monkeypatch.setattr(tenant_search, "MOST_EVENTS", 10)
    last_seq, got = (await client.session()).last_seq, await pages(client, "needle")
    assert len(got) == -(-(last_seq - 1) // 10) and got[-1].matches
    assert len(read) == len({*read}) <= 10 * len(got)

    monkeypatch.undo()
    monkeypatch.setattr(tenant_search, "MOST_BYTES", 3000)
    got = await pages(client, "needle")
    assert len(got) >= 10 and got[-1].matches


async def test_large_messages_and_files_are_searched_to_the_end(site):
    client = site["all"]
    file = {"name": "notes.txt", "data": b"a needle in a file"}
    await client.RunTurn(session_id="s", agent={}, input={"text": "read", "attachments": [file]})
    for _ in range(5):
        await client.submit(command(pause={}))
        await client.submit(send("hay " * 230_000))
    got = await pages(client, "needle")
    assert len(got) > 1 and "a needle in a file" in got[-1].matches[0].hit.snippet


@pytest.mark.usefixtures("small_pages")
async def test_what_is_removed_between_two_pages_is_not_found(site):
    client = site["all"]
    for name in ("kept", "erased", "deleted", "redacted"):
        for text in (*["hay"] * 6, "two refunds"):
            await client.run(text, name, owner=name)
    (hit,) = (await client.SearchSession(session_id="redacted", query="refunds")).hits
    page = await client.SearchSessions(query="refunded")
    assert not page.matches and page.next_page_token.endswith(f".{hit.seq}")
    await client.RedactMessage(session_id="redacted", seq=hit.seq)
    await client.DeleteSession(session_id="deleted")
    await client.Erase(owner="erased")
    assert await found(client, "refunded", token=page.next_page_token) == ["kept"]


async def test_a_rewound_message_is_marked_and_no_session_is_woken(start):
    client = (await start(obedient, {"all": TOKENS["all"]}, hibernate_after=0))["all"]
    await client.run("needle")
    await client.submit(command(rewind={}))
    await client.until(lambda session: session.hibernated)
    (match,) = await matches(client, "needle")
    assert match.hit.rewound and match.session.hibernated


async def test_an_end_user_finds_only_what_they_are_shown(site, user):
    backend, ann = site["all"], site.bearing(user())
    await ann.run("look for a needle", "hers")
    await ann.run("delegate", "hers")
    await site.bearing(user("bob")).run("refuse a needle", "his")
    await backend.run("needle", "nobodys")
    (child,) = await listed(backend, parent_session_id="hers")
    await backend.ForkSession(session_id=child, new_session_id="childs-fork")

    (match,) = await matches(ann, "needle")
    assert (match.session.id, match.session.owner) == ("hers", "ann")
    assert await found(backend, "okapi") == ["hers"]
    assert await found(backend, "walrus", role="user") == ["childs-fork", child]
    assert await found(ann, "okapi") == await found(ann, "walrus") == []
    assert await listed(ann, failure="any") == []
    assert await why(ann.SearchSessions(query="needle", owner="bob")) == "TOKEN_RESTRICTED"
    for hidden in ({"metadata": {"plan": "gold"}}, {"parent_session_id": "hers"}):
        assert await why(ann.SearchSessions(query="needle", **hidden)) == "MISSING_SCOPE"
    guest = site.bearing(user(session="hers"))
    assert await why(guest.SearchSessions(query="needle")) == "TOKEN_RESTRICTED"


async def test_a_token_from_another_search_opens_nothing(site, user, small_pages):
    backend = site["all"]
    for text in (*["hay"] * 6, "look"):
        await backend.run(text, owner="ann")
    page = await backend.SearchSessions(query="okapis")
    while page.next_page_token.endswith(".0"):
        page = await backend.SearchSessions(query="okapis", page_token=page.next_page_token)
    assert await found(backend, "okapis", token=(token := page.next_page_token)) == ["s"]
    for other in (site.bearing(user()), site.bearing(user("bob")), site["desk"], site["rival"]):
        assert await found(other, "okapis", token=token) == []


async def test_an_end_user_cannot_filter_by_the_feedback_of_staff(site, user):
    backend, ann = site["all"], site.bearing(user())
    await ann.run("needle")
    await rate(backend, "s", pb.RATING_BAD)
    assert await listed(ann, feedback=ANY) == await found(ann, "needle", feedback=BAD) == []
    await rate(ann, "s", pb.RATING_GOOD)
    assert await listed(ann, feedback=GOOD) == await listed(backend, feedback=BAD) == ["s"]
    await rate(ann, "s")
    assert await listed(backend, feedback=GOOD) == []


@pytest.mark.parametrize(
    ("wanted", "field"),
    [
        ({"query": ""}, "query"),
        ({"query": "x" * 1001}, "query"),
        ({"role": "system"}, "role"),
        ({"failure": "a\0"}, "failure"),
        ({"feedback": 9}, "feedback"),
        ({"start_time": {"seconds": 2}, "end_time": {"seconds": 1}}, "end_time"),
        *(({"page_token": bad}, "page_token") for bad in ("1", "1..1", "1.2.3.4", "1.2.x")),
    ],
)
async def test_a_bad_request_names_its_field(site, wanted, field):
    refused = await fault(site["all"].SearchSessions(**{"query": "x"} | wanted))
    assert refused.message.startswith(field)
