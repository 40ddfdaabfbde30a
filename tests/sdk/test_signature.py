import dataclasses
import datetime
import decimal
import enum
import json
import uuid
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import jsonschema_rs
import pydantic
import pytest

import sojourn


class Colour(enum.Enum):
    RED = "red"


class Filter(TypedDict):
    name: str
    since: "NotRequired[datetime.date]"


@dataclasses.dataclass
class Point:
    x: float
    y: float = 0


class Tree(pydantic.BaseModel):
    children: list["Tree"] = []


@dataclasses.dataclass
class Chain:
    rest: "Chain | None"


def taking(hint):
    def tool(value):
        return value

    tool.__annotations__ = {"value": hint}
    return sojourn.Tool(tool)


def allows(tool, value):
    return jsonschema_rs.is_valid(json.loads(tool.definition.parameters_json), {"value": value})


@pytest.mark.parametrize(
    ("hint", "sent", "received", "wrong"),
    [
        (str, "a", "a", 1),
        (int, 2**70 + 1, 2**70 + 1, True),
        (int, 2.0, 2, 2.5),
        (float, 2, 2.0, "2"),
        (float, 2**70 + 1, float(2**70), None),
        (bool, False, False, 0),
        (int | None, None, None, "a"),
        (int | str, "1", "1", []),
        (Literal["a", "b"], "b", "b", "c"),
        (Colour, "red", Colour.RED, "RED"),
        (list[Colour], ["red"], [Colour.RED], "red"),
        (tuple[int, ...], [1], (1,), ["a"]),
        (set[str], ["a"], {"a"}, {}),
        (dict[str, Point], {"a": {"x": 1}}, {"a": Point(1)}, {"a": {"z": 1}}),
        (Filter, {"name": "a"}, {"name": "a"}, {}),
        (datetime.date, "2020-02-29", datetime.date(2020, 2, 29), 1),
        (uuid.UUID, str(uuid.UUID(int=1)), uuid.UUID(int=1), 1),
        (decimal.Decimal, "0.10", decimal.Decimal("0.10"), 0.1),
        (list[Tree], [{"children": [{}]}], [Tree(children=[Tree()])], [{"children": 1}]),
    ],
)
def test_the_schema_and_the_conversion_agree(hint, sent, received, wrong):
    tool = taking(hint)
    value = tool.bind(json.dumps({"value": sent}))()
    assert (value, type(value)) == (received, type(received))
    assert allows(tool, sent)
    assert not allows(tool, wrong)
    with pytest.raises(ValueError):
        tool.bind(json.dumps({"value": wrong}))


def test_a_function_describes_itself():
    def find(query: Annotated[str, "What to find"], extra: Any = None, *, limit=3):
        """Finds things."""

    definition = sojourn.Tool(find, review=True, timeout="1m30s").definition
    assert (definition.name, definition.description) == ("find", "Finds things.")
    assert (definition.needs_review, definition.timeout.seconds) == (True, 90)
    assert json.loads(definition.parameters_json) == {
        "type": "object",
        "properties": {
            "query": {"type": "string", "description": "What to find"},
            "extra": {},
            "limit": {},
        },
        "required": ["query"],
        "additionalProperties": False,
    }


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: taking(bytes), "has no JSON form"),
        (lambda: taking(dict[int, str]), "has no JSON form"),
        (lambda: taking(Chain), "contains itself"),
        (lambda: taking("Missing"), "'Missing' is not defined"),
        (lambda: sojourn.Tool(lambda *values: 0), "'values' must be an ordinary named one"),
        (lambda: sojourn.Tool("refund"), "must be a function"),
        (lambda: sojourn.AsyncClient().session(tools=[taking(int), taking(str)]), "two tools"),
    ],
)
def test_what_cannot_be_a_tool_is_refused(make, message):
    with pytest.raises(sojourn.InvalidArgumentError, match=message):
        make()


def test_two_models_of_one_name_are_not_confused():
    def holder(kind):
        return pydantic.create_model("Holder", item=pydantic.create_model("Item", value=kind))

    with pytest.raises(sojourn.InvalidArgumentError, match="two different types are named Item"):
        taking(holder(int) | holder(str))
