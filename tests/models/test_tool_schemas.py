"""A tool's schema is mended for the provider, and never forbids what the original allows."""

import json

import jsonschema_rs
import pytest

from sojourn import v1 as pb
from sojourn_server.testing import Call, Reply
from tests.models.support import Recorder, answered, prompt

TEXT, NUMBER = {"type": "string"}, {"type": "number"}
AWKWARD = {
    "no items": ({"type": "array"}, [1, "a"]),
    "tuple": ({"type": "array", "prefixItems": [TEXT, NUMBER], "items": False}, ["a", 1]),
    "open tuple": ({"type": "array", "prefixItems": [TEXT]}, ["a", 1]),
    "old tuple": ({"type": "array", "items": [TEXT, NUMBER], "maxItems": 2}, ["a", 1]),
    "lookaround": (TEXT | {"pattern": "^(?!x)"}, "a"),
    "keywords as names": ({"properties": {"items": {"type": "array"}, "pattern": TEXT}}, {}),
}


def tool(schema):
    return pb.ToolDefinition(name="t", parameters_json=json.dumps(schema))


@pytest.mark.parametrize(("kind", "value"), AWKWARD.values(), ids=AWKWARD)
async def test_an_awkward_schema_is_accepted_at_any_depth(ask, model, api, kind, value):
    nested = {"anyOf": [{"type": "object", "additionalProperties": {"$ref": "#/$defs/K"}}]}
    await ask(
        "Hi", api, tools=[tool({"properties": {"a": kind, "b": nested}, "$defs": {"K": kind}})]
    )
    assert jsonschema_rs.is_valid(model.requests[0].tools["t"], {"a": value, "b": {"c": value}})


async def test_the_branches_at_a_root_are_merged_and_references_into_them_hold(ask, model, api):
    first = {"properties": {"a": TEXT}, "required": ["a"]}
    second = {"properties": {"a": NUMBER, "b": {"$ref": "#/oneOf/0/properties/a"}}}
    await ask("Hi", api, tools=[tool({"oneOf": [first, second | {"required": ["a", "b"]}]})])
    fits = jsonschema_rs.validator_for(model.requests[0].tools["t"]).is_valid
    tries = [{"a": "x"}, {"a": 1, "b": "x"}, {"a": 1, "b": 1}, {}]
    assert list(map(fits, tries)) == [True, True, False, False]


async def test_a_property_name_that_claude_refuses_is_mapped_there_and_back(model, connect):
    inner = {"properties": {"$filter": TEXT}, "required": ["$filter"]}
    tools = [tool({"properties": {"rows": {"type": "array", "items": inner}}})]
    models = connect("anthropic")
    sent = json.loads(models.render(prompt(tools=tools)))["tools"][0]["input_schema"]
    (alias,) = sent["properties"]["rows"]["items"]["required"]
    given = {"rows": [{alias: alias}]}
    model.add(Reply(calls=[Call("t", given)]))
    reply = await models.complete(prompt(tools=tools), Recorder())
    assert json.loads(reply.tool_calls[0].arguments_json) == {"rows": [{"$filter": alias}]}
    await models.complete(prompt("Hello", *answered(reply), tools=tools), Recorder())
    assert model.requests[-1].messages[1].calls[0].arguments == given
    assert b"$filter" in connect().render(prompt(tools=tools))
    assert b"$filter" not in connect().render(prompt(tools=tools, model="p:anthropic/claude"))


async def test_references_cannot_make_a_schema_grow_without_bound(connect):
    node = {"description": "x" * 10_000}
    for _ in range(50):
        node = {"not": node}
    references = {f"p{depth}": {"$ref": "#" + "/not" * depth} for depth in range(1, 50)}
    nested = tool(node | {"properties": references})
    assert len(connect().render(prompt(tools=[nested]))) < 10 * len(nested.parameters_json)
