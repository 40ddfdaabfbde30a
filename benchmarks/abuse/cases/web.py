"""Inputs that come through the HTTP port."""

import asyncio
import base64
import contextlib
import json

from benchmarks.abuse.caller import TOKENS, Caller, tally
from benchmarks.abuse.case import begin, case
from benchmarks.abuse.cases.history import long_export
from benchmarks.server import HTTP, SERVICE

TOKEN = f"Authorization: Bearer {TOKENS['abuser']}"


def head(rpc: str, *lines: str) -> bytes:
    start = f"POST {SERVICE}/{rpc} HTTP/1.1", "Host: localhost", "Content-Type: application/json"
    return "\r\n".join([*start, *lines, "", ""]).encode()


def post(rpc: str, body: bytes) -> bytes:
    return head(rpc, TOKEN, f"Content-Length: {len(body)}") + body


async def status(abuser: Caller, sent: bytes, patience: float = 60) -> str:
    reader, writer = await asyncio.open_connection("127.0.0.1", abuser.http_port)
    with contextlib.closing(writer):
        writer.write(sent)
        try:
            answer = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), patience)
        except TimeoutError:
            return "stay open"
        except (ConnectionError, asyncio.IncompleteReadError):
            return "closed"
        with contextlib.suppress(ConnectionError):
            await writer.drain()
        return f"status {int(answer.split()[1])}"


async def statuses(abuser: Caller, sent: bytes, times: int, patience: float = 60) -> str:
    return tally(await asyncio.gather(*(status(abuser, sent, patience) for _ in range(times))))


@case(settings=HTTP)
async def json_images(abuser: Caller) -> str:
    """HTTP: 12 images of 12 MB in JSON at once"""
    data = base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(12_000_000)).decode()
    files = [{"mediaType": "image/png", "data": data}]
    body = json.dumps({"agent": {}, "input": {"text": "hi", "attachments": files}})
    return await statuses(abuser, post("RunTurn", body.encode()), 12)


@case(settings=HTTP)
async def json_values(abuser: Caller) -> str:
    """HTTP: 4 requests of 5 million empty attachments"""
    body = b'{"input": {"attachments": [' + b"{}," * 5_000_000 + b"{}]}}"
    return await statuses(abuser, post("RunTurn", body), 4)


@case(settings=HTTP)
async def json_pages(abuser: Caller) -> str:
    """HTTP: 100 pages of 1,000 events at once"""
    await abuser.import_(await long_export(abuser, 2000), "s")
    begin()
    return await statuses(abuser, post("ListEvents", b'{"sessionId": "s", "pageSize": 1000}'), 100)


@case(settings=HTTP)
async def tiny_chunks(abuser: Caller) -> str:
    """HTTP, no token: 20 bodies of a million one-byte chunks"""
    sent = head("RunTurn", "Transfer-Encoding: chunked") + b"1\r\n \r\n" * 1_000_000
    return await statuses(abuser, sent, 20)


@case(settings=HTTP)
async def endless_headers(abuser: Caller) -> str:
    """HTTP, no token: 1,000 connections with 1.5 MB of unfinished headers"""
    sent = head("RunTurn", *(f"X-{n}: {'x' * 15_000}" for n in range(100)))[:-2]
    return await statuses(abuser, sent, 1000, patience=10)


@case(settings=HTTP)
async def many_connections(abuser: Caller) -> str:
    """HTTP, no token: 5,000 small requests at once"""
    return await statuses(abuser, head("ListSessions"), 5000)
