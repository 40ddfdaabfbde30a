"""What providers send, and the reply that comes of it."""

import json

import pytest

from sojourn import v1 as pb
from sojourn_server.models import ModelError, Overflow, output
from sojourn_server.models import sse as sse_module
from sojourn_server.testing import Call, Reply
from tests.models.support import WEATHER, Recorder, calls_of, chunk, fragment, prompt, sse


async def test_a_reply_has_its_text_reasoning_calls_and_usage(ask, api):
    calls = [Call("weather", '{"n": 9007199254740993}'), Call("time", "")]
    reply = await ask(Reply("It is fine.", reasoning="Let me see.", calls=calls, usage=(7, 3)), api)
    assert (reply.text, reply.reasoning, reply.model) == ("It is fine.", "Let me see.", "p:m")
    assert calls_of(reply) == [("weather", '{"n": 9007199254740993}', False), ("time", "{}", False)]
    assert [call.id for call in reply.tool_calls] == ["", ""]
    assert reply.finish_reason == pb.FINISH_REASON_TOOL_CALLS
    assert reply.usage == pb.Usage(input_tokens=7, output_tokens=3)


async def test_a_plain_reply_keeps_no_state_and_unknown_usage_is_unset(ask, api):
    reply = await ask(Reply("Hi", usage=None), api)
    assert reply == pb.AssistantMessage(text="Hi", finish_reason=pb.FINISH_REASON_STOP, model="p:m")


@pytest.mark.parametrize("arguments", ["", '{"city": "Os'])
async def test_a_call_cut_by_the_limit_is_incomplete(ask, api, arguments):
    reply = await ask(Reply(calls=[Call("a"), Call("b", arguments)], finish="length"), api)
    assert reply.finish_reason == pb.FINISH_REASON_LENGTH
    # Anthropic vouches for calls only when it stops for them.
    assert calls_of(reply) == [("a", "{}", api == "anthropic"), ("b", arguments, True)]


async def test_a_refusal_is_text_and_runs_nothing(ask, api):
    reply = await ask(Reply("I cannot.", calls=[Call("a")], finish="refused"), api)
    assert (reply.text, reply.finish_reason) == ("I cannot.", pb.FINISH_REASON_REFUSED)
    assert not reply.tool_calls


async def test_odd_characters_are_made_valid(ask, api):
    pieces = ["a\0\u2028", "\ud83d", "\ude00", "\udc00b", "\ud83d"]
    reply = await ask(Reply(pieces, reasoning=pieces, calls=[Call("f\ud83d", '"\udc00"')]), api)
    assert reply.text == reply.reasoning == "a\0\u2028😀\ufffdb\ufffd"
    assert calls_of(reply) == [("f\ufffd", '"\ufffd"', False)]


def test_halves_in_separate_reads_are_joined():
    stream = output.Output(sink := Recorder())
    for piece in ("a\ud83d", "\ude00"):
        stream.text.append(piece)
        stream.flush()
    assert (sink.text, sink.adds) == ("a😀", 2)


async def test_one_read_is_one_call_of_the_sink(model, connect, api):
    model.add("word " * 20)
    await connect(api).complete(prompt(), sink := Recorder())
    assert (sink.adds, sink.restarts) == (1, 0)


async def test_a_name_that_the_wire_refuses_is_mapped_both_ways(model, connect, api):
    tools = [pb.ToolDefinition(name=name) for name in ("a.b", "a/b", "9" * 100, "a_b")]
    models = connect(api)
    await models.complete(prompt(tools=tools), Recorder())
    model.add(Reply(calls=[Call(name) for name in model.requests[0].tools]))
    reply = await models.complete(prompt(tools=tools), Recorder())
    assert [call.name for call in reply.tool_calls] == [tool.name for tool in tools]


TWO_CALLS = {
    "one index for both": [
        fragment("a", '{"x":', index=0, id="1"),
        fragment(None, "1}", index=0),
        fragment("b", "{}", index=0, id="2"),
    ],
    "no index": [fragment("a", '{"x":', id="1"), fragment("b", id="2"), fragment("", "1}", id="1")],
    "no index and no id": [fragment("a", '{"x":'), fragment(None, "1}"), fragment("b", "")],
    "name first, then interleaved": [
        fragment("a", index=1, id="same"),
        fragment("b", index=2, id="same"),
        fragment("", '{"x":', index=1, id=""),
        fragment("b", "null", index=2, id="same"),
        fragment("a", "1}", index=1, id="same"),
    ],
    "a new id on each piece": [
        fragment("a", '{"x":', index=0, id="1"),
        fragment(None, "1}", index=0, id="2"),
        fragment("b", index=1, id=0),
    ],
    "objects for arguments": [fragment("a", {"x": 1}, index=0), fragment("b", {}, index=1)],
}


@pytest.mark.parametrize("events", TWO_CALLS.values(), ids=TWO_CALLS)
async def test_fragments_of_calls_are_put_together(ask, events):
    reply = await ask(sse(*events, chunk("stop")), tools=[WEATHER])
    assert reply.finish_reason == pb.FINISH_REASON_TOOL_CALLS
    calls = [(call.name, json.loads(call.arguments_json)) for call in reply.tool_calls]
    assert calls == [("a", {"x": 1}), ("b", {})]


async def test_the_old_function_call_is_a_call(ask):
    pieces = [{"name": "a", "arguments": "{"}, {"arguments": "}"}]
    reply = await ask(sse(*(chunk(function_call=p) for p in pieces), chunk("function_call")))
    assert calls_of(reply) == [("a", "{}", False)]


HI = b'{"choices": [{"delta": {"content": "Hi"}}]}'
FRAMINGS = {
    "no finish reason": [b"data: %b\n\ndata: [DONE]\n\n" % HI],
    "no last blank line": [b"data: %b\n\ndata: [DONE]" % HI],
    "BOM, no space, CR": [b"\xef\xbb\xbfdata:%b\r\rdata:[DONE]\r\r" % HI],
    "comments and blanks": [b": ping\n\n\n\nid: 1\ndata:\n\ndata: %b\n\n\ndata: [DONE]\n\n" % HI],
    "several data lines": [b"data: %b\n\ndata: [DONE]\n\n" % HI.replace(b": [", b":\ndata: [")],
    "nulls and gaps": sse(
        {"choices": None, "error": None, "usage": None},
        {"choices": [{"delta": None}], "new": 1},
        chunk(content="Hi", tool_calls=[], refusal=None, function_call={"name": ""}),
        chunk("", tool_calls=[{"index": 0}]),
        chunk("eos"),
    ),
    "junk after the end": sse(chunk(content="Hi"), "[DONE]", "junk"),
}


@pytest.mark.parametrize("body", FRAMINGS.values(), ids=FRAMINGS)
async def test_any_legal_framing_reads_alike(ask, body):
    reply = await ask(body)
    assert (reply.text, reply.finish_reason) == ("Hi", pb.FINISH_REASON_STOP)


@pytest.mark.parametrize("ending", ["drop", "stall"])
async def test_a_whole_reply_survives_a_bad_end(ask, ending):
    reply = await ask(Reply(raw=sse(chunk("stop", content="Hi"), "[DONE]"), **{ending: True}))
    assert reply.text == "Hi"


async def test_usage_is_the_last_reported_and_includes_reasoning(ask):
    last = {"prompt_tokens": 9, "completion_tokens": 2, "total_tokens": 31}
    last["prompt_tokens_details"] = {"cached_tokens": 4}
    usages = [{"prompt_tokens": 9, "completion_tokens": 1}, last, {"prompt_tokens": 0}, None]
    reply = await ask(sse(chunk("stop"), *({"usage": usage} for usage in usages)))
    assert reply.usage == pb.Usage(input_tokens=9, output_tokens=22, cached_input_tokens=4)


async def test_anthropic_input_includes_the_cache(ask):
    usage = {"input_tokens": 1, "cache_read_input_tokens": 20, "cache_creation_input_tokens": 300}
    events = sse(
        {"type": "message_start", "message": {"usage": usage | {"output_tokens": 1}}},
        {"type": "ping"},
        {"type": "message_delta", "usage": {"input_tokens": None, "output_tokens": 5}},
        {"type": "message_stop"},
    )
    reply = await ask(events, "anthropic")
    assert reply.usage == pb.Usage(
        input_tokens=321, output_tokens=5, cached_input_tokens=20, cache_write_tokens=300
    )


@pytest.mark.parametrize("where", ["items", "final response"])
async def test_responses_items_count_without_deltas(ask, where):
    items = [
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
        {"type": "web_search_call"},
        {"type": "message", "content": [{"type": "output_text", "text": "Hi"}]},
        {"type": "function_call", "name": "a", "arguments": "{}"},
    ]
    kind = "response.output_item.done"
    done = [{"type": kind, "output_index": i, "item": item} for i, item in enumerate(items)]
    end = {"type": "response.completed", "response": {"output": items}}
    reply = await ask(sse(*done if where == "items" else (), end), "openai-responses")
    assert (reply.reasoning, reply.text, calls_of(reply)) == ("Hm", "Hi", [("a", "{}", False)])


def stopped(reason):
    return sse(
        {"type": "message_delta", "delta": {"stop_reason": reason}}, {"type": "message_stop"}
    )


def failed(code):
    return sse({"type": "response.failed", "response": {"error": {"code": code, "message": "."}}})


@pytest.mark.parametrize(
    ("api", "body", "reason"),
    [
        (
            "openai-chat",
            sse(chunk("stop"), {"error": {"code": 429}, "choices": []}),
            "PROVIDER_RATE_LIMITED",
        ),
        ("openai-chat", sse(chunk("error")), "UNFINISHED_REPLY"),
        ("openai-chat", sse({"object": "error", "message": "no", "code": 400}), "REQUEST_REJECTED"),
        ("openai-chat", [b'event: error\ndata: {"message": "down"}\n\n'], "PROVIDER_ERROR"),
        ("openai-chat", sse(chunk(content="Hi")), "PROVIDER_DROPPED"),
        ("openai-chat", [b'data: {"choi'], "PROVIDER_DROPPED"),
        ("openai-chat", [], "PROVIDER_DROPPED"),
        ("openai-chat", [b'{"error": {"code": 401, "message": "Who?"}}'], "BAD_API_KEY"),
        ("openai-chat", [b"<html>Welcome</html>"], "PROVIDER_GARBLED"),
        ("openai-chat", sse({"choices": 5}), "PROVIDER_GARBLED"),
        ("openai-chat", sse("[" * 100_000), "PROVIDER_GARBLED"),
        ("anthropic", sse({"error": {"type": "overloaded_error"}}), "PROVIDER_ERROR"),
        ("anthropic", sse({"error": {"type": "rate_limit_error"}}), "PROVIDER_RATE_LIMITED"),
        ("anthropic", stopped("end_turn")[:1], "PROVIDER_DROPPED"),
        ("anthropic", stopped("model_context_window_exceeded"), "CONTEXT_OVERFLOW"),
        ("anthropic", stopped("schema_enforcement_failed"), "MALFORMED_REPLY"),
        ("openai-responses", sse({"type": "error", "code": "slow_down"}), "PROVIDER_RATE_LIMITED"),
        ("openai-responses", failed("context_length_exceeded"), "CONTEXT_OVERFLOW"),
        ("openai-responses", failed("insufficient_quota"), "QUOTA_EXHAUSTED"),
        ("openai-responses", sse({"type": "response.created"}, "[DONE]"), "PROVIDER_DROPPED"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_200_can_still_fail(ask, api, body, reason):
    with pytest.raises(ModelError) as caught:
        await ask(body, api)
    assert caught.value.reason == reason
    assert isinstance(caught.value, Overflow) == (reason == "CONTEXT_OVERFLOW")


MEBIBYTE = "x" * 2**20


@pytest.mark.parametrize(
    "make",
    [
        lambda: sse(chunk(content=MEBIBYTE)) * 17,
        lambda: sse(fragment("a", MEBIBYTE, index=0)) * 17,
        lambda: sse(fragment("a")) * 10_001,
        lambda: [b"data: " + b"x" * sse_module.MAX_EVENT_BYTES],
    ],
    ids=["text", "arguments", "calls", "one event"],
)
async def test_a_reply_is_bounded(ask, make):
    with pytest.raises(ModelError) as caught:
        await ask(make())
    assert caught.value.reason == "REPLY_TOO_LARGE"
