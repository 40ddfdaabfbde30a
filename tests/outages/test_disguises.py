"""What looks like an outage costs no context, unless evidence shows it to be a refusal."""

import pytest

from sojourn_server.testing import Reply
from tests.history.support import (
    agent,
    asks_for_summary,
    bodies,
    say,
    seen,
    words,
)
from tests.models.support import chunk, sse
from tests.outages.support import (
    FALLBACK,
    Provider,
    poisoned,
    start,
    untouched,
)


@pytest.mark.parametrize("error", ["Zu viele Token pro Minute", "Rate limit reached for TPM"])
async def test_an_allowance_that_stays_tight_costs_no_message(serve, time, error):
    client, model = await serve(
        provider := Provider(hits=lambda r: r.tokens > 100), scheduler=False
    )
    for text in ("first", "second"):
        await say(client, f"{text} {words(200)}")
    provider.fault = Reply(status=429, error=error)
    await start(client, f"third {words(200)}")
    for _ in range(6):
        await time.repark(client, 30)
    provider.fault = None
    assert (await time.finish(client)).text == "ok" and await untouched(client)
    assert all(text in seen(model.requests[-1]) for text in ("first", "second", "third"))


@pytest.mark.parametrize("status", [400, 429, 500])
async def test_an_answered_message_is_never_withdrawn_for_its_size(serve, time, status):
    provider = Provider(hits=lambda r: r.tokens > 500 and not asks_for_summary(r))
    client, _ = await serve(provider, scheduler=False)
    await say(client, words(1000))
    await say(client, "two")
    provider.fault = Reply(status=status, error="Nein")
    assert (await time.run(client, "three")).text == "ok"
    assert await bodies(client, "context_compacted")
    assert not await bodies(client, "content_withdrawn")


@pytest.mark.parametrize(
    "fault",
    [
        Reply(status=500, error="upstream timed out"),
        Reply(raw=sse(chunk(content="Once"), {"error": {"message": "worker crashed"}})),
        Reply(raw=sse(chunk(content="Once"), {"error": {"type": "invalid_request_error"}})),
    ],
    ids=["timeout", "crash", "rejection"],
)
async def test_a_long_reply_that_breaks_is_not_blamed_on_the_conversation(serve, time, fault):
    provider = Provider(fault, lambda r: r.text == "Tell all." and r.body.get("max_tokens") != 16)
    client, _ = await serve(provider, scheduler=False, **agent(**FALLBACK))
    await say(client, "one")
    assert (await time.run(client, "Tell all.")).text == "ok" and await untouched(client)
    assert (await bodies(client, "assistant_message"))[-1].model == "scripted:spare"


async def test_a_spent_allowance_of_tokens_is_not_taken_for_an_overflow(serve, time):
    fault = Reply(status=429, error="Rate limit exceeded")
    client, _ = await serve(provider := Provider(hits=lambda r: r.tokens > 100), scheduler=False)
    await say(client, words(200))
    provider.fault = fault
    await start(client)
    for _ in range(3):
        await time.repark(client, 15)
    provider.fault = None
    assert (await time.finish(client)).text == "ok" and await untouched(client)


@pytest.mark.parametrize("fault", [Reply(status=502), Reply(drop=True)], ids=["502", "dropped"])
async def test_a_message_that_always_breaks_a_gateway_is_withdrawn_in_the_end(serve, time, fault):
    client, model = await serve(Provider(fault, poisoned), scheduler=False)
    await say(client, "one")
    assert (await time.run(client, "POISON")).failure.reason == "REQUEST_REJECTED"
    await say(client, "two")
    assert seen(model.requests[-1]) == "one\nok\ntwo"


async def test_content_that_is_refused_inside_a_stream_is_withdrawn(serve):
    fault = Reply(raw=sse({"error": {"code": "image_parse_error", "message": "Stopped."}}))
    client, model = await serve(Provider(fault, poisoned), **agent(**FALLBACK))
    await say(client, "one")
    assert (await client.run("POISON")).turn.result.failure.reason == "REQUEST_REJECTED"
    await say(client, "two")
    assert seen(model.requests[-1]) == "one\nok\ntwo"


async def test_an_overload_that_spares_small_requests_costs_no_context(serve, time):
    fault = Reply(raw=sse({"error": {"type": "overloaded_error", "message": "Overloaded"}}))
    client, _ = await serve(Provider(fault, lambda request: request.tokens > 100), scheduler=False)
    assert (await time.run(client, words(200))).failure.reason == "PROVIDER_ERROR"
    assert await untouched(client)
