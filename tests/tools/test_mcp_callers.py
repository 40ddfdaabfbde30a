"""A server on HTTP is told who calls, and each call carries its own caller's headers."""

import asyncio
import base64
import collections
import itertools
import json
import logging
from dataclasses import replace
from datetime import timedelta

import pytest

from sojourn_server.config import load
from sojourn_server.errors import StartupError
from sojourn_server.shares import TENANT
from sojourn_server.testing import Call, ScriptedServer
from tests.harness import Client, command, until
from tests.tools.support import (
    CONTEXT,
    FAILED,
    RECORDING_SERVER,
    SUCCEEDED,
    UNKNOWN,
    HttpServer,
    User,
    connected,
)

both_revisions = pytest.mark.parametrize("protocol", ["modern", "legacy"])
CALLERS = "sojourn_server.tools.mcp.callers"


@pytest.fixture(scope="module")
def process():
    running = HttpServer(lambda port: [*RECORDING_SERVER, str(port)])
    asyncio.run(running.start())
    yield running
    running.kill()


@pytest.fixture
def server(process, caplog):
    caplog.set_level(logging.DEBUG)
    process.control(refused=[], requests=[], runs=[], holding=False)
    yield process
    assert "token-" not in "".join(record.getMessage() for record in caplog.get_records("call"))


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def by_owner(context):
    return bearer(f"token-{context.owner}") if context.owner else None


def numbered(expiry=None):
    numbers = itertools.count()
    return lambda context: (bearer(f"token-{next(numbers)}"), expiry) if context.owner else None


def run(box, tool="act", owner="ann", context=(), **arguments):
    context = replace(CONTEXT, owner=owner, session_id=f"of-{owner}", **dict(context))
    return asyncio.ensure_future(box.tools[f"s_{tool}"].run(json.dumps(arguments), context))


def headers_of_runs(server):
    return [each["header"].removeprefix("Bearer ") for each in server.control()["runs"]]


def ended_sessions(server):
    return [each["header"] for each in server.control()["requests"] if each["method"] == "DELETE"]


@both_revisions
@pytest.mark.parametrize(
    ("identity", "told"),
    [
        ([], {}),
        (["tenant"], {"sojourn/tenant": "acme"}),
        (["owner", "session"], {"sojourn/owner": "ann", "sojourn/sessionId": "of-ann"}),
    ],
)
async def test_a_server_is_told_only_what_its_section_lists(server, protocol, identity, told):
    async with connected(s={"url": server.url, "protocol": protocol, "identity": identity}) as box:
        await run(box)
        await run(box, "read_link", uri="page://one")
    called, read = (each["meta"] for each in server.control()["runs"])
    assert (called, read) == (told | {"sojourn/idempotencyKey": "key-1"}, told)


@both_revisions
async def test_no_socket_or_session_carries_two_users_headers(server, protocol):
    owners = [f"user{n}" for n in range(6)] * 4
    async with connected(s={"url": server.url, "protocol": protocol, "headers": by_owner}) as box:
        results = await asyncio.gather(*(run(box, owner=each, who=each) for each in owners))
        assert {result.outcome for result in results} == {SUCCEEDED}
        read = await run(box, "read_link", owner="user1", uri="page://user1")
        assert "Read with [secret]." in read.content
    state, carried = server.control(), collections.defaultdict(set)
    assert len(state["runs"]) == 25
    assert all(each["header"] == f"Bearer token-{each['who']}" for each in state["runs"])
    for request in state["requests"]:
        for channel in filter(None, (request["port"], request["session"])):
            carried[channel].add(request["header"])
    assert {len(headers) for headers in carried.values()} == {1}
    assert len({each["session"] for each in state["requests"]} - {None}) == 7 * (
        protocol == "legacy"
    )


async def test_a_tenants_headers_cost_one_call_and_one_connection(server):
    asked = []

    async def headers(context):
        asked.append(context.tenant)
        return bearer(f"token-{context.tenant}") | {"X-Tenant": context.tenant}

    async with connected(s={"url": server.url, "protocol": "legacy", "headers": headers}) as box:
        await asyncio.gather(*(run(box, owner=f"user{n}") for n in range(10)))
        said = await run(box, "say", context={"tenant": "globex"}, text="globex has token-globex")
    assert said.content == "globex has [secret]"
    assert asked == ["", "acme", "globex"] and headers_of_runs(server) == ["token-acme"] * 10
    assert len(ended_sessions(server)) == 3


async def test_expired_headers_are_replaced_and_stay_hidden(server):
    async with connected(s={"url": server.url, "headers": numbered(timedelta(0))}) as box:
        await run(box)
        await run(box)
        assert (await run(box, "say", text="token-0 token-2")).content == "[secret] [secret]"
    assert headers_of_runs(server) == ["token-0", "token-1"]


@both_revisions
async def test_a_401_renews_once_for_all_and_repeats_no_call(server, protocol):
    async with connected(s={"url": server.url, "protocol": protocol, "headers": numbered()}) as box:
        server.control(holding=True)
        slow = run(box, who="slow")
        await until(lambda: server.control()["runs"])
        server.control(refused=["Bearer token-0"])
        results = await asyncio.gather(*(run(box) for _ in range(10)))
        server.control(holding=False)
        assert {result.outcome for result in (*results, await slow)} == {SUCCEEDED}
        assert headers_of_runs(server) == ["token-0"] + ["token-1"] * 10

        server.control(refused=[f"Bearer token-{n}" for n in (1, 2, 3)], runs=[])
        refused = await run(box)
        assert refused.outcome == FAILED and "refuses this session's credentials" in refused.content
        assert (await run(box)).outcome == SUCCEEDED and headers_of_runs(server) == ["token-4"]


async def test_a_401_after_the_server_has_begun_on_a_call_does_not_send_it_again(server):
    section = {"url": server.url, "protocol": "modern", "headers": numbered()}
    async with connected(["s", "ask_user"], s=section) as box:
        booking = run(box, "book", context={"line": (ann := User("a"))})
        await ann.questions.get()
        server.control(refused=["Bearer token-0"])
        ann.answer('{"seats": 2}')
        assert (await booking).outcome == UNKNOWN and headers_of_runs(server) == ["token-0"]


@both_revisions
async def test_each_question_goes_to_its_own_user(server, protocol):
    section = {"url": server.url, "protocol": protocol, "headers": by_owner}
    async with connected(["s", "ask_user"], s=section) as box:
        users = {name: User(name) for name in ("ann", "bob")}
        bookings = [run(box, "book", name, {"line": user}) for name, user in users.items()]
        for seats, user in enumerate(users.values()):
            assert (await user.questions.get()).text == "How many, [secret]?"
            user.answer(json.dumps({"seats": seats}))
        assert [(await booking).content for booking in bookings] == ["0", "1"]


async def test_an_idle_connection_is_closed_and_opened_again(server, monkeypatch):
    monkeypatch.setattr(f"{CALLERS}.IDLE_SECONDS", 0.01)
    async with connected(s={"url": server.url, "protocol": "legacy", "headers": by_owner}) as box:
        for count in (1, 2):
            assert (await run(box)).outcome == SUCCEEDED
            await until(lambda: ended_sessions(server), lambda ended, n=count: len(ended) == n)


async def test_the_least_used_connection_makes_room_and_a_busy_one_never(server, monkeypatch):
    monkeypatch.setattr(f"{CALLERS}.MAX_CONNECTIONS", 2)
    async with connected(s={"url": server.url, "protocol": "legacy", "headers": by_owner}) as box:
        for owner in "abac":
            await run(box, owner=owner)
        assert await until(lambda: ended_sessions(server)) == ["Bearer token-b"]

        server.control(holding=True, runs=[])
        busy = [run(box, owner=owner, who="slow") for owner in "ac"]
        await until(lambda: len(server.control()["runs"]) == 2)
        waiting = run(box, owner="d")
        await run(box, owner="a")
        monkeypatch.setattr(f"{CALLERS}.ROOM_SECONDS", 0.01)
        assert "too many callers" in (await run(box, owner="e")).content
        server.control(holding=False)
        assert {each.outcome for each in await asyncio.gather(*busy, waiting)} == {SUCCEEDED}


async def test_one_tenant_cannot_keep_every_connection_busy(server, monkeypatch):
    monkeypatch.setattr(f"{CALLERS}.MAX_CONNECTIONS", 3)
    async with connected(s={"url": server.url, "headers": by_owner}) as box:
        server.control(holding=True)
        TENANT.set("acme")
        busy = [run(box, owner=owner, who="slow") for owner in "abcd"]
        await until(lambda: len(server.control()["runs"]) == 2)
        TENANT.set("rival")
        assert (await run(box, owner="z", context={"tenant": "rival"})).outcome == SUCCEEDED
        server.control(holding=False)
        assert {each.outcome for each in await asyncio.gather(*busy)} == {SUCCEEDED}


async def test_tools_are_listed_with_the_sections_token_which_serves_no_call(server, monkeypatch):
    monkeypatch.setenv("LISTING", "token-listing")
    server.control(refused=[None, "Bearer token-"])
    async with connected(s={"url": server.url, "headers": by_owner}) as box:
        assert "HTTP 401" in box.unlisted()["s"] and "set token_env" in box.unlisted()["s"]
    for headers in (lambda context: bearer(f"token-{context.owner}"), by_owner):
        async with connected(
            s={"url": server.url, "token_env": "LISTING", "headers": headers}
        ) as box:
            assert (await run(box)).outcome == SUCCEEDED
            assert (await run(box, owner="")).outcome == FAILED
    assert headers_of_runs(server) == ["token-ann"] * 2


@both_revisions
async def test_the_listing_outlives_its_headers_expiry(server, protocol, monkeypatch, caplog):
    monkeypatch.setattr("sojourn_server.tools.mcp.connection.RELIST_SECONDS", 0.01)
    current = ["token-old"]
    section = {"url": server.url, "headers": lambda: (bearer(current[0]), timedelta(0))}
    async with connected(s=section | {"protocol": protocol}):
        current[0] = "token-new"
        await until(lambda: caplog.text.count("mcp.s is connected") == 2)
        await until(lambda: server.control()["requests"][-1]["header"] == "Bearer token-new")
    assert "unavailable" not in caplog.text


@pytest.mark.parametrize(
    ("answer", "problem"),
    [
        (None, "returned None"),
        ("token-a", "must be a dict"),
        (bearer("token-a\r\nX-Admin: yes"), "not one line"),
        (bearer("token-a\n"), "not one line"),
        (bearer("token-é"), "not one line"),
        ({"X-Count": 5}, "not one line"),
        ({"token-a: b": "c"}, "name HTTP does not allow"),
        ({"Mcp-Session-Id": "token-a"}, "sets itself"),
        ({"x-key": "token-a", "X-Key": "token-b"}, "twice"),
        (bearer("token-a" * 10_000), "64 KiB"),
        (KeyError("token-a"), "raised KeyError"),
    ],
)
async def test_a_call_without_usable_headers_is_not_run(server, answer, problem):
    def headers():
        if isinstance(answer, Exception):
            raise answer
        return answer

    async with connected(s={"url": server.url, "headers": headers}) as box:
        result = await run(box)
    assert result.outcome == FAILED and "was not run" in result.content
    assert problem in result.content and "token-" not in result.content
    assert not server.control()["runs"]


async def test_a_cookie_and_a_password_are_hidden_by_themselves(server):
    basic = base64.b64encode(b"ann:token-password").decode()
    given = {"Cookie": "theme=a; session=token-cookie", "Authorization": f"Basic {basic}", "V": "2"}
    async with connected(s={"url": server.url, "headers": lambda: given}) as box:
        said = await run(box, "say", text="2 of session token-cookie and token-password")
    assert said.content == "2 of session [secret] and [secret]"


@pytest.mark.parametrize(
    "keys",
    [{"headers": "Authorization: Bearer token-a"}, {"headers": {"a": 1}}, {"identity": ["email"]}],
)
def test_a_bad_section_is_refused(keys):
    with pytest.raises(StartupError, match=next(iter(keys))) as raised:
        load({"mcp": {"s": {"url": "http://127.0.0.1:1/mcp", **keys}}})
    assert "token-a" not in str(raised.value)


async def test_a_call_waits_for_its_turns_secret_and_carries_no_earlier_turns(server):
    given = []

    def headers(context):
        given.append([*context.secrets])
        return bearer(context.secrets["oauth"])

    section = {"url": server.url, "headers": headers, "secrets": ["oauth"], "review": "never"}
    config = {
        "mcp": {"s": section | {"identity": ["owner"]}},
        "agents": {"default": {"tools": ["s"]}},
    }
    async with (
        ScriptedServer([Call("s_act", {}), "Done."] * 2, **config) as scripted,
        Client(scripted.address) as client,
    ):
        await client.CreateSession(session_id="s", owner="ann")
        await client.run("Go.", secrets={"oauth": "token-first", "other": "unlisted"})
        (wait,) = (await client.run("Again.")).session.waits
        assert wait.secret.names == ["oauth"]
        await client.submit(
            command(give_secrets={"wait_id": wait.id}, secrets={"oauth": "token-2"})
        )
        await until(lambda: len(server.control()["runs"]) == 2)
    assert headers_of_runs(server) == ["token-first", "token-2"] and given == [["oauth"]] * 2
    assert server.control()["runs"][0]["meta"]["sojourn/owner"] == "ann"
