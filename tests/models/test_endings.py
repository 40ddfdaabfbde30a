"""Only an ending that is known to mean success passes for one."""

import pytest

from sojourn import v1 as pb
from sojourn_server.models import ModelError, Overflow
from tests.models.support import WEATHER, calls_of, chunk, fragment, sse


def ended(api, reason):
    if api == "openai-chat":
        return sse(chunk(content="The dose is 2"), chunk(reason), "[DONE]")
    if api == "anthropic":
        block = {
            "type": "content_block_start",
            "content_block": {"type": "text", "text": "The dose is 2"},
        }
        return sse(
            block,
            {"type": "message_delta", "delta": {"stop_reason": reason}},
            {"type": "message_stop"},
        )
    text = {"type": "response.output_text.delta", "delta": "The dose is 2"}
    return sse(
        text,
        {"type": "response.incomplete", "response": {"incomplete_details": {"reason": reason}}},
    )


def native(reason):
    return {"choices": [{"finish_reason": "tool_calls", "native_finish_reason": reason}]}


@pytest.mark.parametrize(
    "reason", ["abort", "function_call_filter: MALFORMED_FUNCTION_CALL", "neu"]
)
async def test_an_unknown_ending_fails_and_is_named(ask, api, reason):
    with pytest.raises(ModelError, match=reason) as caught:
        await ask(ended(api, reason), api)
    assert caught.value.reason == "UNFINISHED_REPLY"


@pytest.mark.parametrize("reason", ["LENGTH", "MAX_TOKENS", "max_output_tokens"])
async def test_a_limit_cuts_the_reply(ask, api, reason):
    assert (await ask(ended(api, reason), api)).finish_reason == pb.FINISH_REASON_LENGTH


@pytest.mark.parametrize("reason", ["SAFETY", "sensitive", "content_filter: PROHIBITED_CONTENT"])
async def test_a_filter_refuses_the_reply(ask, api, reason):
    reply = await ask(ended(api, reason), api)
    assert (reply.finish_reason, reply.refusal) == (pb.FINISH_REASON_REFUSED, reason)


async def test_a_refusal_keeps_the_providers_words(ask):
    delta = {"stop_reason": "refusal", "stop_details": {"category": "cyber", "explanation": "No."}}
    events = sse({"type": "message_delta", "delta": delta}, {"type": "message_stop"})
    assert (await ask(events, "anthropic")).refusal == "cyber: No."
    assert (
        await ask(sse(chunk(refusal="I "), chunk("STOP", refusal="won't.")))
    ).refusal == "I won't."


@pytest.mark.parametrize("arguments", ["", "{}", '{"city'])
async def test_a_native_limit_keeps_a_call_from_running(ask, arguments):
    reply = await ask(sse(fragment("a", arguments), native("MAX_TOKENS")))
    assert calls_of(reply) == [("a", arguments, True)]


async def test_only_known_bad_native_words_overrule_a_success(ask):
    assert calls_of(await ask(sse(fragment("a"), native("fertig")))) == [("a", "{}", False)]
    assert not (await ask(sse(fragment("a"), native("RECITATION")))).tool_calls
    with pytest.raises(ModelError, match="MALFORMED"):
        await ask(sse(fragment("a"), native("MALFORMED_FUNCTION_CALL")))


async def test_a_call_that_nothing_vouches_for_gets_no_empty_arguments(ask):
    tools = [WEATHER, pb.ToolDefinition(name="now", parameters_json='{"properties": {}}')]
    assert calls_of(await ask(sse(fragment("weather"), "[DONE]"), tools=tools)) == [
        ("weather", "", True)
    ]
    assert calls_of(await ask(sse(fragment("now"), "[DONE]"), tools=tools)) == [
        ("now", "{}", False)
    ]


async def test_an_error_after_the_limit_leaves_a_cut_reply(ask):
    error = {"error": {"code": 400}, "usage": {"prompt_tokens": 5, "completion_tokens": 2}}
    reply = await ask(sse(chunk("length", content="Once"), error))
    assert (reply.text, reply.finish_reason) == ("Once", pb.FINISH_REASON_LENGTH)
    assert reply.usage.output_tokens == 2


async def test_a_full_window_is_a_cut_or_with_no_reply_an_overflow(ask):
    full = "model_context_window_exceeded"
    assert (await ask(ended("openai-chat", full))).finish_reason == pb.FINISH_REASON_LENGTH
    with pytest.raises(Overflow):
        await ask(sse(chunk(full)))


async def test_an_error_line_is_an_error(ask):
    with pytest.raises(ModelError, match="failed to decode"):
        await ask([*sse(chunk(content="Hel")), b'error: {"message": "failed to decode"}\n\n'])
