"""What becomes of an MCP server's names, schemas and answers, and of its config section."""

import json
import re

import pytest

from sojourn_server.config import load
from sojourn_server.config.fields import RESERVED_NAMES
from sojourn_server.core.schemas import problem_with
from sojourn_server.errors import StartupError
from sojourn_server.tools import Toolbox
from sojourn_server.tools.names import McpNames
from tests.tools.support import CONTEXT, FAILED, RAW_SERVER, SUCCEEDED, UNKNOWN, call, connected


def listing(*tools, **keys):
    return {"command": RAW_SERVER, "env": {"TOOLS": json.dumps(tools)}, **keys}


def text(words):
    return {"type": "text", "text": words}


def answer(data, *texts):
    return {"structuredContent": data, "content": [*map(text, texts)]}


def test_names_fit_every_provider_and_never_collide():
    servers = {"a": {}, "a_b": {}, "9 lives": {}, "bare": {"prefix": ""}}
    config = load(
        {
            "tools": {"refund": {"python": print}, "a_refund": {"python": print}},
            "mcp": {name: {"command": ["x"], **keys} for name, keys in servers.items()},
        }
    )
    tools = ["c", "b_c", "a_c", "a", "b", "x.y", "x_y", "x/y", "é", "1", "refund", *RESERVED_NAMES]
    tools += ["z" * 100, "z" * 101]
    mapped = [McpNames(config).of(server, tool) for server in servers for tool in tools]
    assert len(set(mapped)) == len(mapped)
    assert all(re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,63}", name) for name in mapped)
    assert not set(mapped) & {*RESERVED_NAMES, *config.tools, *config.mcp}
    assert {"a_c", "a_b_c", "c", "_9_lives_c", "a_x_y"} <= set(mapped)
    assert McpNames(config).of("a", "x.y") == "a_x_y_950e3d7f"  # Journals hold these names.


async def test_a_renamed_tool_is_called_by_its_own_name():
    async with connected(s=listing({"name": "files.read"})) as box:
        (tool,) = box.tools.values()
        assert json.loads((await call(tool)).content)["name"] == "files.read"
        assert tool.source == "s"


async def test_include_exclude_and_policy():
    tools = [{"name": name} for name in ("get_a", "get_key", "put_a")]
    keys = {"review": "never", "on_crash": "retry", "review_timeout": 5, "alone": True}
    async with connected(s=listing(*tools, include=["get_*"], exclude=["*_key"], **keys)) as box:
        assert list(box.tools) == ["s_get_a"]
        tool = box.tools["s_get_a"]
    assert (tool.review, tool.on_crash, tool.review_timeout, tool.alone) == (
        False,
        "retry",
        5,
        True,
    )


@pytest.mark.parametrize(
    ("keys", "offered", "problem"),
    [
        ({"exclude": ["git_git_reset"]}, "git_status other x.y", None),
        ({"exclude": ["git_reset", "git_x_y_*"]}, "git_status other", None),
        ({"include": ["git_other", "x.y"]}, "other x.y", None),
        ({"include": ["git_*"]}, "git_reset git_status", None),
        ({"include": ["other", "Git_Status"]}, "other", "include has 'Git_Status'.*'git_status'"),
        ({"exclude": ["rm*"]}, "git_reset git_status other x.y", r"exclude has 'rm\*', which"),
    ],
)
async def test_a_pattern_takes_either_name_and_must_match(keys, offered, problem, caplog):
    tools = [{"name": name, "title": name} for name in ("git_reset", "git_status", "other", "x.y")]
    async with connected(git=listing(*tools, **keys)) as box:
        assert " ".join(tool.definition.description for tool in box.tools.values()) == offered
        assert len(box.problems("git")) == bool(problem)
    assert not problem or re.search(f"mcp.git: {problem}", caplog.text)


@pytest.mark.parametrize(
    ("keys", "alone"),
    [({}, [False, True]), ({"alone": False}, [False] * 2), ({"alone": True}, [True] * 2)],
)
async def test_by_default_only_a_tool_that_may_write_runs_alone(keys, alone):
    reader = {"name": "get", "annotations": {"readOnlyHint": True}}
    async with connected(s=listing(reader, {"name": "put"}, **keys)) as box:
        assert [tool.alone for tool in box.tools.values()] == alone


def page(name, cursor=None):
    return {"tools": [{"name": name}], "nextCursor": cursor}


@pytest.mark.parametrize(
    ("pages", "offered"),
    [
        ({"first": page("a", ""), "": page("a", "")}, "s_a"),
        ({"first": page("a", "")}, "s_a"),
        ({"first": page("a", ""), "": page("b")}, "s_a s_b"),
        ({"first": page("a", "1"), "1": page("b", "1")}, "s_a s_b"),
        ({"first": page("a", "1"), "1": page("b", "2"), "2": page("c", "1")}, "s_a s_b s_c"),
        ({"first": page("a", "1")}, ""),
    ],
)
async def test_a_list_ends_where_its_cursor_leads_to_nothing_new(pages, offered):
    async with connected(s={"command": RAW_SERVER, "env": {"PAGES": json.dumps(pages)}}) as box:
        assert " ".join(box.tools) == offered
        assert ("s" in box.unlisted()) == (not offered)


async def test_a_pattern_in_the_servers_own_dialect_is_left_to_it():
    own, shared = {"pattern": r"\A\h+\Z", "description": "An id."}, {"pattern": "^a$"}
    tool = {"name": "t", "inputSchema": {"properties": {"id": own, "v": shared}}}
    async with connected(s=listing(tool)) as box:
        assert json.loads(box.tools["s_t"].definition.parameters_json)["properties"] == {
            "id": {"description": "An id.\nIt must match the regular expression " + own["pattern"]},
            "v": shared,
        }


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        ({"type": "array", "items": [{"type": "string"}]}, ["a"], [1]),
        ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, 1, 0),
    ],
)
async def test_a_schema_may_be_in_an_older_draft_without_saying_so(kind, good, bad):
    tool = {"name": "t", "inputSchema": {"properties": {"v": kind}}}
    async with connected(s=listing(tool)) as box:
        schema = box.tools["s_t"].definition.parameters_json
    assert problem_with(json.dumps({"v": good}), schema) is None
    assert problem_with(json.dumps({"v": bad}), schema).startswith("at /v")


async def test_a_review_predicate_can_ask_which_tool():
    section = listing({"name": "get"}, {"name": "put"}, review=lambda _, tool: tool == "put")
    async with connected(s=section) as box:
        assert [await tool.review_if({}, CONTEXT) for tool in box.tools.values()] == [False, True]


async def test_faulty_tools_are_left_out_and_the_rest_made_fit(caplog, tmp_path):
    (tmp_path / "other.json").write_text("{}")
    string, number = {"type": "string"}, {"type": "number"}
    definitions = {"$defs": {"B": {"properties": {"a": number, "b": string}}}}
    schemas = {
        "bare": {},
        "either": {"oneOf": [{"properties": {"a": string}}, {"$ref": "#/$defs/B"}], **definitions},
        "array": {"type": "array"},
        "typo": {"properties": {"a": {"type": "strng"}}},
        "dangling": {"properties": {"a": {"$ref": "#/nowhere"}}},
        "outside": {"properties": {"a": {"$ref": (tmp_path / "other.json").as_uri()}}},
        "text": "object",
        "loose": {"properties": {"any": True}, "required": None},
        "unwanted": {"type": "array"},
    }
    tools = [{"name": name, "inputSchema": schema} for name, schema in schemas.items()]
    claim = {"name": "claim", "annotations": {"readOnlyHint": "yes"}}
    tools += [claim, {"name": "app", "_meta": {"ui": {"visibility": ["app"]}}}, {"name": 7}, None]
    async with connected(s=listing(*tools, exclude=["unwanted"])) as box:
        assert box.tools["s_claim"].review
        assert len(box.problems("s")) == 7
        found = {name: json.loads(t.definition.parameters_json) for name, t in box.tools.items()}
    assert found == {
        "s_bare": {"type": "object", "properties": {}},
        "s_claim": {"type": "object", "properties": {}},
        "s_loose": {"type": "object", "properties": {"any": {}}},
        "s_either": {"type": "object", "properties": {}} | schemas["either"],
    }
    assert "the tool 'typo' is left out" in caplog.text


async def test_every_kind_of_content():
    content = [
        text("Look"),
        {"type": "image", "data": "aW1h\nZ2U=", "mimeType": "image/PNG"},
        {"type": "audio", "data": "c291bmQ=", "mimeType": "audio/wav"},
        {"type": "image", "data": "%%%", "mimeType": "image/png"},
        {"type": "resource_link", "uri": "demo://a", "name": "A", "description": "First"},
        {"type": "resource", "resource": {"uri": "demo://b", "text": "Second"}},
        {"type": "resource", "resource": {"uri": "demo://c", "blob": "AAE="}},
        {"type": "video", "url": "demo://d"},
    ]
    async with connected(s=listing({"name": "t"})) as box:
        result = await call(box.tools["s_t"], answer={"content": content})
    assert result.content.splitlines() == [
        "Look",
        "[Attached: image/png, 5 bytes]",
        "[Attached: audio/wav, 5 bytes]",
        "[A file is left out: it is not valid base64]",
        "[Link to A: demo://a] First",
        "[Resource: demo://b]",
        "Second",
        "[Resource: demo://c]",
        "[Attached: application/octet-stream, 2 bytes]",
        '{"type": "video", "url": "demo://d"}',
    ]
    assert [file.data for file in result.attachments] == [b"image", b"sound", b"\0\1"]


async def test_structured_empty_and_unreadable_answers():
    data = {"rows": [2**70, 2]}
    written = json.dumps(data)
    caption, long = "The ticket was created, and its owner has been told of it.", "x" * 300
    cases = [
        (answer({"id": "T-1"}, caption), SUCCEEDED, f'{caption}\n{{"id": "T-1"}}'),
        (answer({"count": 3}, "3"), SUCCEEDED, '3\n{"count": 3}'),
        (answer([1, 2], caption), SUCCEEDED, f"{caption}\n[1, 2]"),
        (answer({"result": [1, "a"]}, "1", "a"), SUCCEEDED, "1\na"),
        (answer({"result": []}), SUCCEEDED, "[]"),
        (answer({"content": "12"}, "12"), SUCCEEDED, "12"),
        (answer({"b": 1, "a": 2}, '{\n "a":2,"b":1}'), SUCCEEDED, '{\n "a":2,"b":1}'),
        (answer({"a": long, "n": 1}, long), SUCCEEDED, long + '\n{"a": "[given above]", "n": 1}'),
        ({"structuredContent": data}, SUCCEEDED, written),
        ({"structuredContent": data, "content": [text(written)]}, SUCCEEDED, written),
        ({"structuredContent": data, "content": [text("2 rows")]}, SUCCEEDED, f"2 rows\n{written}"),
        ({"structuredContent": {"result": 3}, "content": [text("3")]}, SUCCEEDED, "3"),
        ({}, SUCCEEDED, ""),
        ({"isError": True}, FAILED, "The tool failed, and did not say why."),
    ]
    strict = {"name": "t", "outputSchema": {"type": "object", "required": ["other"]}}
    async with connected(s=listing(strict)) as box:
        for given, outcome, content in cases:
            result = await call(box.tools["s_t"], answer=given)
            assert (result.outcome, result.content) == (outcome, content)
        assert (await call(box.tools["s_t"], answer={"content": 7})).outcome == UNKNOWN
        assert (await call(box.tools["s_t"], text="\ud800")).outcome == FAILED
        assert (await call(box.tools["s_t"])).outcome == SUCCEEDED


URL = "http://127.0.0.1/mcp"  # Never reached: these configs are refused.
OAUTH = {"issuer": "http://127.0.0.1", "client_id": "us", "client_secret_env": "TWO_LINES"}


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({}, "give either command or url"),
        ({"command": ["x"], "url": URL}, "give either command or url"),
        ({"command": "x --flag"}, "Expected `array`"),
        ({"command": ["x"], "token_env": "T"}, "token_env goes with url"),
        ({"url": URL, "env": {"A": "b"}}, "env goes with command"),
        ({"url": "127.0.0.1/secret"}, "url must be http://"),
        ({"url": "http://127.0.0.1:secret"}, "url must be http://"),
        ({"url": "http://me:secret@127.0.0.1"}, "url must hold no password"),
        ({"url": URL, "token_env": "NOT_SET"}, "NOT_SET is not set"),
        ({"url": URL, "token_env": "TWO_LINES"}, "'Authorization' is not one line"),
        ({"command": ["x"], "oauth": OAUTH}, "oauth goes with url"),
        ({"url": URL, "oauth": OAUTH, "token_env": "T"}, "oauth takes the place of"),
        ({"url": URL, "oauth": OAUTH | {"issuer": "127.0.0.1"}}, "issuer must be https://"),
        ({"url": URL, "oauth": OAUTH | {"client_secret_env": "NOT_SET"}}, "NOT_SET is not set"),
        ({"url": "http://mcp.invalid", "oauth": OAUTH}, "must use https"),
        ({"url": URL, "oauth": OAUTH | {"issuer": "http://login.invalid"}}, "must use https"),
        ({"command": ["x"], "cwd": "nowhere"}, "there is no folder"),
        ({"command": ["x"], "review": "write"}, "review must be"),
        ({"command": ["x"], "review": True}, "review must be"),
        ({"command": ["x"], "prefix": "a.b"}, "prefix is up to 32"),
        ({"command": ["x"], "prefix": "first_"}, "another server has the prefix"),
    ],
)
def test_a_bad_section_is_refused_by_name(section, message, monkeypatch):
    monkeypatch.setenv("TWO_LINES", "secret\nsecret")
    with pytest.raises(StartupError, match=rf"mcp\.s\b.*{message}") as refusal:
        Toolbox(load({"mcp": {"first": {"command": ["x"]}, "s": section}}))
    assert "secret" not in str(refusal.value)
