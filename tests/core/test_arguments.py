"""Arguments are read as their schema declares them, where there is one way to do so."""

import json

import pytest

from sojourn import v1 as pb
from sojourn_server.core.calls import arguments

INTEGER, TEXT = {"type": "integer"}, {"type": "string"}
CAT = {"properties": {"kind": {"const": "cat"}, "lives": INTEGER | {"default": 9}}}
DOG = {"properties": {"kind": {"const": "dog"}, "tricks": INTEGER | {"default": 0}}}
PATCH = {"properties": {"name": {"default": None}, "notify": {"default": True}}}
LEFT_OUT = object()


def read_text(text, declared):
    return arguments.read(text, declared).arguments_json


def call_of(text, declared):
    return pb.ToolCall(**arguments.read(text, declared)._asdict())


def schema(field, **more):
    return json.dumps({"type": "object", "properties": {"x": field}, **more})


@pytest.mark.parametrize(
    ("field", "sent", "read"),
    [
        (INTEGER, "5", 5),
        (INTEGER, " 5 ", 5),
        (INTEGER, "5.5", "5.5"),
        (INTEGER, "1,000", "1,000"),
        (INTEGER, "true", "true"),
        ({"type": "number"}, "-0.5", -0.5),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "False", False),
        ({"type": "boolean"}, "1", "1"),
        ({"enum": [1, 2]}, "2", 2),
        (TEXT, "5", "5"),
        (TEXT, 5, 5),
        ({"type": ["integer", "string"]}, "5", "5"),
        ({"anyOf": [INTEGER, {"type": "null"}]}, "5", 5),
        ({"type": "array", "items": INTEGER}, '["1", 2]', [1, 2]),
        ({"type": "array", "prefixItems": [TEXT, INTEGER]}, ["1", "1"], ["1", 1]),
        ({"type": "object", "additionalProperties": INTEGER}, '{"a": "1"}', {"a": 1}),
        ({"$ref": "#/$defs/count"}, "5", 5),
        (INTEGER, None, LEFT_OUT),
        (INTEGER | {"default": 3}, None, 3),
        ({"type": ["integer", "null"], "default": 3}, None, None),
        (INTEGER | {"default": 3}, LEFT_OUT, 3),
        ({"default": None}, LEFT_OUT, None),
        (TEXT | {"default": None}, LEFT_OUT, LEFT_OUT),
        (TEXT | {"default": "", "minLength": 1}, LEFT_OUT, LEFT_OUT),
        (TEXT | {"default": "***", "writeOnly": True}, LEFT_OUT, LEFT_OUT),
        ({"oneOf": [CAT, DOG]}, {"kind": "cat"}, {"kind": "cat", "lives": 9}),
        ({"anyOf": [CAT, DOG]}, {}, {}),
        ({"items": PATCH}, [{}], [{"notify": True}]),
    ],
)
def test_a_field_is_read_as_declared(field, sent, read):
    text = json.dumps({} if sent is LEFT_OUT else {"x": sent})
    declared = schema(field, **{"$defs": {"count": INTEGER}})
    reading = read_text(text, declared)
    found = json.loads(reading).get("x", LEFT_OUT)
    assert (found, type(found)) == (read, type(read))
    assert read_text(reading, declared) == reading


def test_null_stays_in_a_required_field_so_that_it_is_refused():
    assert read_text('{"x": null}', schema(INTEGER, required=["x"])) == '{"x": null}'


def test_numbers_keep_their_digits():
    sent = '{"price":12345678901234567890.10,"id":123456789012345678901234567890'
    assert read_text(sent + "}", schema({"default": 1})) == sent + ',"x":1}'


@pytest.mark.parametrize("text", ["", "{", "[1]", '"words"', "[" * 5000, '{"x": "1e999999999999"}'])
def test_what_cannot_be_read_is_not_made_valid(text):
    declared = schema(INTEGER | {"default": 1})
    assert arguments.schemas.problem_with(read_text(text, declared), declared)


def test_references_that_loop_are_followed_once():
    declared = schema({"$ref": "#"}, default={}, allOf=[{"properties": {"n": {"default": 1}}}])
    assert json.loads(read_text('{"x": {"x": {}}}', declared))["x"]["n"] == 1


def test_defaults_that_would_swamp_the_arguments_refuse_the_call():
    declared = schema({"items": {"properties": {"note": {"default": "n" * 10_000}}}})
    few, many = json.dumps({"x": [{}] * 3}), json.dumps({"x": [{}] * 1000})
    assert arguments.unfilled(read_text(few, declared), declared) is None
    assert read_text(many, declared) == many
    assert "send fewer" in arguments.unfilled(many, declared)


def test_what_runs_the_call_gets_it_mended_but_without_defaults():
    declared = schema({"items": {"properties": {"n": INTEGER, "0": {"default": {"a": 1}}}}})
    call = call_of('{"x": [{"n": "1"}, {"0": {"a": 1}}]}', declared)
    assert json.loads(call.left_out_json) == {"x": {"0": {"0": True}}}
    assert json.loads(arguments.as_given(call).arguments_json) == {"x": [{"n": 1}, {"0": {"a": 1}}]}


def test_a_call_does_not_run_with_a_default_that_no_check_has_seen():
    call = call_of("{}", schema({"default": 50}))
    wider = json.dumps({"properties": {"y": {"default": 1}, "x": {"default": 50}}})
    assert not arguments.has_stale_defaults(call, wider)
    assert arguments.has_stale_defaults(call, schema({"default": 500}))


@pytest.mark.parametrize("marks", ["{", "[1]", '{"x": {"9": {"a": true}, "a": true, "0": true}}'])
def test_marks_that_fit_nothing_take_nothing_out(marks):
    call = pb.ToolCall(arguments_json='{"x":[1]}', left_out_json=marks)
    assert arguments.as_given(call).arguments_json == call.arguments_json
