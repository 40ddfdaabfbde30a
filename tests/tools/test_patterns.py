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
    ],
)
def test_a_loose_pattern_is_checked(pattern, good, bad):
    text = json.dumps(schema(pattern))
    assert schemas.problem_with(json.dumps({"v": good}), text) is None
    assert "does not match" in schemas.problem_with(json.dumps({"v": bad}), text)


async def test_an_mcp_tool_with_a_loose_pattern_is_offered():
    class Listing:
        method = "tools/list"

    async def answer(_):
        return {"tools": [{"name": "t", "inputSchema": schema(r"^[\w-.]+$")}]}

    (tool,) = (await sift("m", Listing, answer))["tools"]
    sent = mended(json.dumps(tool["inputSchema"]), False).schema
    assert json.loads(bytes(sent)) == schema(r"^[\w\-.]+$")
