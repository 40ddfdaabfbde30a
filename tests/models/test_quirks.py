"""The ways in which particular providers read and write their dialect."""

import json

import pytest

from sojourn import v1 as pb
from sojourn_server.core.context.prompt import Entry
from sojourn_server.testing import Call, Reply
from tests.models.support import WEATHER, Recorder, answered, calls_of, chunk, fragment, prompt, sse

A, B = '{"n": 1}', '{"n": 2}'


async def converse(models, turns):
    """Grows one history, so that its entries keep their encodings."""
    asked = prompt(tools=[WEATHER])
    for turn in range(turns):
        reply = await models.complete(asked, Recorder())
        asked.entries += map(Entry, [*answered(reply, f"call{turn}"), pb.Input(text="Go on")])
    return asked


async def test_deepseek_gets_reasoning_on_every_reply(model, connect):
    model.flavour = "deepseek"
    model.add(Reply("Hi", reasoning="One"), Reply(calls=[Call("weather")], reasoning="Two"))
    await converse(connect(), 4)
    assert [bool(request.refusal) for request in model.requests] == [
        False,
        False,
        True,
        False,
        False,
    ]
    said = [
        m["reasoning_content"]
        for m in model.requests[-1].body["messages"]
        if m["role"] == "assistant"
    ]
    assert said == ["One", "Two", " ", " "]


async def test_a_server_that_refuses_its_own_reasoning_does_so_once(model, connect):
    model.flavour = "groq"
    model.add(*[Reply("Hi", reasoning="Hm")] * 3)
    await converse(connect(), 3)
    assert [bool(request.refusal) for request in model.requests] == [False, True, False, False]


async def test_kimi_gets_its_own_ids_and_never_one_twice(model, connect):
    model.flavour = "kimi"
    model.add(Call("weather"), Call("weather"))
    asked = await converse(models := connect(), 3)
    ids = [message.call_id for message in model.requests[-1].messages if message.role == "tool"]
    assert ids == ["functions.weather:0", "functions.weather:1"]
    del asked.entries[:3]
    assert b"functions.weather:1" not in models.render(asked)
    asked.profile.model = "q:m"
    assert b"functions." not in models.render(asked)


async def test_gemini_gets_a_pdf_as_an_image(model, connect):
    model.flavour = "gemini"
    asked = prompt(
        pb.Input(attachments=[pb.Attachment(media_type="application/pdf", data=b"%PDF")])
    )
    await connect().complete(asked, Recorder())
    assert model.requests[-1].messages[0].media == ["application/pdf"]
    google = connect(base_url="https://generativelanguage.googleapis.com/v1beta/openai")
    assert b'"image_url"' in google.render(asked)


async def test_a_model_that_does_not_reason_refuses_include_once(model, connect):
    model.flavour = "no-reasoning"
    await converse(connect("openai-responses"), 2)
    assert ["include" in request.body for request in model.requests] == [True, False, False]


async def test_plain_reasoning_and_whole_summaries_go_back(ask, connect):
    async def returned(*events):
        reply = await ask(sse(*events, fragment("a", A), chunk("tool_calls")))
        return json.loads(connect().render(prompt("Hello", *answered(reply))))["messages"][2]

    assert (await returned(chunk(reasoning="My "), chunk(reasoning="plan")))[
        "reasoning"
    ] == "My plan"
    summary = {"type": "reasoning.summary", "index": 0}
    message = await returned(*(chunk(reasoning_details=[summary | {"summary": s}]) for s in "AB"))
    assert message["reasoning_details"] == [summary | {"summary": "AB"}]


@pytest.mark.parametrize(
    ("pieces", "calls"),
    [
        ([("a", A), ("a", B)], [("a", A), ("a", B)]),
        ([("a", A), ("b", A)], [("a", A), ("b", A)]),
        ([("a", A + B)], [("a", A), ("a", B)]),
        ([("a", A), ("a", A)], [("a", A)]),
        ([("a", "{}"), (None, A)], [("a", A)]),
        ([("a", A), (None, "{}")], [("a", A)]),
        ([("a", A[:2]), (None, A[:5]), (None, A)], [("a", A)]),
        ([("a", '{"n": '), (None, A), (None, "}")], [("a", '{"n": {"n": 1}}')]),
        ([("a", A + B[:3])], [("a", A + B[:3])]),
    ],
)
async def test_repeated_and_glued_arguments_are_told_apart(ask, pieces, calls):
    reply = await ask(sse(*(fragment(*piece, index=0, id="") for piece in pieces), chunk("stop")))
    assert [call[:2] for call in calls_of(reply)] == calls


async def test_a_reply_that_starts_again_counts_once(ask):
    def start(name):
        use = {"type": "tool_use", "name": name, "input": {"n": 1}}
        return {"type": "message_start", "message": {"id": name, "content": [use]}}

    reply = await ask(sse(start("a"), start("b"), {"type": "message_stop"}), "anthropic")
    assert calls_of(reply) == [("b", A, False)]


async def test_usage_is_found_under_x_groq_and_audio_is_input(ask):
    usage = {"prompt_tokens": 5, "completion_tokens": 1}
    reply = await ask(sse(chunk("stop") | {"x_groq": {"usage": usage}}))
    assert reply.usage == pb.Usage(input_tokens=5, output_tokens=1)
    usage |= {"prompt_tokens_details": {"audio_tokens": 100}, "total_tokens": 106}
    reply = await ask(sse(chunk("stop") | {"usage": usage}))
    assert reply.usage == pb.Usage(input_tokens=105, output_tokens=1)


LONG = "Hi" * 200_000
READ, THOUGHT = {"cached_tokens": 2, "cache_write_tokens": 3}, {"reasoning_tokens": 4}
WHOLE = {
    "openai-chat": {
        "choices": [
            {
                "message": {
                    "content": LONG,
                    "tool_calls": [{"function": {"name": "a", "arguments": A}}],
                },
                "finish_reason": "tool_calls",
            }
        ],
        "usage": {
            "prompt_tokens": 9,
            "completion_tokens": 7,
            "prompt_tokens_details": READ,
            "completion_tokens_details": THOUGHT,
        },
    },
    "openai-responses": {
        "status": "completed",
        "output": [
            {"type": "message", "content": [{"text": LONG}]},
            {"type": "function_call", "name": "a", "arguments": A},
        ],
        "usage": {
            "input_tokens": 9,
            "output_tokens": 7,
            "input_tokens_details": READ,
            "output_tokens_details": THOUGHT,
        },
    },
    "anthropic": {
        "stop_reason": "tool_use",
        "content": [
            {"type": "text", "text": LONG},
            {"type": "tool_use", "name": "a", "input": {"n": 1}},
        ],
        "usage": {
            "input_tokens": 4,
            "output_tokens": 7,
            "cache_read_input_tokens": 2,
            "cache_creation_input_tokens": 3,
            "output_tokens_details": {"thinking_tokens": 4},
        },
    },
}


async def test_a_plain_json_answer_is_read_with_its_usage_and_version(ask, api):
    reply = await ask([json.dumps(WHOLE[api] | {"model": "m-2026"}, indent=1).encode()], api)
    assert (reply.text, calls_of(reply), reply.model_version) == (LONG, [("a", A, False)], "m-2026")
    assert reply.usage == pb.Usage(
        input_tokens=9,
        output_tokens=7,
        cached_input_tokens=2,
        cache_write_tokens=3,
        reasoning_tokens=4,
    )
