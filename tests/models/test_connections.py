"""The HTTP exchange itself, against servers on loopback that write raw bytes."""

import asyncio
import re

import pytest

from sojourn_server.models import ModelError
from sojourn_server.models.response import MAX_HEAD_BYTES, Response
from sojourn_server.testing import Gate, Reply
from tests.harness import until
from tests.models import test_network
from tests.models.support import Recorder, chunk, prompt, sse
from tests.models.test_network import CHUNKED, serving

secure = test_network.secure


def stream(text):
    return b"".join(sse(chunk("stop", content=text), "[DONE]"))


def sized(body, status=200):
    return b"HTTP/1.1 %d -\r\nContent-Length: %d\r\n\r\n%b" % (status, len(body), body)


def chunked(body, end=b"0\r\n\r\n"):
    return CHUNKED + b"%x\r\n%b\r\n%b" % (len(body), body, end)


def body_after(head, reader):
    return reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))


FRAMINGS = {
    "sized": sized(stream("Hi")),
    "chunked": chunked(stream("Hi")),
    "trailers": chunked(stream("Hi"), b"0\r\ncontent-encoding: gzip\r\n\r\n"),
    "interim": b"HTTP/1.1 103 Hints\r\ncontent-encoding: gzip\r\n\r\n" + chunked(stream("Hi")),
    "bare line ends": b"HTTP/1.1 200 OK\nx-empty:\nx-odd: \xff\n\n" + stream("Hi"),
    "until the end": b"HTTP/1.0 200 OK\r\n\r\n" + stream("Hi").rstrip(),
}


@pytest.mark.parametrize("framing", FRAMINGS)
async def test_each_framing_is_read(connect, framing):
    async def answer(head, reader, writer):
        await body_after(head, reader)
        writer.write(FRAMINGS[framing])

    async with serving(answer) as address:
        models = connect(base_url=f"http://{address}/v1", retries=0)
        assert (await models.complete(prompt(), Recorder())).text == "Hi"


@pytest.mark.parametrize("framing", FRAMINGS)
def test_a_response_may_come_byte_by_byte(framing):
    response = Response()
    body = b"".join(response.feed(bytes([byte])) for byte in FRAMINGS[framing])
    assert (response.status, body.rstrip()) == (200, stream("Hi").rstrip())
    assert response.is_whole != response.ends_with_connection
    assert not response.is_broken and "content-encoding" not in response.headers


@pytest.mark.parametrize(
    ("start", "filling"),
    [
        (b"HTTP/1.1 200 OK\r\nx: ", b"a"),
        (b"HTTP/1.1 200 OK\r\n", b"x: a\r\n"),
        (b"", b"HTTP/1.1 100 Continue\r\n\r\n"),
        (CHUNKED + b"0\r\n", b"x: a\r\n"),
    ],
)
def test_what_is_not_body_has_a_limit(start, filling):
    (response := Response()).feed(start + filling)
    assert not response.is_broken
    response.feed(filling * (MAX_HEAD_BYTES // len(filling)))
    assert response.is_broken


@pytest.mark.parametrize("at_once", [True, False])
async def test_a_response_that_nobody_asked_for_answers_no_later_request(connect, at_once):
    answered, left = asyncio.Event(), []

    async def answer(head, reader, writer):
        await body_after(head, reader)
        stray = sized(stream("Stray"))
        writer.write(sized(stream("Hi")) + stray * at_once)
        if not at_once:
            await answered.wait()
            writer.write(stray)
        try:
            await reader.read()
        finally:
            left.append(True)

    async with serving(answer) as address:
        models = connect(base_url=f"http://{address}/v1", retries=0)
        for count in (1, 2):
            assert (await models.complete(prompt(), Recorder())).text == "Hi"
            answered.set()
            await until(lambda count=count: len(left) == count)
            answered.clear()


async def test_a_refusal_is_read_though_the_server_takes_no_more_of_the_request(connect):
    over = asyncio.Event()

    async def refuse(head, reader, writer):
        writer.write(sized(b'{"error": "No way."}', 401))
        await over.wait()

    async with serving(refuse) as address:
        models = connect(base_url=f"http://{address}/v1", retries=0)
        for _ in range(2):
            with pytest.raises(ModelError, match="No way"):
                await models.complete(prompt("word " * 4_000_000), Recorder())
        over.set()


async def test_plain_http_goes_through_the_proxy(model, connect, monkeypatch):
    heads = []

    async def proxy(head, reader, writer):
        heads.append(head.decode())
        await body_after(head, reader)
        writer.write(sized(stream("Hi")))

    async with serving(proxy) as address:
        monkeypatch.setenv("HTTP_PROXY", f"http://me:pw@{address}")
        monkeypatch.setenv("NO_PROXY", "")
        assert (await connect().complete(prompt(), Recorder())).text == "Hi"
    (head,) = heads
    assert head.startswith(f"POST {model.url}/chat/completions HTTP/1.1\r\n")
    assert "Proxy-Authorization: Basic bWU6cHc=\r\n" in head and not model.requests


class Resting(Recorder):
    """A sink that has its reader rest after each piece."""

    wake = None

    def rest(self, wake):
        self.wake = wake
        return True


@pytest.mark.parametrize("server", ["model", "secure"])
async def test_a_reader_that_rests_misses_nothing_and_its_connection_is_used_again(
    request, connect, server
):
    model, sink, gate = request.getfixturevalue(server), Resting(), Gate()
    model.add(Reply(["one ", gate, "two"]), Reply("three"))
    models = connect(base_url=model.url)
    call = asyncio.create_task(models.complete(prompt(), sink))

    def after_a_beat(condition):
        if sink.wake:
            sink.wake()
        return condition()

    await until(lambda: after_a_beat(lambda: sink.text == "one "))
    gate.open()
    await until(lambda: after_a_beat(call.done))
    assert call.result().text == sink.text == "one two"
    assert (await models.complete(prompt(), Recorder())).text == "three"
    assert model.connections == 1
