"""Typed answers."""

import json

import pydantic
import pytest

import sojourn
from sojourn_server import StartupError
from sojourn_server.testing import Call, ScriptedServer
from tests.acting.support import refunds, with_agent
from tests.harness import refusal

SCHEMA = {
    "type": "object",
    "properties": {"id": {"type": "integer"}},
    "required": ["id"],
    "additionalProperties": False,
}


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses", "anthropic"])
async def test_the_schema_goes_to_the_provider_and_a_bad_answer_is_repaired_once(serve, api):
    good = f'{{"id": {2**64 + 1}}}'
    script = ['{"id": "x"}', f"```json\n{good}\n```"]
    client, model = await serve(script, api=api, **with_agent(output_schema=SCHEMA))
    assert (await client.run("Go.")).turn.result.output_json == good
    assert model.requests[0].output_schema == SCHEMA
    assert "/id" in model.requests[1].text


@pytest.mark.parametrize(("settings", "calls"), [({}, 2), ({"repairs": 0}, 1), ({"repairs": 3}, 4)])
async def test_an_answer_that_stays_bad_fails_only_its_turn(serve, settings, calls):
    client, model = await serve(**with_agent(output_schema=SCHEMA, **settings))
    result = (await client.run("Go.")).turn.result
    assert result.failure.reason == "INVALID_OUTPUT" and "not JSON" in result.failure.message
    assert not result.output_json and len(model.requests) == calls
    free = await client.run("Talk.", options={"output_schema_json": ""})
    assert free.turn.result.text == "You said: Talk." and model.requests[-1].output_schema is None


async def test_a_turn_has_its_own_schema_and_an_unusable_one_is_refused(serve):
    client, model = await serve(["[1]", "Prose."])
    typed = await client.run("Go.", options={"output_schema_json": '{"type": "array"}'})
    assert typed.turn.result.output_json == "[1]"
    assert not (await client.run("Go.")).turn.result.output_json
    for schema in ("{", "[]", '{"type": "objet"}', json.dumps({"$ref": f"{model.url}/schema"})):
        error = await refusal(client.run("Go.", options={"output_schema_json": schema}))
        assert "options.output_schema_json" in error.details()
    assert model.connections == 1
    with pytest.raises(StartupError, match=r"agents\.default\.output_schema"):
        await serve(**with_agent(output_schema={"type": "objet"}))


async def test_the_sdk_takes_a_pydantic_model_and_plain_functions():
    class Receipt(pydantic.BaseModel):
        id: int

    refund, paid = refunds()
    script = [Call("refund", {"amount": 2**53 + 1}), f'{{"id": {2**53 + 1}}}']
    async with ScriptedServer(script) as server, sojourn.AsyncClient(server.address) as client:
        reply = await client.session(tools=[refund]).call("Go.", output=Receipt)
    assert reply.output == Receipt(id=2**53 + 1) and paid == [2**53 + 1]
