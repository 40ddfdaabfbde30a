"""An object's data is shown or named, and one rule hides the secrets of every kind of object."""

import collections
import dataclasses
import email.message
import enum
import json
import sqlite3
import tempfile

import httpx
import pydantic
import pytest

from sojourn.adapter import result_of
from sojourn.adapter.values import exact

PNG = b"\x89PNG\r\n\x1a\n\x00"
State = enum.IntEnum("State", "OPEN CLOSED")


def written(value):
    return json.loads(result_of(value).content)


def make(base=object, *content, members=None, **attributes):
    value = type("Made", (base,), {"__module__": __name__, **(members or {})})(*content)
    vars(value).update(attributes)
    return value


def query(statement):
    return sqlite3.connect(":memory:").execute(statement)


class Ticket(pydantic.BaseModel):
    state: State


TEXT = {"__str__": lambda self: "12.50 EUR"}
TOTAL = {"total": property(lambda self: self._total)}


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (
            make(members=TEXT, _cents=1250, currency="EUR"),
            {"currency": "EUR", "__str__": "12.50 EUR", "__left_out__": ["_cents"]},
        ),
        (make(members=TEXT | TOTAL, _total=3), {"total": 3, "__str__": "12.50 EUR"}),
        (make(members=TEXT, _cents=1250), "12.50 EUR"),
        (make(id=1, _note="x", _cache=None), {"id": 1, "__left_out__": ["_note"]}),
        (httpx.URL("https://shop.example/a"), "https://shop.example/a"),
        (make(list, [1], next="p2"), {"items": [1], "next": "p2"}),
        (make(list, [1], members=TOTAL, _total=9), {"items": [1], "total": 9}),
        (make(dict, {"a": 1}, total=9), {"items": {"a": 1}, "total": 9}),
        (make(dict, {"a": 1}, a=1), {"a": 1}),
        (make(collections.UserDict, {"a": 1}), {"a": 1}),
        (make(collections.UserList, [1], total=9), {"items": [1], "total": 9}),
        (query("select 1 as id, 5 as total"), [{"id": 1, "total": 5}]),
        (query("select 1 as id, 2 as id"), [[["id", 1], ["id", 2]]]),
        (query("create table t(a)"), {"rowcount": -1}),
        (Ticket(state=2), {"state": {"name": "CLOSED", "value": 2}}),
        (httpx.Response(200, content="Grüße".encode()), {"status_code": 200, "text": "Grüße"}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_nothing_is_dropped_in_silence(value, expected):
    assert written(value) == expected


def test_a_broken_str_costs_only_the_text():
    shown = written(make(members={"__str__": lambda self: self.gone}, id=1))
    assert shown["id"] == 1 and "raised AttributeError" in shown["__str__"]


def test_a_mail_has_its_body():
    mail = email.message.EmailMessage()
    mail["Subject"] = "Order 7"
    mail.set_content("Bitte zurückzahlen")
    assert written(mail)["headers"]["Subject"] == "Order 7"
    assert written(mail)["body"] == "Bitte zurückzahlen\n"
    mail.add_attachment(PNG, "image", "png")
    assert [file.data for file in result_of(mail).attachments] == [PNG]
    assert "Bitte zurückzahlen" in result_of(mail).content


@pytest.mark.parametrize(("kind", "data"), [("image/png", PNG), ("application/pdf", b"%PDF-1.4")])
def test_a_response_that_holds_a_file_attaches_it(kind, data):
    result = result_of(httpx.Response(200, content=data, headers={"content-type": kind}))
    assert [file.data for file in result.attachments] == [data]
    assert kind in result.content


def test_a_file_that_was_just_written_is_read_from_its_start():
    with tempfile.TemporaryFile("w+") as text, tempfile.NamedTemporaryFile() as image:
        text.write("report")
        image.write(PNG)
        assert written(text) == "report"
        assert [file.data for file in result_of(image).attachments] == [PNG]


LOGIN = {"password": "hunter2", "url": "https://app:hunter2@db/a?sig=1", "page_token": "p2"}
Plain = lambda **fields: make(**fields)  # noqa: E731
Record = dataclasses.make_dataclass("Record", LOGIN)
Model = pydantic.create_model("Model", **dict.fromkeys(LOGIN, str))


@pytest.mark.parametrize("kind", [Plain, Record, Model, collections.namedtuple("Row", LOGIN)])
def test_a_secret_field_is_hidden_in_every_kind_of_object(kind):
    hidden = {key: value.replace("hunter2", "[secret]") for key, value in LOGIN.items()}
    assert written(kind(**LOGIN)) == hidden


def test_within_a_model_fields_are_hidden_and_keys_are_not():
    outer = pydantic.create_model("Outer", users=dict[str, list[Model]], asked=dict)
    shown = written(outer(users={"a": [LOGIN]}, asked=LOGIN))
    assert shown["users"]["a"][0]["password"] == "[secret]"
    assert shown["asked"] == written(LOGIN) == LOGIN


def test_an_objects_text_does_not_give_its_secret_away():
    client = make(members={"__str__": lambda self: f"as {self._token}"}, id=1, _token="hunter2")
    assert written(client)["__str__"] == "as [secret]"


def test_a_default_is_written_as_it_is():
    assert exact([Record(**LOGIN), Model(**LOGIN), State.OPEN]) == [LOGIN, LOGIN, 1]
