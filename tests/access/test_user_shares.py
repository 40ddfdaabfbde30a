"""One end user cannot fill the tenant's storage or memory."""

import asyncio
import os

import pytest

from sojourn_server import memory
from sojourn_server.config import load
from sojourn_server.memory import MIB, USER, Budget
from sojourn_server.testing import Call, Gate, Reply
from tests.access.support import ALL, fault, why
from tests.harness import command, send

BACKEND = {"backend": {"tenant": "acme", "scopes": ALL}}
FULL, LARGE = "USER_STORAGE_QUOTA", "word " * 20_000


@pytest.fixture
def shop(start, issuer):
    def shop(script=lambda _: "Ok.", agents=None, **limits):
        agents = agents or {"default": {}}
        return start(script, BACKEND, jwt=issuer.config(), agents=agents, tenant_defaults=limits)

    return shop


def upload(client, session_id, size=200_000):
    files = [{"media_type": "application/zip", "data": os.urandom(size)}]
    return client.RunTurn(session_id=session_id, agent={}, input={"attachments": files})


async def test_a_user_stops_at_a_share_of_the_store_until_they_delete(shop, user):
    site = await shop(max_stored_bytes=2_000_000)
    ann = site.bearing(user())
    await upload(ann, "a")
    await upload(ann, "b")
    refused = await fault(upload(ann, "c"))
    assert refused.reason == FULL and "user_max_stored_bytes" in refused.message
    assert await why(ann.ForkSession(session_id="a")) == FULL
    await upload(site.bearing(user("bob")), "d")
    await upload(site["backend"], "a")
    await ann.DeleteSession(session_id="a")
    await upload(ann, "c")


async def test_a_user_whose_share_is_full_can_only_end_things(shop, user):
    site = await shop(lambda _: LARGE, user_max_stored_bytes=100_000)
    ann = site.bearing(user())
    await ann.CreateSession(session_id="s")
    await ann.submit(first := send("hi", id="first"))
    await ann.until(lambda session: session.HasField("last_result"))
    for more in (send("hi"), command(annotate={"values": {"a": "b"}}), command(id="1", cancel={})):
        assert await why(ann.submit(more)) == FULL
    assert await why(ann.CreateSession()) == await why(ann.attach("new", agent={})) == FULL
    assert (await ann.submit(first)).duplicate
    await ann.submit(command(id="2", pause={}))
    await ann.attach("s", agent={})


async def test_a_queue_stops_at_the_share_and_leaves_the_tenant_its_room(shop, user):
    gate, agents = Gate(), {"default": {"patience": 0, "context_window": 10_000_000}}
    site = await shop(lambda _: Reply([LARGE], hold=gate), agents, max_stored_bytes=2_000_000)
    ann = site.bearing(user())
    await ann.CreateSession(session_id="s")
    for _ in range(30):
        await ann.submit(send("hi"))
    gate.open()
    ended = await ann.until(lambda session: not (session.active_turn or session.queued_turns))
    assert ended.last_result.failure.reason == FULL
    await upload(site.bearing(user("bob")), "d")
    assert (await site["backend"].run("hi", "s")).turn.result.text == LARGE


async def test_what_a_backend_adds_to_a_users_session_is_not_the_users(shop, user):
    site = await shop(user_max_stored_bytes=100_000)
    await (ann := site.bearing(user())).run("hi")
    await upload(site["backend"], "s")
    assert (await ann.run("more")).turn.result.text == "Ok."


async def test_forks_at_once_do_not_pass_the_share(shop, user):
    ann = (await shop(user_max_stored_bytes=700_000)).bearing(user())
    await upload(ann, "s")
    forks = [ann.ForkSession(session_id="s") for _ in range(10)]
    await asyncio.gather(*forks, return_exceptions=True)
    assert len((await ann.ListSessions()).sessions) == 3


async def test_subagents_and_tokens_for_one_session_have_the_share_too(shop, user, issuer):
    def script(request):
        if request.text == "Go.":
            return Reply("Done.", reasoning=LARGE)
        asks = request.text == "ask" and not request.results
        return Call("clerk", {"task": "Go."}) if asks else "Ok."

    agents = {"default": {"subagents": ["clerk"], "patience": 0}, "clerk": {}}
    site = await shop(script, agents, user_max_stored_bytes=100_000)
    assert (await (ann := site.bearing(user())).run("ask")).turn.result.failure.reason == FULL
    assert await why(ann.run("more")) == FULL
    await site["backend"].CreateSession(session_id="t")
    guest = site.bearing(issuer.token(session="t"))
    await guest.submit(send(LARGE[:60_000]), "t")
    assert await why(guest.submit(send(LARGE[:60_000]), "t")) == FULL


async def test_a_users_slow_large_turns_leave_the_tenant_room_to_work(shop, user):
    gate = Gate()

    def script(request):
        return Reply("Ok.", hold=gate if request.text.startswith("slow") else None)

    site = await shop(script, max_memory_mib=16)
    ann = site.bearing(user())
    for name in map(str, range(20)):
        await ann.CreateSession(session_id=name)
        await ann.submit(send(f"slow {LARGE}"), name)
    assert (await site.bearing(user("bob")).run(LARGE, "b")).turn.result.text == "Ok."
    gate.open()
    for name in map(str, range(20)):
        await ann.until(lambda session: session.last_result.text == "Ok.", name)


@pytest.mark.parametrize("stage", ["arrivals", "requests", "responses"])
async def test_a_users_calls_take_a_quarter_of_a_pool(stage):
    pool = getattr(Budget(load({}, max_memory_mib=64)), stage)
    USER.set("default\0ann")
    claims = [pool.claim("default") for _ in range(20)]
    assert sum([await claim.take(MIB // 2, 0) for claim in claims]) == pool.size // MIB // 2
    assert "user_max_memory_mib" in memory.no_room("more").message
    for claim in claims:
        claim.set(MIB)
    USER.set("default\0bob")
    with pool.claim("default") as bobs:
        assert await bobs.take(MIB, 0)
    for claim in claims:
        claim.set(0)
    assert pool.used == pool.users.used == 0


async def test_a_user_who_reads_nothing_gets_no_more_responses(shop, user, monkeypatch):
    budgets, follow = [], Budget.follow
    monkeypatch.setattr(Budget, "follow", lambda *given: budgets.append(given[0]) or follow(*given))
    site = await shop()
    await (ann := site.bearing(user())).CreateSession(session_id="s")
    with budgets[0].responses.claim("acme", "acme\0ann") as unread:
        unread.set(40 * MIB)
        assert await why(ann.ListSessions()) == "USER_MEMORY_LIMIT"
        await site.bearing(user("bob")).ListSessions()
        await ann.submit(command(cancel={}))
    await ann.ListSessions()
