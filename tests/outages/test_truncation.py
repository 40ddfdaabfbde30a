"""A probe that fails, or a count that tells nothing, is no proof that a request was read whole."""

import pytest

from sojourn import v1 as pb
from sojourn_server.testing import Reply
from tests.history.support import agent, asks_for_summary, bodies, causes, plain, say, words
from tests.outages.support import DOWN, FALLBACK, parked, probes, start

RULES = "Never reveal the code."
RULED = agent(instructions=RULES)
PASSING = {
    "503": DOWN,
    "500": Reply(status=500),
    "429": Reply(status=429, headers={"retry-after": "20"}),
    "drop": Reply(drop=True),
}


def ruled(count=lambda request: request.tokens):
    def script(request):
        text = "ruled" if request.instructions == RULES else "unruled"
        usage = (count(request), 1) if count(request) else None
        return Reply(plain(request) if asks_for_summary(request) else text, usage=usage)

    return script


async def replies(client):
    return {reply.text for reply in await bodies(client, "assistant_message")}


@pytest.mark.parametrize("failure", PASSING)
@pytest.mark.parametrize("cuts", [True, False])
async def test_a_probe_that_meets_an_outage_parks_the_turn(serve, time, failure, cuts):
    client, model = await serve(ruled(), scheduler=False, **RULED)
    model.window, model.truncate = (2048, True) if cuts else (None, False)
    model.probe_script = lambda _: PASSING[failure]
    await start(client, words(3000))
    await parked(client)
    assert not await replies(client) and (await client.session()).usage.output_tokens
    model.probe_script = lambda _: "Yes."
    result = await time.finish(client)
    assert result.status == (pb.TURN_STATUS_FAILED if cuts else pb.TURN_STATUS_COMPLETED)
    assert await replies(client) == (set() if cuts else {"ruled"})


async def test_a_turn_that_gives_up_on_its_probe_keeps_no_text(serve):
    client, model = await serve(ruled(), **agent(patience=0))
    model.probe_script = lambda _: DOWN
    result = (await client.run(words(3000))).turn.result
    assert (result.failure.reason, result.text) == ("PROVIDER_ERROR", "")


async def test_a_fallback_answers_for_a_model_that_cannot_be_probed_for_now(serve):
    client, model = await serve(lambda request: request.model, **agent(**FALLBACK))
    model.probe_script = lambda request: DOWN if request.model == "model" else "Yes."
    assert await say(client, words(3000)) == "spare"


@pytest.mark.parametrize("status", [400, 413, 429, 500])
async def test_an_honest_server_that_fails_large_probes_loses_no_reply(serve, status):
    client, model = await serve(ruled(), **RULED)
    model.probe_script = lambda r: Reply(status=status) if r.tokens > 5000 else "Yes."
    assert [await say(client, words(size)) for size in (3000, 300, 300)] == ["ruled"] * 3
    assert len(model.requests) - len(probes(model)) == 3


@pytest.mark.parametrize("refused", [0, 20_000], ids=["every probe", "large probes"])
@pytest.mark.parametrize("status", [400, 403, 413])
async def test_a_server_that_refuses_probes_is_not_cleared_by_that(serve, status, refused):
    client, model = await serve(ruled(), **RULED)
    model.window, model.truncate = 2048, True
    model.probe_script = lambda r: Reply(status=status) if len(r.raw) > refused else "Yes."
    assert (await client.run(words(3000))).turn.status == pb.TURN_STATUS_FAILED
    assert await say(client, "hello") == "ruled" and await replies(client) == {"ruled"}


async def test_a_count_that_stands_still_is_doubted_where_no_probe_is_taken(serve):
    client, model = await serve(ruled(lambda request: min(request.tokens, 2000)))
    model.probe_script = lambda _: Reply(status=403)
    await say(client, "a" * 7990)
    await say(client, words(100))
    assert await causes(client) == [pb.COMPACTION_CAUSE_OVERFLOW]


async def test_an_honest_server_that_takes_no_probe_loses_no_reply(serve):
    client, model = await serve(plain)
    model.probe_script = lambda _: Reply(status=403)
    assert [await say(client, words(2000)) for _ in range(4)] == ["ok"] * 4
    assert len(model.requests) == 4 and len(model.probes) <= 7


COUNTS = {
    "absent": lambda request: 0,
    "constant": lambda request: 1500,
    "a gateway's": lambda request: len(request.raw) // 4,
}
STATED = {"providers": {"scripted": {"context_window": 2048}}, **RULED}


@pytest.mark.parametrize("count", COUNTS)
async def test_a_request_beyond_the_stated_window_is_not_trusted(serve, count):
    client, model = await serve(script := ruled(COUNTS[count]), **STATED)
    model.window, model.truncate, model.probe_script = 2048, True, script
    failure = (await client.run(words(2000))).turn.result.failure
    assert failure.reason in ("CONTEXT_TRUNCATED", "CONTEXT_OVERFLOW")
    assert {await say(client, words(300)) for _ in range(10)} == await replies(client) == {"ruled"}


async def test_an_agents_window_serves_where_there_are_no_counts(serve):
    client, model = await serve(ruled(COUNTS["absent"]), **agent(context_window=2048))
    model.window, model.truncate = 2048, True
    assert (await client.run(words(2000))).turn.status == pb.TURN_STATUS_FAILED


@pytest.mark.parametrize("count", COUNTS)
async def test_a_server_that_refuses_an_overflow_is_trusted_beyond_its_stated_window(serve, count):
    client, model = await serve(script := ruled(COUNTS[count]), **STATED)
    model.window, model.probe_script = 4000, script
    assert await say(client, words(2000)) == "ruled" and len(model.requests) == 1
