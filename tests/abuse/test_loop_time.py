"""Inputs that would hold the event loop are refused, bounded or handled in slices."""

import asyncio
import base64
import json
import math
import random
import weakref
from dataclasses import dataclass
from typing import Literal

import grpc
import msgspec
import pytest
from pydantic import BaseModel, ConfigDict, field_validator

from sojourn import v1 as pb
from sojourn.adapter.functions import Function
from sojourn_server import clock
from sojourn_server.core import files, schemas
from sojourn_server.errors import Fault
from sojourn_server.models.writing import Base64, Long, with_long_texts, written
from sojourn_server.slices import PIECE_SIZE, pause, sliced
from sojourn_server.testing import Call, Gate, Reply
from sojourn_server.tools.mcp import content, listing
from sojourn_server.transports.wire import MAX_FIELDS, has_too_many_fields
from tests.harness import command, refusal, send


@pytest.fixture
def every_pause(monkeypatch):
    """Makes each pause give way, however little time has passed."""
    monkeypatch.setattr(clock, "_STRETCH_SECONDS", -1)
    monkeypatch.setattr(clock, "_LONGEST_REST", 0)


def nested(depth, value, wrap):
    for _ in range(depth):
        value = wrap(value)
    return value


def negated(depth, where):
    return nested(depth, where, lambda inner: {"args": [inner], "op": "not"})


def problem(schema, value):
    return schemas.problem_with(json.dumps(value), json.dumps(schema))


async def test_however_many_long_jobs_wait_one_goes_on_in_each_pass(every_pause):
    steps = []

    def job(number):
        for _ in range(3):
            pause()
            steps.append(number)
        return number

    jobs, most = asyncio.gather(*(sliced(job, number) for number in range(20))), 0
    while not jobs.done():
        before = len(steps)
        await asyncio.sleep(0)
        most = max(most, len(steps) - before)
    assert (jobs.result(), len(steps), most) == (list(range(20)), 60, 1)


async def test_a_sliced_job_raises_is_cancelled_and_is_freed_like_any_other(every_pause):
    with pytest.raises(ZeroDivisionError):
        await sliced(lambda: pause() or 1 / 0)
    ended = []

    def endless():
        try:
            while True:
                pause()
        finally:
            ended.append(True)

    task = asyncio.create_task(sliced(endless))
    await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
    assert ended
    result = weakref.ref(await sliced(lambda given: given, {"a set"}))
    assert result() is None


async def test_a_cancel_that_is_decided_in_slices_keeps_all_that_was_shown(serve, every_pause):
    gate = Gate()
    client, _ = await serve([Reply([*["word "] * 3000, gate])])
    stream = await client.attach("s", agent={})
    await stream.submit(send("go"))
    await stream.until(lambda: stream.preview)
    await stream.submit(command(cancel={}))
    result = await stream.result()
    assert result.status == pb.TURN_STATUS_CANCELLED
    assert not any(update.delta.restart for update in stream.updates)
    assert result.text == "".join(update.delta.text for update in stream.updates)


@pytest.mark.parametrize(
    "fields",
    [
        {"metadata": {str(number): "v" for number in range(MAX_FIELDS)}},
        {"options": {"deny_tools": [""] * (MAX_FIELDS + 1)}},
        {"agent": {"client_tools": [{"timeout": {"seconds": 1}}] * (MAX_FIELDS // 2)}},
    ],
)
async def test_a_request_with_too_many_fields_is_refused_unparsed(serve, fields):
    client, _ = await serve()
    error = await refusal(client.run("hi", **fields))
    assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert "more than 20000 fields" in error.details()


def test_fields_are_counted_exactly_and_text_is_not_taken_for_fields():
    def too_many(names):
        request = pb.RunTurnRequest(
            input={"text": "\x08\x01" * 100_000},
            options={"deny_tools": ["tool"] * names, "profile": {"temperature": 1, "top_k": 300}},
        )
        return has_too_many_fields(request.SerializeToString(), request.DESCRIPTOR)

    assert not too_many(MAX_FIELDS - 6)
    assert too_many(MAX_FIELDS - 5)
    assert has_too_many_fields(b"\xf8\x07\x00" * 30_000, pb.RunTurnRequest.DESCRIPTOR)
    assert not has_too_many_fields(b"\xff" * 50_000, pb.RunTurnRequest.DESCRIPTOR)


def doubling(keyword, reference, name):
    parts = {f"d{n}": name(n) | {keyword: [{"$ref": reference(n + 1)}] * 2} for n in range(40)}
    return {"$defs": parts | {"d40": name(40)}, "$ref": reference(0)}


EXPLOSIVE = {
    "pointers": doubling("allOf", "#/$defs/d{}".format, lambda _: {}),
    "escaped pointers": doubling("anyOf", "#/%24defs/d{}".format, lambda _: {}),
    "anchors": doubling("oneOf", "#a{}".format, lambda n: {"$anchor": f"a{n}"}),
    "ids": doubling("allOf", "urn:part:{}".format, lambda n: {"$id": f"urn:part:{n}"}),
    "unevaluated": nested(
        30, {}, lambda s: {"anyOf": [{"properties": {"a": s}}], "unevaluatedProperties": False}
    ),
    "patterns": {"allOf": [{"pattern": f"\\p{{L}}{{{200 - n}}}"} for n in range(100)]},
    "parts": {"prefixItems": [{}] * 20_000},
}


@pytest.mark.parametrize("schema", EXPLOSIVE.values(), ids=EXPLOSIVE)
def test_a_schema_that_can_explode_is_refused_and_is_harmless_if_it_is_stored(schema):
    with pytest.raises(Fault, match=r"more than 10000 parts|too long to compile"):
        schemas.check_schema("schema", json.dumps(schema))
    assert problem(schema, {}).startswith("it cannot be checked")


async def test_such_a_schema_is_refused_from_a_client_and_from_an_mcp_server(serve):
    client, _ = await serve()
    text = json.dumps(EXPLOSIVE["pointers"])
    for fields in (
        {"options": {"output_schema_json": text}},
        {"agent": {"client_tools": [{"name": "t", "parameters_json": text}]}},
    ):
        assert "10000 parts" in (await refusal(client.run("hi", **fields))).details()

    async def listed(_):
        names = ("pointers", "patterns")
        return {"tools": [{"name": name, "inputSchema": EXPLOSIVE[name]} for name in names]}

    sifted = await listing.sift(Request("tools/list"), listed)
    set_aside, described = sifted["tools"]
    assert "10000 parts" in str(set_aside["_meta"])
    assert "must match" in described["inputSchema"]["allOf"][0]["description"]


@dataclass
class Request:
    method: str


async def test_an_mcp_result_says_where_its_blocks_are_cut():
    async def answer(_):
        return {"content": [{"type": "text", "text": "a"}] * (2 * content.MAX_BLOCKS)}

    blocks = (await content.mend(Request("tools/call"), answer))["content"]
    assert len(blocks) == content.MAX_BLOCKS + 1
    assert "at most 10000 blocks" in blocks[-1]["text"]


@pytest.mark.parametrize("keyword", ["allOf", "anyOf"])
def test_a_deep_value_of_a_recursive_schema_is_judged_rightly(keyword):
    options = [{"type": "array", "items": {"$ref": "#"}, "maxItems": n} for n in (2, 3, 4)]
    deep = nested(60, [], lambda inner: [inner])
    assert problem({keyword: options}, deep) is None
    assert "does not fit" in problem({keyword: options}, [deep, 1])
    assert "does not fit" in problem({keyword: options}, nested(60, 1, lambda inner: [inner]))


def test_a_large_value_is_told_its_first_fault():
    rows = {"items": {"properties": {"a": {"anyOf": [{"type": "string"}, {"type": "null"}]}}}}
    assert problem(rows, [{"a": "x"}] * 20_000) is None
    assert problem(rows, [{"a": "x"}] * 20_000 + [{"a": 1}]).startswith("at /20000/a: ")
    assert problem({"items": False}, [1] * 90_000) == "at /0: False schema does not allow 1"


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"pattern": "a[ab]{2000}c"}, "ab" * 50_000),
        ({"propertyNames": {"pattern": "(?=.*c)a"}}, {"ab" * 50_000: 1}),
        ({"items": {"pattern": "^(a*)*\\1b$"}}, ["a" * 40] * 10_000),
        ({"items": {"enum": [{"a": n} for n in range(5000)]}}, [{"a": 4999}] * 10_000),
        ({"items": {"multipleOf": 0.1}}, [10**4000] * 500),
        ({"items": {"allOf": [{"minimum": -n} for n in range(5000)]}}, [1] * 50_000),
    ],
    ids=["states", "lookahead", "backtracking", "enum", "fractions", "wide"],
)
def test_a_value_that_would_take_too_long_to_check_is_refused(schema, value):
    assert "send less at once" in problem(schema, value)


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"items": {"pattern": r"^(?!\.)(?!.*\.\.)[\w.]+@[\w.]+$"}}, ["a.b@example.com"] * 1000),
        ({"pattern": "^[A-Za-z0-9+/]*={0,2}$"}, "a" * 8_000_000),
        ({"pattern": r"^[\s\S]{0,10000}$"}, "a" * 10_000),
        ({"pattern": "^((?!secret).)*$"}, "a" * 20_000),
        ({"items": {"enum": [f"code {n}" for n in range(5000)]}}, ["code 7"] * 50_000),
        ({"$ref": "http://json-schema.org/draft-07/schema#"}, {"items": {"type": "string"}}),
    ],
    ids=["emails", "base64", "length", "lookahead", "enum", "draft"],
)
def test_ordinary_schemas_take_large_values(schema, value):
    assert problem(schema, value) is None


def test_values_are_counted_outside_strings_only():
    chance = random.Random(1)
    texts = ["".join(chance.choices(',[{"\\é', k=50_000)) for _ in range(10)]
    most = [*texts, *[0] * (schemas.MAX_VALUES - len(texts))]
    assert problem({}, most) is None
    assert problem({}, [*most, 0]) == "it holds more than 100000 values"


class Match(BaseModel):
    field: str

    @field_validator("field")
    @classmethod
    def lowered(cls, field):
        return field.lower()


class Group(BaseModel):
    args: list["Group | Negation | Match"]
    op: Literal["and", "or"]


class Negation(BaseModel):
    model_config = ConfigDict(str_strip_whitespace=True)
    args: list["Group | Negation | Match"]
    op: Literal["not"] = "not"
    default: str = ""


class Left(BaseModel):
    args: list["Left | Right"]


class Right(BaseModel):
    args: list["Left | Right"]


@dataclass
class Up:
    args: "list[Up | Down]"


@dataclass
class Down:
    args: "list[Up | Down]"


async def query(where: Group | Negation | Match) -> str:
    depth = 0
    while isinstance(where, Negation):
        (where,), depth = where.args, depth + 1
    return f"{where.field} under {depth}"


async def test_a_tool_gets_arguments_that_are_many_unions_deep(serve):
    calls = [Call("query", {"where": negated(40, leaf)}) for leaf in ({"field": "A"}, {})]
    tools = {"query": {"python": f"{__name__}:query"}}
    agents = {"default": {"tools": ["query"]}}
    client, _ = await serve([Reply(calls=calls), "done"], tools=tools, agents=agents)
    assert (await client.run("go")).turn.result.text == "done"
    results = {event.tool_finished.result.content for event in await client.events()}
    assert "a under 40" in results
    assert any("the arguments are invalid" in each for each in results)


def test_a_chosen_option_keeps_its_settings_and_names_its_faults():
    def bound(inner):
        return Function(query).bind(json.dumps({"where": {"args": [inner], "op": "or"}}))

    (inner,) = bound({"args": [], "default": " x "}).keywords["where"].args
    assert inner == Negation(args=[], default="x")
    with pytest.raises(ValueError, match=r"args\.0\.Match\.field: Input should be a valid string"):
        bound({"field": 1})


@pytest.mark.parametrize("kind", [Left, Up])
def test_unions_that_nothing_tells_apart_are_given_up(kind):
    def walk(tree: kind): ...

    def bound(depth, leaf):
        tree = nested(depth, leaf, lambda inner: {"args": [inner]})
        return Function(walk).bind(json.dumps({"tree": tree}))

    assert isinstance(bound(6, {"args": []}).keywords["tree"], kind)
    with pytest.raises(ValueError, match="nest too deeply"):
        bound(40, {"args": [1]})


@pytest.mark.parametrize("charset", ["utf-8", "utf-16", "utf-16-be", "gb18030"])
def test_text_reads_the_same_wherever_its_pieces_are_cut(charset):
    for shift in range(9):
        text = "a" * shift + "語😀\r\n" * (PIECE_SIZE // 6) + "\r"
        assert files.decode(text.encode(charset), charset) == text.replace("\r\n", "\n")


def test_a_bad_byte_in_a_later_piece_is_named():
    with pytest.raises(files.Unreadable, match=f"see byte {PIECE_SIZE}$"):
        files.decode(b"a" * (PIECE_SIZE - 1) + b"\xc3(")


def test_a_request_that_is_written_in_pieces_is_the_same_json():
    text, data = 'é"\0' * PIECE_SIZE, random.randbytes(2 * PIECE_SIZE + 1)
    raw = msgspec.Raw(json.dumps([math.pi] * 100_000))
    value = with_long_texts({"a": [text, "\0"]}) | {"b": Base64(data, "x,"), "c": Long(raw)}
    assert json.loads(written(value)) == {
        "a": [text, "\0"],
        "b": "x," + base64.b64encode(data).decode(),
        "c": [math.pi] * 100_000,
    }


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses", "anthropic"])
async def test_a_large_request_reaches_the_model_whole(serve, every_pause, api):
    client, model = await serve([Reply("seen", usage=(1, 1))], api=api)
    text, image = "λέξη " * 200_000, b"\x89PNG" + random.randbytes(3 * PIECE_SIZE)
    message = {"text": text, "attachments": [{"media_type": "image/png", "data": image}]}
    assert (await client.RunTurn(agent={}, input=message)).turn.result.text == "seen"
    request = model.requests[-1]
    assert request.messages[-1].text == text
    assert base64.b64encode(image).decode() in json.dumps(request.body)
