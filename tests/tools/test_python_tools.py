"""Python functions as tools: schemas, arguments, results and reviews."""

from __future__ import annotations

import asyncio
import dataclasses
import datetime
import enum
import json
import socket
import sys
from typing import Annotated

import jsonschema_rs
import pydantic
import pytest

from sojourn_server.config import load
from sojourn_server.errors import StartupError
from sojourn_server.hooks import Context
from sojourn_server.tools import Image, Toolbox
from sojourn_server.tools.results import MAX_RESULT_BYTES
from tests.tools.support import CONTEXT, FAILED, SUCCEEDED, UNKNOWN, call


def tool(function, name="t", **keys):
    return Toolbox(load({"tools": {name: {"python": function, **keys}}})).tools[name]


def returning(value):
    return call(tool(lambda: value))


class Speed(enum.Enum):
    SLOW = "slow"
    FAST = "fast"


@dataclasses.dataclass
class Item:
    sku: str
    parts: list[Item] = dataclasses.field(default_factory=list)


class Address(pydantic.BaseModel):
    city: str

    @pydantic.field_validator("city")
    @classmethod
    def check(cls, city):
        return sys.exit("closed") if city == "Atlantis" else city


def ship(
    where: Context,
    order: Annotated[int, pydantic.Field(description="The order's number.")],
    items: list[Item],
    to: Address,
    speed: Speed = Speed.SLOW,
    day: datetime.date | None = None,
    tries: int = pydantic.Field(2, ge=1),
) -> OnlyForTypeCheckers:  # noqa: F821
    """Ships an order.

    It cannot be called back.
    """
    assert (where, tries) == (CONTEXT, 2)
    return [order + 1, items[0].parts[0].sku, to.city, speed.name, day.year]


SHIPMENT = {
    "order": 2**70,
    "items": [{"sku": "a", "parts": [{"sku": "b"}]}],
    "to": {"city": "Oslo"},
    "day": "2030-01-02",
}


def test_the_definition_comes_from_the_signature():
    definition = tool(ship).definition
    schema = json.loads(definition.parameters_json)
    assert definition.description == "Ships an order.\n\nIt cannot be called back."
    assert schema["type"] == "object"
    assert list(schema["properties"]) == ["order", "items", "to", "speed", "day", "tries"]
    assert schema["required"] == ["order", "items", "to"]
    assert schema["properties"]["order"] == {
        "type": "integer",
        "description": "The order's number.",
    }
    assert schema["properties"]["speed"]["default"] == "slow"
    assert jsonschema_rs.is_valid(schema, SHIPMENT)
    assert not jsonschema_rs.is_valid(schema, SHIPMENT | {"where": {}})
    assert json.loads(tool(lambda: None).definition.parameters_json)["properties"] == {}


async def test_arguments_arrive_as_their_types():
    result = await call(tool(ship), **SHIPMENT)
    assert json.loads(result.content) == [2**70 + 1, "b", "Oslo", "SLOW", 2030]


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"day": "2030-02-31"}, "day: "),
        ({"where": "mine"}, "where: "),
        ({"to": {"city": "Atlantis"}}, "SystemExit: closed"),
        ({"to": {"city": "\ud800"}}, "to: Invalid JSON"),
    ],
)
async def test_arguments_that_do_not_convert_fail_the_call(change, problem):
    result = await call(tool(ship), **SHIPMENT | change)
    assert result.outcome == FAILED
    assert result.content.startswith(f"Invalid arguments: {problem}")


async def test_a_parameter_may_have_any_name():
    async def function(self: int, timeout: int, context: int, model_config: int, _x: int):
        return [self, timeout, context, model_config, _x]

    result = await call(tool(function), self=1, timeout=2, context=3, model_config=4, _x=5)
    assert result.content == "[1, 2, 3, 4, 5]"


async def test_bytes_and_images_become_attachments():
    binary = await returning(b"\0\xff")
    assert binary.content == "[Attached: application/octet-stream, 2 bytes]"
    assert binary.attachments[0].data == b"\0\xff"
    mixed = await returning(["A chart", Image(b"png", "image/png"), {"rows": 2}])
    assert mixed.content == 'A chart\n[Attached: image/png, 3 bytes]\n{"rows": 2}'
    assert [(a.data, a.media_type) for a in mixed.attachments] == [(b"png", "image/png")]
    with pytest.raises(ValueError, match="media_type must be one of"):
        Image(b"png", "png")


async def test_a_result_is_whole_up_to_the_limit_and_says_where_it_was_cut():
    assert (await returning("é" * 5_000_000)).content == "é" * 5_000_000
    image = Image(b"png", "image/png")
    for value in ("€" * (MAX_RESULT_BYTES // 2), bytes(MAX_RESULT_BYTES + 1), [image] * 101):
        result = await returning(value)
        assert result.outcome == SUCCEEDED
        assert result.ByteSize() <= MAX_RESULT_BYTES
        assert result.content.endswith("at most 32 MiB and 100 files]")


async def test_a_tool_that_raises_has_failed_and_one_that_hangs_is_unknown():
    exited = await call(tool(lambda: sys.exit("no stock")))
    assert (exited.outcome, exited.content) == (FAILED, "SystemExit: no stock")
    hung = await call(tool(asyncio.Event().wait, timeout=0.01))
    assert hung.outcome == UNKNOWN
    assert "may or may not have taken effect" in hung.content


async def test_a_review_predicate_decides_and_one_that_fails_means_yes():
    def large(arguments, context: Context):
        return arguments["amount"] > 100 and context.tenant == "acme"

    reviewed = tool(ship, review=large)
    calls = [{"amount": 5}, {"amount": 500}, {}]
    assert [await reviewed.review_if(each, CONTEXT) for each in calls] == [False, True, True]
    assert await tool(ship, review=lambda arguments: None).review_if({}, CONTEXT)
    assert not reviewed.review
    assert (tool(ship, review="always").review, tool(ship).review) == (True, False)


def takes_a_socket(link: socket.socket): ...
def takes_the_unknown(it: Missing): ...  # noqa: F821


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("t", {"python": "no_such_module:f"}, "tools.t.python: cannot import"),
        ("t", {"python": lambda *args, **kwargs: 1}, "tools.t.python: .*functools.wraps"),
        ("t", {"python": takes_a_socket}, "tools.t.python: .* no JSON Schema.*socket"),
        ("t", {"python": takes_the_unknown}, "tools.t.python: the type of 'it'.*Missing"),
        ("t", {"review": "writes"}, "tools.t: review must be"),
        ("t", {"review": lambda order, amount: True}, "tools.t.review: .* as one dict"),
        ("a.b", {}, "tools.a.b: a tool's name is"),
        ("load_skill", {}, "tools.load_skill: .* built-in"),
    ],
)
def test_a_bad_section_is_refused_by_name(name, keys, message):
    with pytest.raises(StartupError, match=message):
        Toolbox(load({"tools": {name: {"python": ship} | keys}}))
