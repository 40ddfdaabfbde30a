"""Slow, large and malformed requests are refused early, and hold little memory."""

import asyncio
import contextlib
import json
import random
import ssl

import pytest

from sojourn_server.memory import MIB, SMALL
from sojourn_server.testing import Gate, Reply, ScriptedServer
from sojourn_server.transports.http import bodies, connections
from sojourn_server.transports.http.json_codec import MAX_JSON_BYTES, has_more_values
from tests.access.support import TWO_TENANTS
from tests.harness import PATIENCE, until
from tests.web.support import AUTHORITY, FREE_PORT, Web, head, raw, status_of, write_pems

ACME = "Authorization: Bearer secret-of-acme"


async def closes(reader):
    with contextlib.suppress(ConnectionError):
        assert await asyncio.wait_for(reader.read(), PATIENCE) == b""


async def test_a_stranger_and_a_large_body_are_refused_from_the_headers(start):
    site = await start(tokens=TWO_TENANTS)
    async with raw(site.address, head("RunTurn", "Content-Length: 100")) as (reader, _):
        assert await status_of(reader) == 401
    large = head("RunTurn", ACME, f"Content-Length: {MAX_JSON_BYTES + 1}", "Expect: 100-continue")
    async with raw(site.address, large) as (reader, _):
        assert await status_of(reader) == 429
        assert b"may have 16 MiB" in await reader.readuntil(b"}")


async def test_a_refused_upload_ends_its_connection(start):
    refused = await (await start(tokens=TWO_TENANTS)).web().post("RunTurn", b" " * MIB)
    assert (refused.status, refused.headers["Connection"]) == (401, "close")


async def test_a_client_that_asks_first_is_told_to_go_on(start):
    asking = head("ListSessions", "Content-Length: 2", "Expect: 100-continue")
    async with raw((await start()).address, asking) as (reader, writer):
        assert await status_of(reader) == 100
        writer.write(b"{}")
        assert await status_of(reader) == 200


@pytest.mark.parametrize(("mib", "reason"), [(1, None), (17, "TOO_LARGE")])
async def test_a_body_of_no_stated_length_has_the_same_limit(start, mib, reason):
    async def pieces():
        for _ in range(mib):
            yield b" " * MIB
        yield b"{}"

    response = await (await start()).web().post("ListSessions", pieces())
    assert response.headers.get("Sojourn-Reason") == reason


@pytest.mark.parametrize("count", [25_000, 3_000_000])
async def test_json_has_the_same_limit_on_fields(start, count):
    body = b'{"input": {"attachments": [' + b"{}," * count + b"{}]}}"
    response = await (await start()).web().post("RunTurn", body)
    assert "more than 20000 fields" in (await response.json())["message"]


def test_what_a_string_holds_is_not_counted_wherever_a_piece_ends():
    rng = random.Random(1)
    for _ in range(300):
        texts = ["".join(rng.choices('\\",[{a', k=rng.randrange(12))) for _ in range(5)]
        data = b" " * (SMALL - rng.randrange(60)) + json.dumps(texts).encode()
        assert has_more_values(data, 4)
        assert not has_more_values(data, 5)


async def test_a_body_that_stalls_is_refused(start, monkeypatch):
    monkeypatch.setattr(bodies, "PATIENCE", 0.01)
    stalled = head("RunTurn", "Content-Length: 100") + b"{"
    async with raw((await start()).address, stalled) as (reader, _):
        assert await status_of(reader) == 408


@pytest.mark.parametrize("sent", [b"", b"POST / HTTP/1.1\r\nHost: loc"])
async def test_a_connection_whose_headers_stall_is_closed(start, monkeypatch, sent):
    monkeypatch.setattr(connections, "IDLE_SECONDS", 0.01)
    async with raw((await start()).address, sent) as (reader, _):
        await closes(reader)


async def test_strangers_headers_cannot_fill_the_memory_or_end_a_users_stream(start, monkeypatch):
    monkeypatch.setattr(connections, "MAX_UNREAD_BYTES", MIB)
    site = await start(["Hello."], tokens=TWO_TENANTS)
    web = site.web("acme")
    endless = head("RunTurn", *(f"X-{n}: {'x' * 15_000}" for n in range(80)))[:-2]
    async with web.stream("WatchSessions") as stream, raw(site.address, endless) as (reader, _):
        await closes(reader)
        await anext(stream)
        given = {
            "text": "Hi",
            "attachments": [{"media_type": "text/plain", "data": b"x" * 2 * MIB}],
        }
        await web.call("RunTurn", session_id="s", agent={}, input=given)
        assert (await anext(stream)).sessions[0].id == "s"


async def test_refused_headers_count_for_as_long_as_their_connection_holds_them(start, monkeypatch):
    monkeypatch.setattr(connections, "MAX_UNREAD_BYTES", 50_000)
    site = await start(tokens=TWO_TENANTS)
    larger, smaller = (head("RunTurn", *[f"X: {'x' * size}"] * 2) for size in (15_000, 12_000))
    async with raw(site.address, larger) as (first, _):
        assert await status_of(first) == 401
        await first.readuntil(b"]}")
        async with raw(site.address, smaller) as (second, _):
            assert await status_of(second) == 401
            await closes(first)


async def test_requests_that_wait_behind_an_admitted_one_still_count(start, monkeypatch):
    monkeypatch.setattr(connections, "MAX_UNREAD_BYTES", 400_000)
    gates = Gate(), Gate()
    site = await start([Reply([gate, "Done."]) for gate in gates])
    body = b'{"sessionId": "s", "agent": {}, "input": {"text": "Go."}}'
    turn = head("RunTurn", f"Content-Length: {len(body)}") + body
    waiting = head("ListSessions", *[f"X: {'x' * 15_000}"] * 20)
    parsed, parse = [], connections.Connections._parse
    monkeypatch.setattr(
        connections.Connections, "_parse", lambda *given: (parse(*given), parsed.append(given[2]))
    )
    async with raw(site.address, sent := turn * 2 + waiting) as (reader, writer):
        await until(lambda: b"".join(parsed) == sent)
        gates[0].open()
        await site.server.model.request(1)
        writer.write(waiting)
        with contextlib.suppress(ConnectionError):
            await asyncio.wait_for(reader.read(), PATIENCE)


async def test_a_tenants_stalled_uploads_take_no_room_from_another(start):
    site = await start(["Hello."], tokens=TWO_TENANTS, max_memory_mib=128)
    stalled = head("RunTurn", ACME, f"Content-Length: {8 * MIB}") + b" " * 2 * SMALL
    async with contextlib.AsyncExitStack() as stack:
        for _ in range(20):
            await stack.enter_async_context(raw(site.address, stalled))
        assert (await site.web("rival").post("ListSessions", b" " * MIB + b"{}")).status == 200


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (head("RunTurn", f"{ACME}\0"), 400),
        (head("RunTurn", ACME + "x" * 20_000), 400),
        (head("RunTurn", f"{ACME}é"), 401),
        (head("RunTurn", ACME, "Transfer-Encoding: chunked") + b"nonsense\r\n", 400),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 400),
        (head("ListSessions", ACME, *[f"X: {'x' * 15_000}"] * 3), 431),
        (b"GET http://xn--/nothing HTTP/1.1\r\nHost: localhost\r\n\r\n", 404),
    ],
    ids=["control", "long", "accent", "chunks", "grpc", "many", "url"],
)
async def test_a_malformed_request_is_refused_and_not_logged(start, caplog, sent, status):
    async with raw((await start(tokens=TWO_TENANTS)).address, sent) as (reader, _):
        assert await status_of(reader) == status
    assert not caplog.records


@pytest.mark.parametrize("path", [b"/sojourn.v1.SessionService/RunTurn", b"/ai-sdk/default"])
@pytest.mark.parametrize("size", [1, 4 * SMALL])
@pytest.mark.parametrize(
    "flaw", [b"nonsense\r\n", b"1\r\ntoo long\r\n", b"0\r\nno trailer\r\n\r\n"]
)
async def test_a_malformed_chunk_in_mid_body_is_refused_at_once(
    start, monkeypatch, caplog, path, size, flaw
):
    monkeypatch.setattr(bodies, "PATIENCE", 3600)
    asking = head("RunTurn", "Transfer-Encoding: chunked", "Expect: 100-continue")
    asking = asking.replace(asking.split()[1], path)
    async with raw((await start()).address, asking) as (reader, writer):
        assert await status_of(reader) == 100
        writer.write(b"%x\r\n%b\r\n%b" % (size, b" " * size, flaw))
        assert await status_of(reader) == 400
        assert b"malformed" in await asyncio.wait_for(reader.read(), PATIENCE)
    assert not caplog.records


@pytest.mark.parametrize("encrypted", [False, True], ids=["plain", "tls"])
def test_bodies_that_wait_in_line_for_the_parser_arrive_whole(tmp_path, monkeypatch, encrypted):
    """The server has a thread of its own, so it runs on uvloop as `sojourn serve` does."""
    monkeypatch.setattr(connections, "_LEAST_READ", 0.001)
    tls, context = None, None
    if encrypted:
        tls, context = write_pems(tmp_path, AUTHORITY), ssl.create_default_context()
        del tls["client_ca"]
        AUTHORITY.configure_trust(context)
    texts = [" ".join(f"{n}-{word}" for word in range(5000 * n)) for n in range(1, 5)]

    async def talk(address):
        async with Web(address, ssl=context) as web:
            return await asyncio.gather(*(web.run(text, text[0]) for text in texts))

    with ScriptedServer(lambda _: "Read.", http=FREE_PORT, tls=tls) as server:
        assert [each.turn.input.text for each in asyncio.run(talk(server.http_address))] == texts


async def test_a_long_text_is_checked_as_a_short_one_is(start):
    web = (await start()).web()
    for text in "é😀", "é😀" * 1000:
        assert (await web.run(text)).turn.input.text == text
        for flawed in {"input": {"text": text + "\ud800"}}, {"options": {"allowTools": text}}:
            body = json.dumps({"sessionId": "s"} | flawed)
            assert (await web.post("RunTurn", body)).headers["Sojourn-Reason"] == "BAD_REQUEST"
