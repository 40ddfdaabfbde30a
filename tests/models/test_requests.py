"""What is sent for a prompt."""

import json

import pytest

from sojourn import v1 as pb
from sojourn_server.core.context.prompt import Entry
from sojourn_server.testing import Call, Reply
from tests.models.support import PNG, WEATHER, Recorder, answered, prompt

OPEN = {"type": "object", "properties": {"n": {"type": "integer"}}}
CLOSED = OPEN | {"required": ["n"], "additionalProperties": False}


@pytest.fixture
def send(model, connect):
    async def run(asked, api="openai-chat", **settings):
        models = connect(api, **settings)
        await models.complete(asked, Recorder())
        assert model.requests[-1].raw == models.render(asked)
        return model.requests[-1]

    return run


def calling(*names):
    return answered(pb.AssistantMessage(tool_calls=[pb.ToolCall(name=name) for name in names]))


async def test_a_plain_request_holds_nothing_that_was_not_configured(send):
    assert (await send(prompt("Hi", model="p:llama:8b"))).body == {
        "model": "llama:8b",
        "stream": True,
        "stream_options": {"include_usage": True},
        "messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}],
    }


@pytest.mark.parametrize(
    ("api", "expected"),
    [
        ("openai-chat", {"top_k": 3, "max_tokens": 50, "reasoning_effort": "low"}),
        (
            "openai-responses",
            {"max_output_tokens": 50, "reasoning": {"effort": "low", "summary": "auto"}},
        ),
        ("anthropic", {"top_k": 3, "max_tokens": 50, "output_config": {"effort": "low"}}),
    ],
)
async def test_the_profile_is_sent_under_the_dialects_names(send, api, expected):
    profile = {"temperature": 0, "top_p": 0.5, "top_k": 3, "max_output_tokens": 50}
    request = await send(prompt(profile=profile | {"reasoning_effort": "low"}), api)
    assert request.body.items() >= (expected | {"temperature": 0, "top_p": 0.5}).items()


async def test_a_number_for_effort_is_an_anthropic_thinking_budget(send):
    request = await send(prompt(profile={"reasoning_effort": "40000"}), "anthropic")
    assert request.body["thinking"] == {"type": "enabled", "budget_tokens": 40000}


async def test_a_providers_settings_shape_the_request(send):
    request = await send(
        prompt(profile={"max_output_tokens": 5}),
        max_tokens_field="max_completion_tokens",
        stream_options=False,
        extra_body={"seed": 1},
        headers={"X-Team": "blue"},
    )
    assert request.body.keys() == {"model", "stream", "messages", "max_completion_tokens", "seed"}
    assert request.headers["x-team"] == "blue"


@pytest.mark.parametrize(
    ("choice", "sent"),
    [("auto", ""), ("none", "none"), ("required", "required"), ("weather",) * 2, ("gone", "")],
)
async def test_tool_choice(send, api, choice, sent):
    request = await send(prompt(tools=[WEATHER], profile={"tool_choice": choice}), api)
    assert request.tool_choice == sent
    assert request.tools == {"weather": json.loads(WEATHER.parameters_json)}


@pytest.mark.parametrize(
    "schema",
    [{"anyOf": [OPEN, {"required": ["m"]}]}, {"$ref": "#/$defs/A", "$defs": {"A": OPEN}}],
)
async def test_a_tools_schema_gets_a_plain_object_for_a_root(send, api, schema):
    tool = pb.ToolDefinition(name="a", parameters_json=json.dumps(schema))
    assert (await send(prompt(tools=[tool]), api)).tools["a"].items() >= OPEN.items()


async def test_attachments_go_as_media_text_or_a_note(send, api):
    files = {
        "IMAGE/JPG": PNG,
        "application/pdf": b"%PDF",
        "text/csv; charset=utf-8": "\ufeffa,é".encode(),
        "text/plain": "wide".encode("utf-16"),
        "audio/wav": b"RIFF\0",
    }
    attachments = [pb.Attachment(media_type=kind, data=data) for kind, data in files.items()]
    (message,) = (await send(prompt(pb.Input(attachments=attachments)), api)).messages
    assert message.media == ["image/png", "application/pdf"]
    assert message.text == (
        "[Attached file (text/csv, 7 bytes)]\na,é\n\n[Attached file (text/plain, 10 bytes)]\nwide"
        "\n\n[Attached file (audio/wav, 5 bytes), which cannot be shown to you:"
        " it is not PNG, JPEG, GIF, WebP or PDF, nor text in UTF-8 or a stated charset]"
    )


async def test_a_result_shows_its_images_but_not_the_whole_of_its_text(send, api):
    reply, result = calling("camera")
    result.attachments.add(media_type="image/png", data=PNG)
    result.attachments.add(media_type="text/plain", data=b"the whole of it")
    request = await send(prompt("Look", reply, result), api)
    assert request.messages[-1].media == ["image/png"]
    assert b"the whole of it" not in request.raw


async def test_results_follow_the_order_of_their_calls(send, api):
    reply, *results = calling("a", "b", "c")
    request = await send(prompt("Go", reply, *reversed(results), "Stop", "Now"), api)
    assert [result.tool for result in request.results] == ["a", "b", "c"]
    assert request.text == "Stop\n\nNow"


async def test_anthropic_is_told_which_results_are_errors(send):
    reply, good, bad = calling("a", "b")
    bad.outcome = pb.TOOL_OUTCOME_DENIED
    blocks = (await send(prompt("Go", reply, good, bad), "anthropic")).body["messages"][-1]
    assert [block["is_error"] for block in blocks["content"]] == [False, True]


async def test_a_failure_without_words_does_not_read_like_a_success(send, api):
    reply, good, bad = calling("a", "b")
    good.content, bad.content, bad.outcome = "", "", pb.TOOL_OUTCOME_FAILED
    sent = (await send(prompt("Go", reply, good, bad), api)).raw
    assert (sent.count(b"(no text)"), sent.count(b"the call failed")) == (1, 1)


async def test_an_entry_is_encoded_once_and_again_when_its_neighbours_change(connect, api):
    models, asked = connect(api), prompt("One", "Two", "Three", pb.AssistantMessage(text="Hm"))
    models.render(asked)
    caches = [entry.cache for entry in asked.entries]
    asked.entries.append(Entry(pb.Input(text="Four")))
    models.render(asked)
    assert all(entry.cache is cache for entry, cache in zip(asked.entries, caches, strict=False))
    asked.entries[1] = Entry(pb.Input(text="Deux"))
    assert rb"One\n\nDeux" in models.render(asked) or b'"Deux"' in models.render(asked)
    assert b"Two" not in models.render(asked)


async def test_prompt_caching_is_asked_for(send):
    body = (await send(prompt(), "anthropic")).body
    assert body["cache_control"] == body["system"][0]["cache_control"] == {"type": "ephemeral"}
    requests = [await send(prompt(cache_key=key * 99), "openai-responses") for key in "aab"]
    first, second, other = (request.body["prompt_cache_key"] for request in requests)
    assert first == second != other


async def test_an_output_schema_is_sent_where_it_can_be_enforced(send, api):
    async def sent(schema):
        return (await send(prompt(output_schema_json=json.dumps(schema)), api)).output_schema

    assert await sent(CLOSED) == CLOSED
    assert (await sent(OPEN)).items() >= OPEN.items()
    assert (await sent({"type": "array"}) is None) == (api != "anthropic")
    assert (await sent({"type": "object"}) is None) == (api == "anthropic")


async def test_a_chat_grammar_does_not_lock_out_the_tools(send):
    asked = prompt(tools=[WEATHER], output_schema_json=json.dumps(CLOSED))
    assert (await send(asked)).output_schema is None
    request = await send(asked, schema_with_tools=True)
    assert request.body["response_format"]["json_schema"]["strict"]


async def test_a_refused_schema_is_left_out_from_then_on(model, connect, api):
    model.add(Reply(status=422, error="Extra inputs are not permitted"), "{}", Call("a"))
    models, asked = connect(api, retries=0), prompt(output_schema_json=json.dumps(CLOSED))
    assert (await models.complete(asked, Recorder())).text == "{}"
    await models.complete(asked, Recorder())
    assert [request.output_schema for request in model.requests] == [CLOSED, None, None]
