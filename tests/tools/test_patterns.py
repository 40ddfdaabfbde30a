"""A pattern means what it means in JavaScript, where most tools' schemas are written."""

import json

import pytest

from sojourn_server.core import schemas
from sojourn_server.models.tool_schemas import mended
from sojourn_server.tools.mcp.listing import sift


def schema(pattern):
    return {"type": "object", "properties": {"v": {"type": "string", "pattern": pattern}}}


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^[\w-.]+$", "a-b.c", "a b"),
        (r"^[\d-x]+$", "1-x", "A"),
        (r"^[+-\d]+$", "+-1", ","),
        (r"^{\w+}$", "{a}", "a"),
        (r"^[a-c\\d-f]{2}\-\p{L}$", "be-é", "b--é"),
        (r"^\<\w+\>$", "<a>", "a"),
        (r"^\é[\€\<]$", "é€", "é"),
        (r"^https\:\/\/[a-z[\]]+\_[^]$", "https://a[]_\n", "https://A_a"),
    ],
)
def test_a_loose_pattern_is_checked(pattern, good, bad):
    text = json.dumps(schema(pattern))
    assert schemas.problem_with(json.dumps({"v": good}), text) is None
    assert "does not match" in schemas.problem_with(json.dumps({"v": bad}), text)


def test_a_property_may_have_a_keywords_name():
    text = json.dumps({"properties": {"enum": {"pattern": r"^[\w-.]+$"}}})
    assert schemas.problem_with('{"enum": "a-b"}', text) is None
    assert "does not match" in schemas.problem_with('{"enum": "a b"}', text)


async def test_an_mcp_tool_with_a_loose_pattern_is_offered():
    class Listing:
        method = "tools/list"

    async def answer(_):
        return {"tools": [{"name": "t", "inputSchema": schema(r"^[\w-.]+$")}]}

    (tool,) = (await sift(Listing, answer))["tools"]
    sent = mended(json.dumps(tool["inputSchema"]), False).schema
    assert json.loads(bytes(sent)) == schema(r"^[\w\-.]+$")
