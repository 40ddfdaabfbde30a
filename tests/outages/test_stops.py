"""A safety stop takes out what it was for and no more, and the next message works."""

import pytest

from sojourn_server.models.evidence import MAX_PROBES, PROBE
from sojourn_server.testing import Call, Reply
from tests.history.support import (
    APIS,
    asks_for_summary,
    bodies,
    lookup,
    order,
    plain,
    say,
    seen,
    with_tools,
    words,
)
from tests.outages.support import DOWN, FALLBACK, Provider, poisoned

FILTERED = {"error": {"code": "content_filter", "message": "Stopped."}}
STOPS = {"reply": Reply("I cannot", finish="refused"), "error": Reply(status=400, error=FILTERED)}
each_stop = pytest.mark.parametrize("stop", STOPS.values(), ids=STOPS)


def echo(text: str) -> str:
    """Gives a text back in capitals."""
    return text.upper()


def fetching(*texts):
    return Reply(calls=[Call("echo", {"text": text}) for text in texts])


def is_probe(request):
    return request.text.endswith(PROBE)


def results(request):
    return [message.text for message in request.messages if message.role == "tool"]


def kept(request):
    return [text for text in results(request) if "left out" not in text]


async def stopped(client, text="go"):
    assert (await client.run(text)).turn.result.failure.reason == "REFUSED"


@each_stop
@pytest.mark.parametrize("api", APIS)
async def test_of_parallel_results_only_those_at_fault_go(serve, stop, api):
    client, model = await serve(Provider(stop, poisoned), api=api, **with_tools(echo, **FALLBACK))
    model.add(fetching("a", "poison", "b", "c", "more poison"))
    await stopped(client)
    assert all(map(is_probe, model.requests[2:]))
    assert await say(client, "next") == "ok"
    assert kept(model.requests[-1]) == ["A", "B", "C"] and "go" in seen(model.requests[-1])
    assert {request.model for request in model.requests} == {"model"}


@each_stop
async def test_of_results_that_are_stopped_only_together_the_newest_goes(serve, stop):
    provider = Provider(stop, lambda request: {"NITRO", "GLYCERINE"} <= set(results(request)))
    client, model = await serve(provider, **with_tools(echo))
    model.add(fetching("nitro", "a", "b", "glycerine"))
    await stopped(client)
    await say(client, "next")
    assert kept(model.requests[-1]) == ["NITRO", "A", "B"]


@each_stop
async def test_a_filter_of_replies_costs_no_result(serve, stop):
    provider = Provider(stop, lambda request: request.messages[-1].role == "tool")
    client, model = await serve(provider, **with_tools(echo))
    model.add(fetching("a"))
    await stopped(client)
    assert len(model.requests) == 3
    await say(client, "next")
    assert seen(model.requests[-1]).startswith("go") and kept(model.requests[-1]) == ["A"]
    assert "I cannot" not in seen(model.requests[-1])


async def test_a_listed_refusal_uses_up_no_later_reply(serve):
    client, model = await serve([Call("lookup"), STOPS["reply"], "Fine."], **with_tools(lookup))
    await stopped(client)
    assert await say(client, "next") == "Fine." and kept(model.requests[-1]) == ["found"]


@each_stop
async def test_a_search_that_meets_an_outage_is_made_up_for_by_the_next_turn(serve, stop):
    def script(request):
        if down and is_probe(request):
            return DOWN
        return Reply("ok", usage=(10, 1)) if not poisoned(request) else stop

    down = True
    client, model = await serve(script, providers={"scripted": {"retries": 0}}, **with_tools(echo))
    model.add(fetching("a", "poison"))
    await stopped(client)
    down = False
    assert await say(client, "next") == "ok"
    assert kept(model.requests[-1]) == ["A"] and model.requests[-1].text == "next"


@each_stop
async def test_a_second_bad_message_costs_no_result_that_was_spared(serve, stop):
    client, model = await serve(Provider(stop, poisoned), **with_tools(echo))
    model.add(fetching("a", "poison"))
    await stopped(client)
    await stopped(client, "POISON")
    await say(client, "next")
    assert kept(model.requests[-1]) == ["A"]


@each_stop
async def test_a_stop_that_no_probe_repeats_cannot_hold_a_session_for_good(serve, stop):
    provider = Provider(stop, lambda request: poisoned(request) and not is_probe(request))
    client, model = await serve(provider, **with_tools(echo))
    model.add(fetching("poison"))
    await stopped(client)
    await stopped(client, "again")
    assert await say(client, "next") == "ok"


@each_stop
async def test_a_second_stop_in_a_row_finds_its_cause_in_the_history(serve, stop):
    client, model = await serve(provider := Provider(hits=poisoned))
    for text in ("one", "POISON", "three"):
        await say(client, text)
    provider.fault = stop
    await stopped(client, "four")
    assert await say(client, "five") == "ok"
    assert all(text in seen(model.requests[-1]) for text in ("one", "three", "five"))
    assert [reply.text for reply in await bodies(client, "assistant_message")].count("I cannot") < 2


@each_stop
async def test_a_stopped_summary_takes_no_message_with_it(serve, stop):
    provider = Provider(stop, poisoned, lambda r: "POISON" if asks_for_summary(r) else plain(r))
    client, model = await serve(provider)
    for text in (words(400), "two"):
        await say(client, text)
    assert (await order(client, compact={})).HasField("context_compacted")
    await stopped(client, "three")
    await say(client, "four")
    assert "three" in seen(model.requests[-1])


async def test_a_model_that_stops_everything_costs_no_result(serve):
    client, model = await serve(provider := Provider(STOPS["error"]), **with_tools(echo))
    model.add(fetching("a", "b"))
    await stopped(client)
    provider.fault = None
    await say(client, "next")
    assert kept(model.requests[-1]) == ["A", "B"]


async def test_the_search_is_bounded_and_the_next_message_still_works(serve):
    client, model = await serve(Provider(STOPS["error"], poisoned), **with_tools(echo))
    model.add(fetching(*(f"poison {n}" if n % 2 else f"fine {n}" for n in range(60))))
    await stopped(client)
    assert sum(map(is_probe, model.requests)) == MAX_PROBES
    await say(client, "next")
    assert "FINE 0" in kept(model.requests[-1])
