"""A reply that is cut, empty or a call written as text never passes for an answer."""

import datetime
import ipaddress
import json
import uuid

import pydantic
import pytest

from sojourn import v1 as pb
from sojourn_server.testing import Call, Reply
from tests.history.support import APIS, agent, bodies, say, with_tools, words
from tests.models.support import chunk, sse

CALL = '{"name": "weather", "arguments": {"town": "Alby"}}'
NUMBER = {"output_schema_json": '{"type": "integer"}'}
THINKING = Reply(reasoning="Hmm, well", finish="length")


def weather(town: str = "") -> str:
    """Gives the weather."""
    return words(20_000) if town == "everywhere" else "fine"


async def failure_of(client, **fields):
    return (await client.run("Go", **fields)).turn.result.failure


@pytest.mark.parametrize("api", APIS)
async def test_an_empty_reply_is_asked_for_again_once(serve, api):
    script = ["", Call("weather"), " \n", "Fine.", "", "", "Back."]
    client, model = await serve(script, api=api, **with_tools(weather))
    assert await say(client, "Go") == "Fine."
    assert "empty" in model.requests[-1].text
    assert (await failure_of(client)).reason == "EMPTY_REPLY"
    assert await say(client, "Well?") == "Back."


async def test_a_reply_whose_calls_never_came_is_no_answer(serve):
    lost = Reply(raw=sse(chunk("tool_calls", content="Let me look."), "[DONE]"))
    client, _ = await serve([lost, Call("weather"), "Fine.", lost, lost], **with_tools(weather))
    assert await say(client, "Go") == "Fine."
    assert (await failure_of(client)).reason == "UNFINISHED_REPLY"


async def test_reasoning_that_fills_the_output_limit_names_that_limit(serve):
    client, _ = await serve([THINKING, THINKING])
    failure = await failure_of(client)
    assert failure.reason == "OUTPUT_LIMIT" and "max_output_tokens" in failure.message


async def test_a_cut_plain_reply_completes_and_says_so(serve):
    client, _ = await serve([Reply("Once upon", finish="length")])
    result = (await client.run("Go")).turn.result
    assert (result.status, result.text) == (pb.TURN_STATUS_COMPLETED, "Once upon")
    assert result.finish_reason == pb.FINISH_REASON_LENGTH


async def test_a_call_written_as_text_is_no_answer(serve):
    forms = [
        CALL,
        f"[{CALL}]",
        f"{CALL}\n{CALL}",
        f"```json\n{CALL}\n```",
        f"Let me look.\n{CALL}",
        f"Let me look.\n<tool_call>\n{CALL}\n</tool_call>",
        f"[TOOL_CALLS][{CALL}]",
        '[TOOL_CALLS]weather[ARGS]{"town": "Alby"}',
        '<|python_tag|>{"name": "weather", "parameters": {}}',
        "<tool_call>\n<function=weather>\n<parameter=town>Alby</parameter>\n</function>",
        "<tool_call>weather\n<arg_key>town</arg_key>",
        "<\uff5ctool\u2581call\u2581begin\uff5c>function<\uff5ctool\u2581sep\uff5c>weather\n{}",
        "<|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>{}",
        "<|channel|>commentary to=functions.weather <|message|>{}",
        '<invoke name="weather"></invoke>',
        '[weather(town="Alby")]',
        '```tool_code\nprint(default_api.weather(town="Alby"))\n```',
        '{"tool_calls": [{"type": "function", "function": ' + CALL + "}]}",
        'Action: weather\nAction Input: {"town": "Alby"}',
        Reply('<tool_call>{"name": "weather", "argu', finish="length"),
    ]
    client, model = await serve([], **with_tools(weather))
    for form in forms:
        model.add(form, form)
        assert (await failure_of(client)).reason == "CALL_AS_TEXT", form
    model.add(CALL, Call("weather"), "Fine.")
    assert await say(client, "Go") == "Fine."


async def test_an_answer_may_show_a_call(serve):
    answers = [
        ("Go", f"A call looks like this:\n```json\n{CALL}\n```"),
        ("Go", f"Qwen writes `<tool_call>{CALL}</tool_call>` for it."),
        ("Go", CALL.replace("weather", "tides")),
        ("Go", '{"name": "weather", "description": "Gives it.", "parameters": {}}'),
        ("Go", '{"name": "weather", "value": "fine"}'),
        ("Show me the JSON that you would send.", CALL),
    ]
    client, _ = await serve([text for _, text in answers], **with_tools(weather))
    for question, text in answers:
        assert await say(client, question) == text


async def test_asking_again_uses_up_no_repair(serve):
    client, _ = await serve(["", "many", CALL, "7"], **with_tools(weather))
    assert (await client.run("Go", options=NUMBER)).turn.result.output_json == "7"


async def test_a_cut_typed_answer_is_refused_even_if_it_parses(serve):
    cut = Reply("12", finish="length")
    client, _ = await serve([cut, "1234", cut, cut])
    assert (await client.run("Go", options=NUMBER)).turn.result.output_json == "1234"
    failure = await failure_of(client, options=NUMBER)
    assert failure.reason == "INVALID_OUTPUT" and "output limit" in failure.message


SAMPLES = {
    datetime.datetime: ["2026-03-01T10:00:00Z", "2026-03-01 10:00", "soon", "2026-02-30T10:00:00Z"],
    datetime.date: ["2026-03-01", "1 March", "2026-13-01", "0000-01-01"],
    datetime.time: ["10:00", "10:00:00.5+01:00", "25:00", "23:59:60Z", "24:00"],
    datetime.timedelta: ["PT1.5S", "-P1D", "P", "a while"],
    uuid.UUID: [str(uuid.UUID(int=5)), uuid.UUID(int=5).hex, "1234"],
    pydantic.UUID4: [str(uuid.UUID(int=5, version=4)), str(uuid.UUID(int=5, version=1))],
    pydantic.AnyUrl: ["https://example.com/é", "example", "https://", "http://a:b/"],
    ipaddress.IPv4Address: ["192.0.2.1", "192.0.2.256"],
    pydantic.IPvAnyNetwork: ["192.0.2.0/24", "192.0.2.1/24"],
}


async def test_formats_are_checked_as_the_sdk_would(serve):
    client, _ = await serve(lambda request: request.text, **agent(repairs=0))

    async def accepted(schema, value):
        options = {"output_schema_json": json.dumps(schema)}
        return bool((await client.run(json.dumps(value), options=options)).turn.result.output_json)

    for kind, values in SAMPLES.items():
        adapter = pydantic.TypeAdapter(kind)
        for value in values:
            try:
                loads = adapter.validate_json(json.dumps(value)) is not None
            except ValueError:
                loads = False
            assert await accepted(adapter.json_schema(), value) == loads, value
    emails = {"jo.b@example.com": True, "jö@bücher.de": True, "jo@home": False, "jo": False}
    assert {each: await accepted({"format": "email"}, each) for each in emails} == emails


@pytest.mark.parametrize(
    ("replies", "mark"),
    [
        ([Reply("Delete /srv", finish="length")], "output limit"),
        ([Reply("Delete /srv", finish="refused")], "refused"),
        ([THINKING], "output limit"),
        (["", ""], "empty"),
    ],
)
async def test_a_parent_is_told_of_an_unfinished_answer(serve, replies, mark):
    agents = {"default": {"subagents": ["scout"]}, "scout": {}}
    client, _ = await serve([Call("scout", {"task": "Look."}), *replies, "Done."], agents=agents)
    await say(client, "Go")
    (finished,) = await bodies(client, "tool_finished")
    assert finished.result.outcome == pb.TOOL_OUTCOME_FAILED and mark in finished.result.content


async def test_a_large_result_does_not_change_the_tools(serve):
    script = [Call("weather", {"town": "everywhere"}), "Fine."]
    client, model = await serve(script, **with_tools(weather))
    await say(client, "Go")
    assert [list(request.tools) for request in model.requests] == [["weather", "read_result"]] * 2
    model.add("Hello.")
    await say(client, "Go", "other", options={"deny_tools": ["weather"]})
    assert not model.requests[-1].tools
