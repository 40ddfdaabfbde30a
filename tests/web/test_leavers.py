"""A client that goes idle, stalls or hangs up leaves nothing behind."""

import asyncio
import socket
import sys
import threading
import tracemalloc

import grpc
import pytest

from sojourn import v1 as pb
from sojourn_server.memory import MIB
from sojourn_server.transports.http import connections
from sojourn_server.transports.http.json_codec import JsonCodec
from tests.harness import PATIENCE, insist, until
from tests.web.support import enveloped, head, raw, status_of


async def stalled_download(site):
    """A connection that has begun to receive a large file, and reads no more."""
    file = {"media_type": "text/plain", "data": b"a line\n" * 2 * MIB}
    done = await site.grpc().RunTurn(session_id="s", agent={}, input={"attachments": [file]})
    request = pb.ReadBlobRequest(session_id="s", blob_id=done.turn.input.attachments[0].blob_id)
    body = enveloped(request.SerializeToString())
    sent = head("ReadBlob", f"Content-Length: {len(body)}")
    return raw(site.address, sent.replace(b"/json", b"/connect+proto") + body)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can time a stalled write")
async def test_a_reader_that_stalls_loses_its_place(start, monkeypatch):
    monkeypatch.setattr(connections, "STALLED_SECONDS", 0.2)
    site = await start(max_streams=1)
    async with await stalled_download(site) as (reader, _):
        assert await status_of(reader) == 200
        watch = site.grpc().WatchSession
        await insist(lambda: watch(session_id="s").read(), grpc.StatusCode.RESOURCE_EXHAUSTED)


@pytest.mark.skipif(sys.platform != "linux", reason="the options have other names elsewhere")
async def test_a_silent_client_is_probed_within_a_minute(start, monkeypatch):
    accepted, made = [], connections._Connection.connection_made

    def connection_made(connection, transport):
        made(connection, transport)
        accepted.append(transport.get_extra_info("socket"))

    monkeypatch.setattr(connections._Connection, "connection_made", connection_made)
    await (await start()).web().call("ListSessions")
    assert accepted[0].getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
    assert accepted[0].getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) <= 60


async def test_an_idle_connection_does_not_keep_its_last_response(start):
    site = await start(["Read."], agents={"default": {"context_window": 10**7}})
    await site.grpc().run("x" * MIB)
    web = site.web()
    tracemalloc.start()
    try:
        assert len(await (await web.post("ListEvents", b'{"sessionId": "s"}')).read()) > MIB // 4
        ours = [tracemalloc.Filter(True, "*/json_codec.py")]
        await until(
            lambda: tracemalloc.take_snapshot().filter_traces(ours).traces,
            lambda traces: sum(each.size for each in traces) < MIB // 4,
        )
    finally:
        tracemalloc.stop()


async def test_a_tenant_that_hangs_up_still_has_only_one_thread():
    codec, began, go_on, order = JsonCodec(), threading.Event(), threading.Event(), []

    def slow():
        began.set()
        go_on.wait(PATIENCE)
        order.append("first")

    first = asyncio.create_task(codec.on_thread("acme", slow))
    await until(began.is_set)
    first.cancel()
    await asyncio.wait([first])
    second = asyncio.create_task(codec.on_thread("acme", order.append, "second"))
    await asyncio.create_task(codec.on_thread("rival", order.append, "rival"))
    go_on.set()
    await second
    codec.close()
    assert order == ["rival", "first", "second"]
