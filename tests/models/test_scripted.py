"""The public testing module: it must be strict, and tell a test what went wrong."""

import concurrent.futures
import json

import httpx
import pytest

import sojourn
from sojourn import v1 as pb
from sojourn_server.models import ModelError
from sojourn_server.testing import Call, Gate, Reply, ScriptedModel, ScriptedServer
from tests.models.support import WEATHER, Recorder, answered, prompt

PATHS = {
    "openai-chat": "chat/completions",
    "openai-responses": "responses",
    "anthropic": "messages",
}
HELLO = {"model": "m", "stream": True, "messages": [{"role": "user", "content": "Hello"}]}


def post(model, body, api="openai-chat"):
    return httpx.post(f"{model.url}/{PATHS[api]}", json=body, headers={"anthropic-version": "1"})


def history(body):
    return body.get("messages") or body["input"]


def rewrite(old, new):
    return lambda body: body.update(json.loads(json.dumps(body).replace(old, new)))


BREAKAGES = {
    "a call without a result": lambda body: history(body).pop(),
    "a result without a call": lambda body: history(body).pop(-2),
    "a repeated id": lambda body: history(body).extend(history(body)[-2:]),
    "the assistant first": lambda body: history(body).pop(0),
    "a null": lambda body: body.update(temperature=None),
    "no tools in the list": lambda body: body.update(tools=[]),
    "a dotted name": rewrite("weather", "a.b"),
    "blank text": rewrite("Hello", " "),
    "a schema that is no object": rewrite('"object"', '"array"'),
}


@pytest.mark.parametrize("breakage", BREAKAGES.values(), ids=BREAKAGES)
async def test_it_refuses_what_providers_refuse(model, connect, api, breakage):
    reply = pb.AssistantMessage(tool_calls=[pb.ToolCall(name="weather")])
    asked = prompt("Hello", *answered(reply), tools=[WEATHER], instructions="")
    body = json.loads(connect(api).render(asked))
    assert post(model, body, api).status_code == 200
    breakage(body)
    assert post(model, body, api).status_code == 400
    assert model.faults.pop() == model.requests[1].refusal


def test_a_fault_fails_the_test_on_the_way_out():
    with (
        pytest.raises(AssertionError, match="ZeroDivisionError"),
        ScriptedModel(lambda _: 1 / 0) as m,
    ):
        post(m, HELLO)


def test_a_gate_serves_a_plain_test():
    gate = Gate()
    script = [Reply(["Once ", gate, "more"])]
    with ScriptedModel(script) as model, concurrent.futures.ThreadPoolExecutor() as pool:
        response = pool.submit(post, model, HELLO)
        assert gate.reached.wait() is model.request(0).wait()
        assert not response.done()
        gate.open()
        assert "more" in response.result().text and not gate.aborted.happened


async def test_a_script_is_a_function_or_a_list_that_runs_out(connect):
    async def script(request):
        return Call(request.text)

    with ScriptedModel(script) as model:
        reply = await connect(base_url=model.url).complete(prompt("Go"), Recorder())
        assert reply.tool_calls[0].name == "Go"
    with ScriptedModel([]) as model, pytest.raises(ModelError, match="no reply left"):
        await connect(base_url=model.url).complete(prompt(), Recorder())


async def test_a_window_can_truncate_in_silence(model, connect, api):
    model.window, model.truncate = 100, True
    reply = await connect(api).complete(prompt("word " * 200 + "end"), Recorder())
    request = model.requests[0]
    assert (request.truncated, request.instructions, request.text[-3:]) == (True, "", "end")
    assert reply.usage.input_tokens == 100


def test_a_scripted_server_runs_a_tool_in_each_dialect(api):
    def refund(amount: int) -> str:
        """Pays money back."""
        return f"Refunded {amount}."

    config = {"agents": {"default": {"tools": ["refund"]}}, "tools": {"refund": {"python": refund}}}
    script = [Reply(reasoning="Fair.", calls=[Call("refund", {"amount": 5})]), "Done."]
    with (
        ScriptedServer(script, config, api=api) as server,
        sojourn.Client(server.address) as client,
    ):
        assert client.session().call("Refund me").text == "Done."
    request = server.model.requests[1]
    assert (request.api, request.messages[1].reasoning) == (api, "Fair.")
    assert request.results[0].text == "Refunded 5."


async def test_a_scripted_server_stands_in_for_the_configs_own_provider(model):
    elsewhere = model.provider("anthropic", api_key_env="NEVER_SET")
    config = {"providers": {"live": elsewhere}, "agents": {"default": {"model": "live:big"}}}
    async with (
        ScriptedServer(["Hi"], config) as server,
        sojourn.AsyncClient(server.address) as client,
    ):
        assert (await client.session().call("Hello")).text == "Hi"
    assert [(r.api, r.model) for r in server.model.requests] == [("anthropic", "big")]
    assert not model.requests
