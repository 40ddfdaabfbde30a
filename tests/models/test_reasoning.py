"""Reasoning goes back to the model that made it, and to no other."""

import json

import pytest

from sojourn import v1 as pb
from sojourn_server.models import ModelError
from sojourn_server.models.evidence import PROBE
from sojourn_server.testing import Call, Reply
from tests.models.support import WEATHER, Recorder, answered, chunk, fragment, prompt, sse

THOUGHTFUL = Reply("Checking.", reasoning="I should look.", calls=[Call("weather")])


async def replayed(models, api_field="messages"):
    """What goes back to the provider for its next reply."""
    reply = await models.complete(prompt(), Recorder())
    reply.reasoning = ""
    asked = prompt("Hello", *answered(reply), instructions="")
    return json.loads(models.render(asked))[api_field][1:]


@pytest.mark.parametrize(("asked", "seen"), [("p:m", "I should look."), ("p:n", ""), ("q:m", "")])
async def test_reasoning_returns_only_to_its_model(model, connect, api, asked, seen):
    model.add(THOUGHTFUL)
    models = connect(api)
    reply = await models.complete(prompt(tools=[WEATHER]), Recorder())
    reply.reasoning = ""
    assert b"Checking" not in reply.provider_state
    follow_up = prompt("Hello", *answered(reply), tools=[WEATHER])
    models.render(follow_up)
    follow_up.profile.model = asked
    await models.complete(follow_up, Recorder())
    assert [request.messages[1].reasoning for request in model.requests[1:]] == [seen]


async def test_thinking_bound_to_an_old_prefix_is_dropped_once_and_for_good(model, connect):
    model.add(THOUGHTFUL, THOUGHTFUL)
    history = ["Hello"]
    for step, instructions in enumerate(["Old.", "New.", "New."]):
        asked = prompt(*history, tools=[WEATHER], instructions=instructions)
        history += answered(await connect("anthropic").complete(asked, Recorder()), f"call{step}")
    assert [bool(request.refusal) for request in model.requests] == [False, True, False, False]
    replies = [message for message in model.requests[-1].messages if message.role == "assistant"]
    assert [message.reasoning for message in replies] == ["", "I should look."]


async def test_unreadable_encrypted_reasoning_is_dropped_once(model, connect):
    refusal = Reply(status=400, error={"error": {"code": "invalid_encrypted_content"}})
    model.add(THOUGHTFUL, refusal, refusal)
    models = connect("openai-responses")
    reply = await models.complete(prompt(), Recorder())
    with pytest.raises(ModelError, match="refused the request"):
        await models.complete(prompt("Hello", *answered(reply)), Recorder())
    _, first, second = (request for request in model.requests if request.text != PROBE)
    assert any("id" in item for item in first.body["input"])
    assert not any("id" in item for item in second.body["input"])


async def test_summaries_are_given_up_where_the_account_may_not_have_them(model, connect):
    model.add(Reply(status=400, error={"error": {"param": "reasoning.summary"}}))
    asked = prompt(profile={"reasoning_effort": "low"})
    await connect("openai-responses").complete(asked, Recorder())
    assert model.requests[1].body["reasoning"] == {"effort": "low"}


async def test_anthropic_blocks_keep_their_order(model, connect):
    blocks = [
        {"type": "thinking", "thinking": "", "signature": "s1"},
        {"type": "text", "text": "One 😀"},
        {"type": "redacted_thinking", "data": "opaque"},
        {"type": "text", "text": "Two"},
        {"type": "thinking", "thinking": "never signed"},
        {"type": "thinking", "thinking": "leads to nothing", "signature": "s2"},
    ]
    events = []
    for index, block in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events.append({"type": "content_block_stop", "index": index})
    model.add(Reply(raw=sse(*events, {"type": "message_stop"})))
    assert (await replayed(connect("anthropic")))[0]["content"] == blocks[:4]


async def test_responses_messages_keep_their_phase(model, connect):
    phases = ["commentary", "final_answer"]
    items = [{"type": "message", "id": "m", "phase": p, "content": [{"text": p}]} for p in phases]
    model.add(Reply(raw=sse({"type": "response.completed", "response": {"output": items}})))
    assert (await replayed(connect("openai-responses"), "input"))[:2] == [
        {"type": "message", "role": "assistant", "phase": p, "content": p} for p in phases
    ]


async def test_a_gemini_signature_stays_on_its_call(model, connect):
    extra = {"vertex": {"thought_signature": "sig"}}
    events = [fragment("a", "{}", id=""), fragment(extra_content=extra), fragment("b", "{}", id="")]
    model.add(Reply(raw=sse(*events, chunk("stop"))))
    calls = (await replayed(connect()))[0]["tool_calls"]
    assert [call.get("extra_content") for call in calls] == [extra, None]


async def test_openrouter_details_are_joined_and_shown_once(model, connect):
    text = {"type": "reasoning.text", "index": 0}
    sealed = {"type": "reasoning.encrypted", "data": "x", "id": "theirs"}
    events = sse(
        chunk(reasoning="A", reasoning_details=[text | {"text": "A", "signature": ""}]),
        chunk(reasoning_details=[text | {"text": "B"}]),
        chunk(reasoning_details=[text | {"signature": "sig"}, sealed]),
        fragment("a", index=0, id="theirs"),
        "[DONE]",
    )
    model.add(Reply(raw=events), Reply(raw=events))
    assert (await connect().complete(prompt(), Recorder())).reasoning == "AB"
    message = (await replayed(connect()))[0]
    assert message["reasoning_details"] == [
        text | {"text": "AB", "signature": "sig"},
        sealed | {"id": message["tool_calls"][0]["id"]},
    ]


async def test_mistral_thinking_returns_as_content_and_groq_reasoning_not_at_all(model, connect):
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]}
    for first in (chunk(content=[thinking]), chunk(reasoning="Hm") | {"x_groq": {"id": "r"}}):
        model.add(Reply(raw=sse(first, fragment("a"), "[DONE]")))
    assert (await replayed(connect()))[0]["content"] == [thinking]
    assert "Hm" not in str(await replayed(connect()))


@pytest.mark.parametrize(
    ("complaint", "field"),
    [
        ("The `reasoning_content` in the thinking mode must be passed back.", b"reasoning_content"),
        ("Function call is missing a thought_signature.", b"thought_signature"),
    ],
)
async def test_another_models_calls_get_the_reasoning_demanded(model, connect, complaint, field):
    model.add(Reply(status=400, error=complaint))
    foreign = pb.AssistantMessage(tool_calls=[pb.ToolCall(name="a")], model="q:other")
    models, asked = connect(), prompt("Hello", *answered(foreign))
    for _ in range(2):
        await models.complete(asked, Recorder())
    assert [field in request.raw for request in model.requests] == [False, True, True]
