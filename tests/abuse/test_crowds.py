"""Many replies at once are read on the beat, and a long one takes little more than its text."""

import asyncio
import tracemalloc

import pytest

from sojourn import v1 as pb
from sojourn_server.engine import preview
from sojourn_server.engine.preview import CROWD, Crowd, Preview
from sojourn_server.memory import MIB, Pool
from sojourn_server.models.output import Output
from sojourn_server.pacer import Pacer
from sojourn_server.testing import Gate, Reply
from tests.abuse import test_admission
from tests.harness import send, until
from tests.models.support import chunk, sse

node = test_admission.node


@pytest.mark.parametrize("count", [CROWD - 1, 3 * CROWD])
async def test_each_word_of_a_crowds_replies_is_shown_while_the_model_is_silent(
    node, monkeypatch, count
):
    rests, rest = [], Preview.rest

    def noted(self, wake):
        rests.append(resting := rest(self, wake))
        return resting

    async def follow(name):
        watch = node.a.stub.WatchSession(
            pb.WatchSessionRequest(session_id=name), metadata=node.a.metadata
        )
        async for response in watch:
            shown[name] += "".join(update.delta.text for update in response.updates)
            if any(update.event.HasField("turn_finished") for update in response.updates):
                return

    monkeypatch.setattr(preview, "SLOW_AFTER", 0)
    monkeypatch.setattr(Preview, "rest", noted)
    words = [("é ", Gate()), ("水 ", Gate()), ("three ", Gate()), ("🙂", Gate())]
    await node.start(lambda _: Reply([part for pair in words for part in pair]))
    shown = dict.fromkeys((f"s{number}" for number in range(count)), "")
    for name in shown:
        await node.a.CreateSession(session_id=name)
        await node.a.submit(send("hi"), name)
    followers, text = asyncio.gather(*map(follow, shown)), ""
    for word, gate in words:
        text += word
        await until(lambda text=text: set(shown.values()) == {text})
        gate.open()
    assert any(rests) == (count >= CROWD)
    await followers
    assert set(shown.values()) == {text}


async def test_a_reply_survives_a_bad_end_that_comes_while_its_reader_rests(node, monkeypatch):
    def rest(self, wake):
        rests.append(wake)
        gate.open()
        return True

    rests, gate = [], Gate()
    monkeypatch.setattr(Preview, "rest", rest)
    body = [*sse(chunk(content="Hi")), gate, *sse(chunk("stop", content="!"), "[DONE]")]
    await node.start([Reply(raw=body, drop=True)])
    assert (await node.a.run("hi")).turn.result.text == "Hi!"
    assert rests and len(node.model.requests) == 1


async def test_a_long_reply_takes_a_few_bytes_for_each_character():
    claim = Pool(100 * MIB, lambda _: 0, shared=False).claim("a")
    output = Output(sink := Preview(1, 1, Crowd(), lambda: None, lambda: None, claim))
    tracemalloc.start()
    try:
        for number in range(20_000):
            output.text.append(f"{number % 1000:03} ")
            output.flush()
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 3 * 80_000
    whole = "".join(f"{number:03} " for number in range(1000)) * 20
    assert sink.text == output.finish(pb.FINISH_REASON_STOP).text == whole


async def test_a_beat_calls_each_once_and_in_order_but_none_that_was_forgotten():
    pacer, called = Pacer(0), []
    callbacks = [lambda number=number: called.append(number) for number in range(30)]
    for callback in (lambda: 1 / 0, *callbacks, *callbacks):
        pacer.soon(callback)
    pacer.forget(callbacks[0])
    await until(lambda: 29 in called)
    pacer.soon(callbacks[0])
    await until(lambda: 0 in called)
    assert called == [*range(1, 30), 0]
