"""Traces, as an OTLP collector of the test's own receives them."""

import asyncio
import json
import os
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as HttpServer
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from sojourn import v1 as pb
from sojourn_server.errors import StartupError
from sojourn_server.testing import Call, Gate, Reply, ScriptedModel
from tests.harness import command, send, steer
from tests.operations.support import AGENTS, SECRET, approve, running, settled

TRACES = {"traces": True}
TRACE, CALLER, OTHER_TRACE = "ab" * 16, "cd" * 8, "ef" * 16


def values(attributes):
    return {
        pair.key: getattr(pair.value, pair.value.WhichOneof("value") or "") for pair in attributes
    }


@pytest.fixture
async def spans(monkeypatch):
    """Whole once the server has stopped."""
    received = []

    async def collect(request):
        for batch in ExportTraceServiceRequest.FromString(await request.read()).resource_spans:
            assert values(batch.resource.attributes)["service.name"] == "sojourn"
            received.extend(
                SimpleNamespace(
                    name=span.name,
                    trace=span.trace_id.hex(),
                    id=span.span_id.hex(),
                    parent=span.parent_span_id.hex(),
                    failed=span.status.code == span.status.STATUS_CODE_ERROR,
                    attributes=values(span.attributes),
                )
                for span in batch.scope_spans[0].spans
            )
        return web.Response()

    app = web.Application()
    app.router.add_post("/v1/traces", collect)
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)
    async with HttpServer(app, host="127.0.0.1") as collector:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{collector.port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield received


def called_from(client, trace, flags="01"):
    client.metadata = [("traceparent", f"00-{trace}-{CALLER}-{flags}")]


def tree(spans, parent=CALLER):
    """Spans with none under them are just their names."""
    below = [(span.name, tree(spans, span.id)) for span in spans if span.parent == parent]
    return [(name, under) if under else name for name, under in below]


def named(spans, name):
    return [span for span in spans if span.name == name]


async def test_a_turn_and_its_subagent_join_the_callers_trace_with_no_content(
    spans, model, tmp_path
):
    async with running(model, tmp_path / "db", telemetry=TRACES) as client:
        called_from(client, TRACE)
        await client.run(f"delegate {SECRET}")

    helper = ("invoke_agent helper", ["chat model", "execute_tool look", "chat model"])
    assert tree(spans) == [
        ("invoke_agent default", ["chat model", ("execute_tool helper", [helper]), "chat model"])
    ]
    assert {span.trace for span in spans} == {TRACE}
    assert SECRET not in str(spans)
    *_, chat, turn = (span.attributes for span in spans)
    assert chat.pop("gen_ai.response.time_to_first_chunk") > 0
    assert chat.pop("gen_ai.response.finish_reasons").values[0].string_value == "stop"
    assert chat == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "scripted",
        "gen_ai.request.model": "model",
        "gen_ai.response.model": "model",
        "gen_ai.conversation.id": "s",
        "gen_ai.usage.input_tokens": 10,
        "gen_ai.usage.output_tokens": 3,
        "sojourn.tenant": "default",
        "sojourn.turn": 1,
    }
    assert (turn["gen_ai.usage.input_tokens"], turn["sojourn.status"]) == (40, "completed")


async def test_a_workflows_participants_are_under_it(spans, model, tmp_path):
    async with running(model, tmp_path / "db", telemetry=TRACES) as client:
        await client.StartWorkflow(name="job", session_id="s", input_json="{}")
        await settled(client)
    assert tree(spans, "") == [("invoke_workflow job", [("invoke_agent helper", ["chat model"])])]


async def test_failures_are_marked_by_reason_alone(spans, model, tmp_path):
    async with running(model, tmp_path / "db", telemetry=TRACES) as client:
        reason = (await client.run("fail")).turn.result.failure.reason
        await client.run("break")

    assert [(span.name, span.attributes["error.type"]) for span in spans if span.failed] == [
        ("chat model", reason),
        ("invoke_agent default", reason),
        ("execute_tool look", "failed"),
    ]
    assert SECRET not in str(spans)


async def test_content_is_sent_once_it_is_switched_on(spans, model, tmp_path):
    telemetry = TRACES | {"trace_content": True}
    async with running(model, tmp_path / "db", telemetry=telemetry) as client:
        await client.run("look " + "x" * 20_000)

    (tool,), turn = named(spans, "execute_tool look"), spans[-1].attributes
    assert json.loads(tool.attributes["gen_ai.tool.call.arguments"]) == {"query": SECRET}
    assert tool.attributes["gen_ai.tool.call.result"] == f"found {SECRET}"
    assert len(json.loads(turn["gen_ai.input.messages"])[0]["parts"][0]["content"]) == 16_000
    assert json.loads(turn["gen_ai.output.messages"]) == [
        {
            "role": "assistant",
            "parts": [{"type": "text", "content": f"The answer is {SECRET}."}],
            "finish_reason": "stop",
        }
    ]


async def test_a_turn_that_hibernates_goes_on_under_whoever_wakes_it(spans, model, tmp_path):
    async with running(model, tmp_path / "db", telemetry=TRACES, hibernate_after=0) as client:
        called_from(client, TRACE)
        await client.run("pay")
        await client.until(lambda session: session.hibernated)
        called_from(client, OTHER_TRACE)
        await approve(client)

    before, after = named(spans, "invoke_agent default")
    assert (before.trace, before.attributes["sojourn.unfinished"]) == (TRACE, True)
    assert (after.trace, after.attributes["sojourn.turn"]) == (OTHER_TRACE, 1)
    assert tree(spans, after.id) == ["execute_tool pay", "chat model"]


async def test_queued_turns_keep_their_own_callers_through_steers_and_cancels(spans, tmp_path):
    gate = Gate()
    with ScriptedModel([Reply(["Once ", gate, "more"]), "Steered.", "Third."]) as model:
        async with running(model, tmp_path / "db", telemetry=TRACES) as client:
            await client.CreateSession(session_id="s")
            for trace in (TRACE, TRACE, OTHER_TRACE):
                called_from(client, trace)
                await client.submit(send("hello"))
            await gate.reached
            await client.submit(command(cancel={"turn": 2}))
            await client.submit(steer("no"))
            await client.until(lambda s: s.status == pb.SESSION_STATUS_FINISHED)

    first, third = named(spans, "invoke_agent default")
    assert (first.trace, tree(spans, first.id)) == (TRACE, ["chat model"] * 2)
    assert (third.trace, third.attributes["sojourn.turn"]) == (OTHER_TRACE, 3)


async def test_a_caller_that_does_not_sample_is_followed(spans, model, tmp_path):
    async with running(model, tmp_path / "db", telemetry=TRACES) as client:
        called_from(client, TRACE, flags="00")
        await client.run("delegate")
        called_from(client, OTHER_TRACE)
        await client.run("hello")
    assert {span.trace for span in spans} == {OTHER_TRACE}


async def test_a_protocol_that_is_not_spoken_stops_the_start(spans, model, tmp_path, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    with pytest.raises(StartupError, match="must be http/protobuf"):
        async with running(model, tmp_path / "db", telemetry=TRACES):
            pass


@pytest.mark.parametrize("meanwhile", ["nothing", "another turn"])
async def test_a_background_call_and_its_outcome_stay_in_the_trace_of_the_turn_that_made_it(
    spans, tmp_path, meanwhile
):
    go, talking = asyncio.Event(), Gate()

    async def look() -> str:
        await go.wait()
        return "found"

    other = [Reply(["Hm", talking])] if meanwhile == "another turn" else []
    model = ScriptedModel([Call("look", {}), "Asked.", *other, "Found."])
    tools = AGENTS["tools"] | {"look": {"python": look, "background": True, "review": "always"}}
    async with running(model, tmp_path / "db", telemetry=TRACES, tools=tools) as client:
        called_from(client, TRACE)
        (wait,) = (await client.run("Look.")).session.waits
        called_from(client, OTHER_TRACE)
        if other:
            await client.submit(send("Hello."))
            await talking.reached
        await client.submit(command(review={"wait_id": wait.id, "decision": pb.DECISION_APPROVE}))
        talking.open()
        await client.until(lambda session: not session.active_turn)
        go.set()
        await settled(client)

    outcome = ("invoke_agent default", ["chat model"])
    made = ("invoke_agent default", ["chat model", "chat model", ("execute_tool look", [outcome])])
    assert tree([span for span in spans if span.trace == TRACE]) == [made]
    assert not any("sojourn.unfinished" in span.attributes for span in spans)
    assert named(spans, "execute_tool look")[0].attributes["sojourn.turn"] == 1


async def test_a_background_subagent_is_under_its_call(spans, model, tmp_path):
    agents = AGENTS["agents"] | {"helper": {"tools": ["look"], "background": True}}
    async with running(model, tmp_path / "db", telemetry=TRACES, agents=agents) as client:
        called_from(client, TRACE)
        await client.run("delegate")
        await settled(client)
    (call,) = named(spans, "execute_tool helper")
    assert [name for name, _ in tree(spans, call.id)] == [
        "invoke_agent helper",
        "invoke_agent default",
    ]
    assert {span.trace for span in spans} == {TRACE}
