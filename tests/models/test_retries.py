"""Retries, timeouts, fallbacks and the limits that sessions share."""

import asyncio
import time

import pytest

from sojourn_server.models import ModelError, Overflow, Rejected
from sojourn_server.models.evidence import PROBE
from sojourn_server.models.failures import ProviderError
from sojourn_server.testing import Gate, Reply
from tests.models.support import Recorder, prompt


def asked_of(model):
    return [request.model for request in model.requests if request.text != PROBE]


def many(models, count):
    calls = (models.complete(prompt(cache_key=str(key)), Recorder()) for key in range(count))
    return asyncio.gather(*calls, return_exceptions=True)


@pytest.mark.parametrize("status", [408, 409, 429, 500, 529])
async def test_a_passing_failure_is_retried(model, connect, status):
    model.add(Reply(status=status), "Hi")
    assert (await connect().complete(prompt(), sink := Recorder())).text == "Hi"
    assert sink.restarts == 0


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("drop", "PROVIDER_DROPPED"), ("garbage", "PROVIDER_GARBLED"), ("stall", "PROVIDER_STALLED")],
)
async def test_a_broken_stream_starts_again_until_retries_are_spent(
    model, connect, api, fault, reason
):
    broken = Reply("Half a", **{fault: True})
    model.add(broken, "Whole", broken, broken)
    models = connect(api, retries=1, idle_timeout=0.7 if fault == "stall" else 60)
    assert (await models.complete(prompt(), sink := Recorder())).text == "Whole"
    assert (sink.text, sink.restarts) == ("Whole", 1)
    with pytest.raises(ModelError) as caught:
        await models.complete(prompt(), sink := Recorder())
    assert (caught.value.reason, sink.text, len(asked_of(model))) == (reason, "Half a", 4)


async def test_the_provider_can_overrule_the_status(model, connect):
    model.add(Reply(status=400, headers={"x-should-retry": "true"}))
    model.add(Reply(status=500, headers={"x-should-retry": "false"}))
    (failure,) = await many(connect(), 1)
    assert (failure.reason, len(model.requests)) == ("PROVIDER_ERROR", 2)


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after-ms": "1500", "retry-after": "9"}, 1.5),
        ({"retry-after-ms": "nan", "retry-after": "0.5"}, 0.5),
        ({"retry-after": "Thu, 01 Jan 1998 00:00:00 GMT"}, 0),
        ({"retry-after": "-1"}, None),
        ({"retry-after": "inf"}, None),
        ({"retry-after": "soon"}, None),
    ],
)
def test_retry_after_is_read(headers, seconds):
    assert ProviderError("", 429, headers).retry_after == seconds


async def test_retry_after_holds_back_every_caller(model, connect):
    model.add(Reply(status=429, headers={"retry-after": "0.2"}))
    models, began = connect(retries=0), time.monotonic()
    await many(models, 1)
    await models.complete(prompt(), Recorder())
    assert time.monotonic() - began >= 0.2


async def test_a_long_retry_after_goes_back_to_every_caller_at_once(model, connect):
    model.add(Reply(status=429, headers={"retry-after": "Fri, 01 Jan 2100 00:00:00 GMT"}))
    models = connect()
    for failure in (*await many(models, 1), *await many(models, 1)):
        assert failure.reason == "PROVIDER_RATE_LIMITED"
        assert failure.outage and 86_000 < failure.retry_delay <= 86_400
    assert len(model.requests) == 1


async def test_an_outage_is_not_multiplied(model, connect):
    model.add(*[Reply(status=503)] * 800)
    failures = await many(connect(), 200)
    assert {failure.reason for failure in failures} == {"PROVIDER_ERROR"}
    assert 200 < len(model.requests) < 300


async def test_everyone_gets_through_after_a_storm(model, connect):
    gate = Gate()
    model.add(*[Reply(status=429, headers={"retry-after": "0.3"}, hold=gate)] * 100)
    replies = many(connect(retry_delay=0.5), 100)
    await model.request(99)
    gate.open()
    assert {reply.text for reply in await replies} == {"You said: Hello"}


async def test_requests_over_the_cap_wait_their_turn(model, connect):
    gate = Gate()
    model.add(*[Reply("Hi", hold=gate)] * 6)
    replies = many(connect(max_concurrent=2), 6)
    await model.request(1)
    gate.open()
    assert [reply.text for reply in await replies] == ["Hi"] * 6
    assert model.connections == 2


async def test_nothing_else_caps_connections(model, connect):
    gate = Gate()
    model.add(*[Reply("Hi", hold=gate)] * 150)
    replies = many(connect(), 150)
    await model.request(149)
    gate.open()
    assert {reply.text for reply in await replies} == {"Hi"}


async def test_the_overall_timeout_ends_a_call(model, connect):
    model.add(Reply("Hi", stall=True))
    (failure,) = await many(connect(timeout=1), 1)
    assert failure.reason == "PROVIDER_TIMEOUT"
    await (await model.request(0)).aborted


@pytest.mark.parametrize("when", ["before the head", "mid-stream"])
async def test_cancel_closes_the_request_and_frees_its_slot(model, connect, api, when):
    gate = Gate()
    model.add(Reply(["Once ", gate]) if when == "mid-stream" else Reply(hold=gate))
    models = connect(api, max_concurrent=1)
    call = asyncio.create_task(models.complete(prompt(), Recorder()))
    await gate.reached
    call.cancel()
    await gate.aborted
    with pytest.raises(asyncio.CancelledError):
        await call
    assert (await models.complete(prompt(), Recorder())).text == "You said: Hello"


async def test_a_fallback_answers_under_its_own_name(model, connect):
    model.add(Reply("Half", drop=True), Reply(status=404), "Whole")
    asked = prompt(fallback_models=["p:m", "gone:x", "p:other", "q:spare"])
    reply = await connect(retries=0).complete(asked, sink := Recorder())
    assert (reply.model, reply.text, sink.text) == ("q:spare", "Whole", "Whole")
    assert asked_of(model) == ["m", "other", "spare"]


async def test_a_fallbacks_refusal_does_not_blame_the_content(model, connect):
    model.add(Reply(status=503), Reply(status=400))
    with pytest.raises(ModelError, match=r"p:m: .* Then the fallback q:m: ") as caught:
        await connect(retries=0).complete(prompt(fallback_models=["q:m"]), Recorder())
    assert caught.value.reason == "PROVIDER_ERROR" and not isinstance(caught.value, Rejected)


async def test_overflow_goes_to_the_caller_and_not_to_a_fallback(model, connect, api):
    model.window = 100
    with pytest.raises(Overflow):
        await connect(api).complete(prompt("word " * 100, fallback_models=["q:m"]), Recorder())
    assert len(model.requests) == 1
