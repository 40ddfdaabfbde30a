"""Whatever a function returns or raises, the model gets its content or is told what is missing."""

import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import io
import ipaddress
import itertools
import json
import sqlite3
import sys
import types
import uuid
from pathlib import Path

import httpx
import numpy
import pandas
import pydantic
import pytest

import sojourn
from sojourn import adapter
from sojourn import v1 as pb
from sojourn.adapter import failure_of, result_of
from tests.tools.support import CONTEXT, SUCCEEDED

DAY = datetime.date(2026, 1, 2)
SALES = pandas.DataFrame({"town": ["Alby", "Brora"], "units": [4711, 815]})


class Account:
    def __init__(self):
        self.id, self.api_key, self._balance = 7, "made-up", 5

    @property
    def balance(self):
        return self._balance

    def __str__(self):
        return "an account"


class Slotted:
    __slots__ = ("x",)

    def __init__(self):
        self.x = 1


class Page:
    def __init__(self):
        self.total = 9

    def __iter__(self):
        return iter("ab")


class Exporting:
    def to_pylist(self):
        return [{"a": 1}]


class Holder(pydantic.BaseModel, arbitrary_types_allowed=True):
    item: Slotted


class Hostile:
    def __iter__(self):
        sys.exit("no")


class Endless:
    left = right = property(lambda self: Endless())


def row(query):
    database = sqlite3.connect(":memory:")
    database.row_factory = sqlite3.Row
    return database.execute(query).fetchone()


def cycle():
    outer = {"name": "a"}
    outer["self"] = outer
    return outer


def nested(depth):
    return [nested(depth - 1)] if depth else []


@pytest.mark.parametrize(
    ("value", "written"),
    [
        (None, None),
        ([float("nan"), float("-inf"), 2**70], ["NaN", "-Infinity", 2**70]),
        ({1: {2}, DAY: 0, (1, 2): 3, None: 4}, {"1": [2], "2026-01-02": 0, "[1, 2]": 3, "null": 4}),
        ({1: "a", "1": "b"}, [["1", "a"], ["1", "b"]]),
        ([b"ok", b"\xff"], ["ok", {"base64": "/w=="}]),
        ([Path("/a"), decimal.Decimal("0.10"), fractions.Fraction(1, 3)], ["/a", "0.10", "1/3"]),
        ([uuid.UUID(int=0), ipaddress.ip_address("10.0.0.1")], [str(uuid.UUID(int=0)), "10.0.0.1"]),
        ([datetime.timedelta(2), -datetime.timedelta(seconds=1.5)], ["P2D", "-PT1.5S"]),
        (enum.Enum("Speed", {"FAST": "fast"}).FAST, "fast"),
        (collections.namedtuple("Point", "x y")(1, 2), {"x": 1, "y": 2}),
        ([collections.deque([1]), {"a": 1}.keys(), {"a": 1}.values()], [[1], ["a"], [1]]),
        ([map(str, range(2)), io.StringIO("text")], [["0", "1"], "text"]),
        (row("select 1 as id, 'a' as name"), {"id": 1, "name": "a"}),
        (row("select 1 as id, 2 as id"), [["id", 1], ["id", 2]]),
        (SALES, [{"town": "Alby", "units": 4711}, {"town": "Brora", "units": 815}]),
        (SALES.set_index("town")[1:], [{"town": "Brora", "units": 815}]),
        (SALES[1:], [{"index": 1, "town": "Brora", "units": 815}]),
        (SALES.groupby("town")["units"].sum(), {"Alby": 4711, "Brora": 815}),
        (pandas.Series([1, 2], index=["a", "a"]), [["a", 1], ["a", 2]]),
        (pandas.Series([pandas.Timestamp(DAY)]), {"0": "2026-01-02T00:00:00"}),
        ([pandas.NA, numpy.bool_(True), numpy.int64(3), numpy.float32(0.5)], [None, True, 3, 0.5]),
        (SALES[["units"]].dtypes, {"units": "int64"}),
        (ipaddress.ip_network("10.0.0.0/8"), "10.0.0.0/8"),
        (numpy.arange(4).reshape(2, 2), [[0, 1], [2, 3]]),
        (numpy.array([DAY], dtype="datetime64[ns]"), ["2026-01-02T00:00:00.000000000"]),
        (numpy.array([(1, 2.5)], dtype=[("n", int), ("x", float)]), [{"n": 1, "x": 2.5}]),
        (Exporting(), [{"a": 1}]),
        (pb.ToolNames(names=["a"]), {"names": ["a"]}),
        (Holder(item=Slotted()), {"item": {"x": 1}}),
        (pydantic.SecretStr("made-up"), "**********"),
        (types.SimpleNamespace(a=1), {"a": 1}),
        (Account(), {"id": 7, "api_key": "[secret]", "balance": 5, "__str__": "an account"}),
        (Page(), {"total": 9, "items": ["a", "b"]}),
        (httpx.Response(404, text="gone"), {"status_code": 404, "text": "gone"}),
        ([KeyError("k")], ["KeyError: 'k'"]),
        ([[1]] * 2, [[1], [1]]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_arrives_whole_as_strict_json(value, written):
    result = result_of(value)
    assert result.outcome == SUCCEEDED
    assert json.loads(result.content, parse_constant=pytest.fail) == written


def test_text_goes_as_it_is():
    assert result_of('"half" \ud83d, whole \ud83d\ude00\0').content == '"half" \ufffd, whole 😀\0'


@pytest.mark.parametrize(
    ("value", "missing", "kept"),
    [
        (object(), "a value of type object", ""),
        ({"paid": True, "then": print}, "a value of type builtin_function", '"paid": true'),
        (cycle(), "a reference back", '"name": "a"'),
        (nested(200), "nested more than 100 deep", "[[["),
        (itertools.count(), "all after the first 1000000 items", "999999"),
        (map(int, "1x"), "since reading it raised ValueError", "[1, "),
        (Hostile(), "since reading it raised SystemExit: no", ""),
        (Endless(), "all after the first 100000 objects", '"left"'),
        ([10**5000], "cannot be shown", ""),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_cannot_be_written_is_named_and_the_call_has_still_succeeded(value, missing, kept):
    result = result_of(value)
    note, _, rest = result.content.partition("\n")
    assert (result.outcome, note[:18]) == (SUCCEEDED, "[The tool ran, but")
    assert missing in note and kept in rest
    assert " at 0x" not in result.content


def test_an_image_is_attached_from_any_depth():
    result = result_of({"chart": sojourn.Image(b"png", "image/png")})
    assert result.content.startswith('{"chart": "[attachment 1]"}\n')
    assert [file.data for file in result.attachments] == [b"png"]


@pytest.mark.parametrize(
    "message",
    [
        "cannot reach postgresql://app:hunter2@db/shop",
        "cannot reach redis://:p@ss/hunter2@db:6379",
        "cannot clone https://hunter2hunter2hunter2@git.example/a",
        "cannot reach app:hunter2@tcp(db:3306)/shop",
        "401 for url 'https://api.example/v1?q=a&api_key=hunter2'",
        "403 for url https://files.example/a?sig=hunter2&v=1",
        "bad DSN: host=db password=hunter2 user=app",
        "bad DSN: Server=db;PWD={a; hunter2};Uid=app",
        "sent {'Authorization': 'Bearer hunter2'}",
        'sent {"client_secret": "my hunter2"}',
        "sent X-Api-Key: hunter2",
        "Command '['psql', '--password', 'hunter2']' failed",
        "the key sk-hunter2hunter2hunter2 is wrong",
        "nobody knows from-the-hunter2-environment",
    ],
)
def test_a_failure_holds_no_credentials(message, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "from-the-hunter2-environment")
    content = failure_of(OSError(message)).content
    assert content.startswith(f"OSError: {message[:4]}") and "[secret]" in content
    assert "hunter2" not in content


@pytest.mark.parametrize(
    "message",
    [
        "404 for http://shop.example:8080/users?email=a@b.example&page_token=5",
        "invalid token: expired",
        "Basic authentication is required",
        "max_tokens=5 is too few at 12:30",
    ],
)
def test_an_ordinary_failure_keeps_its_words(message):
    assert failure_of(OSError(message)).content == f"OSError: {message}"


async def test_the_traceback_is_logged_and_a_turns_secrets_go_nowhere(caplog):
    def lookup(fail: bool, context: sojourn.Context):
        if fail:
            raise OSError(f"{context.secrets['user']} was refused")
        return [context.secrets["user"], context]

    tool, context = sojourn.Tool(lookup), dataclasses.replace(CONTEXT, secrets={"user": "hunter2"})
    failed = await adapter.run(tool, '{"fail": true}', context)
    returned = await adapter.run(tool, '{"fail": false}', context)
    assert failed.content == "OSError: [secret] was refused"
    assert returned.content.startswith('["[secret]", {"session_id": "s1"')
    assert "in lookup" in caplog.text and "hunter2" not in caplog.text + returned.content
