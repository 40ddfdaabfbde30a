"""Functions as people write them, each with a call and what the model must get from it."""

from __future__ import annotations

import asyncio
import dataclasses
import datetime
import enum
import functools
import socket
import sqlite3
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import aiosqlite
import pandas
import pydantic

import sojourn

if TYPE_CHECKING:
    from decimal import Decimal

    from sojourn import Context

KEY = "made-up-key-123"


class Sample(NamedTuple):
    function: Any
    arguments: dict | str
    offered: list[str]
    content: str
    failed: bool = False


def orders(api_key: str, query: str, customer: str, limit: int = 3, **filters: str):
    """Finds orders.

    Args:
        api_key: The shop's key.
        query: What to find.
    """
    if query == "fail":
        raise ConnectionError(f"{api_key} was refused by postgres://app:hunter2@db/shop")
    return [query, customer, limit, filters]


def passing(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def by_position(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)

    return wrapper


def with_key(function):
    @functools.wraps(function)
    def wrapper(query):
        return function(KEY, query, "mine")

    return wrapper


class Shop:
    def __call__(self, item: str):
        return f"sold {item}"

    @passing
    async def due(self, day: datetime.date, where: Context) -> Decimal:
        return f"{day.year} {where.agent} {where.turn}"

    @classmethod
    def kind(cls, loud: bool):
        return cls.__name__.upper() if loud else cls.__name__

    mine = functools.partialmethod(lambda self, owner, item: [owner, item], "me")


@dataclasses.dataclass
class Ticket:
    title: str
    tags: list[str] = dataclasses.field(default_factory=list)


class Patch(pydantic.BaseModel):
    name: str | None = None
    email: str | None = None
    tags: list[str] = pydantic.Field(default_factory=list)


def mixed(a: int, b: int = 2, /, c: int = 3, *rest: int, d: int = 4):
    return [a, b, c, rest, d]


def update(patch: Patch, origin: Annotated[str, pydantic.Field(alias="from")] = "web"):
    return [patch.model_dump(exclude_unset=True), origin]


def bounded(count: int = pydantic.Field(2, ge=1), span: datetime.timedelta | None = None):
    return [count, span]


SHARED, UNSET, LINK = {}, object(), socket.socket.__new__(socket.socket)


def defaults(store: dict = SHARED, mark=UNSET, link: socket.socket = LINK, note: str = None):  # noqa: RUF013
    return [store is SHARED, mark is UNSET, link is LINK, note]


def rows():
    database = sqlite3.connect(":memory:")
    database.row_factory = sqlite3.Row
    return database.execute("select 1 as id, 'a' as name")


def counting(to: int):
    yield from range(to)


async def counting_slowly(to: int):
    for number in range(to):
        await asyncio.sleep(0)
        yield number


def failing_midway():
    yield 1
    raise LookupError("no more")


async def table():
    return pandas.DataFrame({"town": ["Alby"], "units": [4711]})


def chart():
    return ["A chart", sojourn.Image(b"png", "image/png")]


class Settings(pydantic.BaseModel):
    name: str | None = None
    active: bool = True
    priority: int = 3


def configure(changes: list[Settings]):
    return [each.model_dump(exclude_unset=True) for each in changes]


async def rows_on_the_loop():
    return sqlite3.connect(":memory:").execute("select 1 as id")


async def rows_within(count: int):
    query = "with n(i) as (select 1 union all select i + 1 from n limit ?) select i from n"
    cursor = sqlite3.connect(":memory:").execute(query, [count])
    return {"last": (i for (i,) in cursor if i == count or i < 0)}


async def rows_awaited():
    database = await aiosqlite.connect(":memory:")
    cursor = await database.execute("select 1 as id")

    class Closing(aiosqlite.Cursor):
        async def __aiter__(self):
            async for row in cursor:
                yield row
            await database.close()

    return Closing(database, cursor._cursor)


async def failing_slowly():
    yield datetime.date(2026, 1, 2)
    raise LookupError("no more")


def summing_up():
    yield 1
    return "done"


class State(enum.Enum):
    OPEN = enum.auto()
    CLOSED = enum.auto()


def reopen(state: State):
    return state


class Gateway:
    def __init__(self):
        self.api_key = "made-up-of-self"
        self._client = {"headers": {"Authorization": "made-up-of-client"}}

    def charge(self):
        held = self.api_key, self._client["headers"]["Authorization"], SHOP_TOKEN
        raise PermissionError(" and ".join(held))


SHOP_TOKEN = "made-up-of-module"


def declined():
    error = RuntimeError()
    error.code, error.body = 402, {"why": "declined", "token": "made-up"}
    raise error from OSError("no funds")


MINE = functools.partial(orders, KEY, customer="mine")
FOUND = '["x", "mine", 3, {}]'
YIELDED = "LookupError: no more\nBefore that, it had yielded:\n"
SAMPLES = {
    "partial": Sample(MINE, {"query": "x"}, ["query", "limit"], FOUND),
    "partial_overridden": Sample(
        MINE,
        {"query": "x", "customer": "another"},
        ["query", "limit"],
        "Invalid arguments: customer: there is no such field",
        failed=True,
    ),
    "partial_renamed": Sample(
        functools.update_wrapper(functools.partial(orders, KEY, customer="mine"), orders),
        {"query": "x"},
        ["query", "limit"],
        FOUND,
    ),
    "partial_decorated": Sample(passing(MINE), {"query": "x"}, ["query", "limit"], FOUND),
    "partial_failing": Sample(
        MINE,
        {"query": "fail"},
        ["query", "limit"],
        "ConnectionError: [secret] was refused by postgres://app:[secret]@db/shop",
        failed=True,
    ),
    "keywords": Sample(
        MINE, {"query": "x", "size": "L"}, ["query", "limit"], '["x", "mine", 3, {"size": "L"}]'
    ),
    "supplying_decorator": Sample(with_key(orders), {"query": "x"}, ["query"], FOUND),
    "positional_decorator": Sample(by_position(counting), {"to": 1}, ["to"], "[0]"),
    "cached": Sample(functools.cache(Shop.kind), {"loud": False}, ["loud"], "Shop"),
    "method": Sample(Shop().due, {"day": "2026-03-04"}, ["day"], "2026 default 1"),
    "class_method": Sample(Shop.kind, {"loud": "true"}, ["loud"], "SHOP"),
    "partial_method": Sample(Shop().mine, {"item": 1}, ["item"], '["me", 1]'),
    "instance": Sample(Shop(), {"item": "tea"}, ["item"], "sold tea"),
    "dataclass": Sample(Ticket, {"title": "a"}, ["title", "tags"], '{"title": "a", "tags": []}'),
    "model": Sample(
        Patch, {"name": "a"}, ["name", "email", "tags"], '{"name": "a", "email": null, "tags": []}'
    ),
    "lambda": Sample(lambda x, y=2: x * y, {"x": 4}, ["x", "y"], "8"),
    "builtin": Sample(divmod, {"x": 7, "y": 2}, ["x", "y"], "[3, 1]"),
    "positional": Sample(mixed, {"a": 1, "d": 5}, [*"abc", "rest", "d"], "[1, 2, 3, [], 5]"),
    "variadic": Sample(mixed, {"a": 1, "rest": [9]}, [*"abc", "rest", "d"], "[1, 2, 3, [9], 4]"),
    "patch": Sample(
        update, {"patch": {"name": "a"}, "from": "app"}, ["patch", "from"], '[{"name": "a"}, "app"]'
    ),
    "field": Sample(bounded, {"span": "PT1M"}, ["count", "span"], '[2, "PT60S"]'),
    "defaults": Sample(defaults, {}, ["store", "mark", "note"], "[true, true, true, null]"),
    "encoded_twice": Sample(bounded, '"{\\"count\\": \\"5\\"}"', ["count", "span"], "[5, null]"),
    "null": Sample(bounded, {"count": None}, ["count", "span"], "[2, null]"),
    "cursor": Sample(rows, {}, [], '[{"id": 1, "name": "a"}]'),
    "generator": Sample(counting, {"to": 3}, ["to"], "[0, 1, 2]"),
    "async_generator": Sample(counting_slowly, {"to": 3}, ["to"], "[0, 1, 2]"),
    "failing_generator": Sample(failing_midway, {}, [], f"{YIELDED}[1]", failed=True),
    "failing_async_generator": Sample(failing_slowly, {}, [], f'{YIELDED}["2026-01-02"]', True),
    "returning_generator": Sample(summing_up, {}, [], '[1, "done"]'),
    "patch_with_defaults": Sample(
        configure,
        {"changes": [{"name": "x"}, {"active": True}]},
        ["changes"],
        '[{"name": "x"}, {"active": true}]',
    ),
    "async_cursor": Sample(rows_on_the_loop, {}, [], '[{"id": 1}]'),
    "async_cursor_within": Sample(rows_within, {"count": 500}, ["count"], '{"last": [500]}'),
    "awaited_cursor": Sample(rows_awaited, {}, [], '[{"id": 1}]'),
    "numbered_enum": Sample(reopen, {"state": 2}, ["state"], '{"name": "CLOSED", "value": 2}'),
    "method_failing": Sample(
        Gateway().charge, {}, [], "PermissionError: [secret] and [secret] and [secret]", failed=True
    ),
    "wordless_failure": Sample(
        declined,
        {},
        [],
        'RuntimeError: code=402, body={"why": "declined", "token": [secret]}, '
        "caused by OSError: no funds",
        failed=True,
    ),
    "table": Sample(table, {}, [], '[{"town": "Alby", "units": 4711}]'),
    "image": Sample(chart, {}, [], "A chart\n[Attached: image/png, 3 bytes]"),
    "formless": Sample(
        lambda: object(),
        {},
        [],
        "[The tool ran, but this is left out of its result: "
        "a value of type object, which has no JSON form]",
    ),
}
