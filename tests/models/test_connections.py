"""The HTTP exchange itself, against servers on loopback that write raw bytes."""

import asyncio
import re

import pytest

from sojourn_server import recorder
from sojourn_server.models import ModelError
from sojourn_server.models.connection import _CAN_REST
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


class Drowsy(Recorder):
    """A sink that has its reader rest after each piece, and wakes it in the loop's next pass."""

    def __init__(self):
        super().__init__()
        self.tasks = []

    def add(self, text, reasoning):
        super().add(text, reasoning)
        self.tasks.append(asyncio.current_task())

    def rest(self, wake):
        asyncio.get_running_loop().call_soon(wake)
        return True


async def in_step(sink, steps):
    """Lets the model go on each time that the sink has had a piece."""
    text = ""
    for piece, gate in steps:
        text += piece
        await until(lambda text=text: sink.text == text)
        gate.open()
    return text


@pytest.mark.parametrize("server", ["model", "secure"])
async def test_small_and_large_pieces_keep_their_order_while_the_reader_rests(
    request, connect, server
):
    model, sink = request.getfixturevalue(server), Drowsy()
    pieces = ["one ", "two ", "large " * 9000, "水 ", "fair " * 1000, "six ", "seven"]
    steps = [(piece, Gate()) for piece in pieces]
    model.add(Reply([part for step in steps for part in step]))
    call = asyncio.create_task(connect(base_url=model.url).complete(prompt(), sink))
    text = await in_step(sink, steps)
    assert (await call).text == sink.text == text
    # Small pieces wake no task, and large ones are read by one, which can give way to others.
    assert set(sink.tasks) == ({call, None} if _CAN_REST else {call})


@pytest.mark.parametrize(
    ("last", "reason"),
    [([b"data: {broken\n\n"], "PROVIDER_GARBLED"), ([], "PROVIDER_STALLED")],
    ids=["garbled", "silent"],
)
async def test_a_reply_fails_while_its_reader_rests(model, connect, last, reason):
    sink, steps = Drowsy(), [("one ", Gate()), ("two", Gate())]
    body = [part for piece, gate in steps for part in (*sse(chunk(content=piece)), gate)]
    model.add(Reply(raw=[*body, *last, Gate()]))
    models = connect(retries=0, idle_timeout=60 if last else 2)
    call = asyncio.create_task(models.complete(prompt(), sink))
    await in_step(sink, steps)
    with pytest.raises(ModelError) as raised:
        await call
    assert raised.value.reason == reason


async def test_a_crash_in_a_resting_reader_would_be_put_down_to_its_session(model, connect):
    class Noting(Drowsy):
        def add(self, text, reasoning):
            super().add(text, reasoning)
            slots.add(recorder.HEADER.unpack_from(record.bytes)[1])

    record, slots, sink = recorder.Recorder(-1, 1), set(), Noting()
    steps = [(piece, Gate()) for piece in ("one ", "two ", "three")]
    model.add(Reply([part for step in steps for part in step]))
    slot = (stint := recorder.Stint(record, 7, "model")).slot
    await asyncio.gather(stint.run(connect().complete(prompt(), sink)), in_step(sink, steps))
    assert slots == {slot} and recorder.HEADER.unpack_from(record.bytes)[1] == 0
