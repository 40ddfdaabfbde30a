"""Changing the model, the provider or the whole spec half-way."""

import itertools

import pytest

from sojourn import v1 as pb
from sojourn_server.testing import Call, Gate, Reply
from tests.harness import command, reason, refusal, send
from tests.history.support import (
    APIS,
    agent,
    approve,
    bodies,
    lookup,
    order,
    plain,
    say,
    settled,
    show,
    with_tools,
    words,
)

PROVIDERS = ["scripted", "openai", "anthropic"]  # in the order of APIS


async def update(client, **spec):
    return await client.submit(command(update_agent={"agent": spec}))


def reasoning_in(request):
    return sum(bool(message.reasoning) for message in request.messages)


async def test_a_session_moves_between_every_two_dialects_with_its_calls_and_files(serve):
    client, model = await serve(plain, **with_tools(lookup, providers=PROVIDERS))
    await show(client)
    await show(client, b"%PDF-1.4", "application/pdf")
    for turn, index in enumerate((0, 1, 2, 0, 2, 1, 0)):
        await update(client, profile={"model": f"{PROVIDERS[index]}:model"})
        await say(client, "use lookup lookup")
        request = model.requests[-1]
        assert request.api == APIS[index]
        assert [m.text for m in request.messages if m.role == "tool"] == ["found"] * 2 * (turn + 1)
        assert [*itertools.chain(*(m.media for m in request.messages))] == [
            "image/png",
            "application/pdf",
        ]
    assert not any(request.refusal for request in model.requests)


@pytest.mark.parametrize("api", ["openai-responses", "anthropic"])
async def test_signed_reasoning_goes_back_only_to_the_model_that_made_it(serve, api):
    client, model = await serve(plain, api=api, **with_tools(lookup))
    await say(client, "use lookup")
    assert reasoning_in(model.requests[-1]) == 1
    await say(client, "and you?", options={"profile": {"model": "scripted:other"}})
    assert reasoning_in(model.requests[-1]) == 0
    await say(client, "back again")
    assert (model.requests[-1].model, reasoning_in(model.requests[-1])) == ("model", 1)


@pytest.mark.parametrize(("before", "after"), list(itertools.permutations(PROVIDERS, 2)))
async def test_the_provider_can_change_between_a_call_and_its_result(serve, before, after):
    config = with_tools(lookup, review="always", providers=PROVIDERS, model=f"{before}:model")
    client, model = await serve(plain, **config)
    await client.run("use lookup")
    await update(client, profile={"model": f"{after}:model"})
    assert (await approve(client)).turn_finished.result.text == "ok"
    assert model.requests[-1].api == APIS[PROVIDERS.index(after)]
    assert model.requests[-1].results[0].text == "found"


def primary_is_down(request):
    return Reply(status=503) if request.model == "primary" else plain(request)


FALLING_BACK = {"model": "anthropic:primary", "fallback_models": ["openai:spare"]}


async def test_a_fallback_answers_calls_tools_and_summarises_while_the_model_is_down(serve):
    client, _ = await serve(primary_is_down, **with_tools(lookup, **FALLING_BACK))
    await say(client, "use lookup")
    assert {r.model for r in await bodies(client, "assistant_message")} == {"openai:spare"}
    assert (await order(client, compact={})).HasField("context_compacted")
    assert (await client.session()).agent.profile.model == "anthropic:primary"


async def test_a_fallback_with_too_small_a_window_fails_the_turn_and_costs_no_history(serve):
    def script(request):
        if request.model == "spare" and request.tokens > 2000:
            return Reply(status=400, error="Your input exceeds the context window of this model.")
        return primary_is_down(request)

    client, model = await serve(script, **agent(**FALLING_BACK, patience=0))
    model.add("ok")
    await say(client, words(2000))
    message = (await client.run("during the outage")).turn.result.failure.message
    assert "HTTP 503" in message and "context window" in message
    model.add("ok")
    await say(client, "after it")
    assert model.requests[-1].messages[0].text == words(2000)


async def test_an_update_changes_only_what_it_names_from_the_next_model_call(serve):
    config = with_tools(lookup, instructions="Old.", temperature=0.5)
    client, model = await serve(plain, **config)
    await client.CreateSession(session_id="s")
    model.add(Reply(calls=[Call("lookup")], hold=(gate := Gate())))
    await client.submit(send("hello"))
    await gate.reached
    await update(client, instructions="New.")
    gate.open()
    await settled(client)
    assert [request.instructions for request in model.requests] == ["Old.", "New."]
    assert (model.requests[1].body["temperature"], [*model.requests[1].tools]) == (
        0.5,
        ["lookup", "read_result"],
    )

    await update(client, name="default")
    assert (await client.session()).agent.instructions == "Old."


@pytest.mark.parametrize("api", APIS)
async def test_a_history_of_calls_outlives_the_removal_of_their_tool(serve, api):
    client, model = await serve(plain, api=api, **with_tools(lookup, review="always"))
    await client.run("use lookup")
    await update(client, tools={})
    assert not (await settled(client)).waits
    (finished,) = await bodies(client, "tool_finished")
    assert finished.result.outcome == pb.TOOL_OUTCOME_SKIPPED
    await say(client, "hello")
    assert model.requests[-1].tools == {}


@pytest.mark.parametrize(
    "spec",
    [
        {"tools": {"names": ["x"]}},
        {"profile": {"model": "demo:echo"}},
        {"limits": {"max_steps": 6}},
    ],
)
async def test_an_update_grants_nothing_beyond_the_config(serve, spec):
    client, _ = await serve(plain, **agent(max_steps=5))
    await client.CreateSession(session_id="s")
    assert reason(await refusal(update(client, **spec))) == "NOT_ALLOWED"
