import dataclasses
import datetime
import decimal
import enum
import functools
import json
import socket
import subprocess
import sys
import uuid
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, NewType, NotRequired, TypedDict

import jsonschema_rs
import pydantic
import pytest
from typing_extensions import TypeAliasType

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


class Span(NamedTuple):
    start: int
    end: int


Nested = TypeAliasType("Nested", "list[int | Nested]")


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
        (decimal.Decimal, "0.10", decimal.Decimal("0.10"), "a"),
        (decimal.Decimal, 0.1, decimal.Decimal("0.1"), True),
        (float | int, 2, 2, "2"),
        (Literal[1, 2], 1, 1, True),
        (tuple[int, str], [1, "a"], (1, "a"), [1]),
        (dict[int, str], {"1": "a"}, {1: "a"}, {"1": 1}),
        (bytes, "a", b"a", 1),
        (Path, "/a", Path("/a"), 1),
        (NewType("Id", int), 1, 1, "a"),
        (Nested, [1, [2]], [1, [2]], [1, ["a"]]),
        (Chain, {"rest": {"rest": None}}, Chain(Chain(None)), {"rest": {}}),
        (datetime.timedelta, "PT90S", datetime.timedelta(seconds=90), []),
        (Span, [1, 2], Span(1, 2), [1]),
        (Annotated[int, pydantic.Field(gt=0)], 1, 1, 0),
        (Annotated[str, pydantic.AfterValidator(str.upper)], "a", "A", 1),
        (list[Annotated[int, pydantic.Field(gt=0)]], [1], [1], [0]),
        (Annotated[int, object()], 1, 1, "a"),
        (Filter | Tree, {"name": "a"}, {"name": "a"}, 1),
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
            "extra": {"default": None},
            "limit": {"default": 3},
        },
        "required": ["query"],
        "additionalProperties": False,
    }


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: taking(socket.socket), "the type of 'value': it has no JSON Schema"),
        (lambda: taking("Missing"), "'Missing' is not defined.*TYPE_CHECKING"),
        (lambda: sojourn.Tool(lambda: 0), "a lambda has no name"),
        (lambda: sojourn.Tool(lambda *args, **kwargs: 0, name="f"), "functools.wraps"),
        (lambda: sojourn.Tool(functools.partial(taking, tint=1)), "unexpected keyword .*'tint'"),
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

    tool = taking(tuple[holder(int), holder(str)])
    assert allows(tool, [{"item": {"value": 1}}, {"item": {"value": "a"}}])
    assert not allows(tool, [{"item": {"value": 1}}, {"item": {"value": 1}}])


GOOGLE = """Finds things.

    Args:
        query (str): What to find,
            in plain words.
        limit: How many.

    Returns:
        The things.
    """
NUMPY = """Finds things.

    Parameters
    ----------
    query : str
        What to find,
        in plain words.
    limit : int, optional
        How many.

    Returns
    -------
    The things.
    """
SPHINX = """Finds things.

    :param str query: What to find,
        in plain words.
    :param limit: How many.
    :type limit: int
    :returns: The things.
    """


@pytest.mark.parametrize("doc", [GOOGLE, NUMPY, SPHINX], ids=["Google", "NumPy", "Sphinx"])
def test_a_docstring_describes_the_parameters(doc):
    def find(query, limit): ...

    find.__doc__ = doc
    definition = sojourn.Tool(find).definition
    assert json.loads(definition.parameters_json)["properties"] == {
        "query": {"description": "What to find, in plain words."},
        "limit": {"description": "How many."},
    }
    assert definition.description.startswith("Finds things.\n\n")
    assert definition.description.endswith("The things.")
    assert "How many" not in definition.description


def test_without_pydantic_only_the_types_that_need_it_are_refused():
    script = """
import dataclasses, datetime, pathlib, sys
sys.modules["pydantic"] = None
import sojourn
@dataclasses.dataclass
class Node:
    children: "list[Node]"
def plain(tree: Node, path: pathlib.Path, pair: tuple[int, str], day: datetime.date = None): ...
def timed(span: datetime.timedelta): ...
print(sojourn.Tool(plain).name)
try:
    sojourn.Tool(timed)
except sojourn.InvalidArgumentError as error:
    print(error)
"""
    plain, timed = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert plain == "plain"
    assert "the type of 'span'" in timed and timed.endswith("install pydantic")
