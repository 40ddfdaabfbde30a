"""Requests that are small to send and dear to read, or simply many and large."""

import json
from typing import Any

from benchmarks.abuse.caller import Caller, outcome, outcomes
from benchmarks.abuse.case import case
from benchmarks.script import message
from sojourn import v1 as pb

MB = 1_000_000


def _empty_attachments() -> bytes:
    """A request of 32 MB, in which every two bytes are one more message to allocate."""
    one = pb.Input(attachments=[{}]).SerializeToString()
    # Both fields are the third, and a message is framed as bytes are.
    return pb.Attachment(blob_id=one.decode() * 16 * MB).SerializeToString()


@case()
async def no_token_empty_parts(abuser: Caller) -> str:
    """No token: 8 requests of 16 million empty attachments"""
    body = _empty_attachments()
    return await outcomes(Caller(abuser.address).raw("RunTurn", body) for _ in range(8))


@case()
async def no_token_large(abuser: Caller) -> str:
    """No token: 40 requests of 30 MB"""
    body = pb.RunTurnRequest(input={"text": "x" * 30 * MB}).SerializeToString()
    strangers = [Caller(abuser.address) for _ in range(8)]
    return await outcomes(each.raw("RunTurn", body) for each in strangers * 5)


@case()
async def no_token_many(abuser: Caller) -> str:
    """No token: 5,000 small requests at once"""
    stranger = Caller(abuser.address)
    return await outcomes(stranger.turn() for _ in range(5000))


@case()
async def empty_parts(abuser: Caller) -> str:
    """4 requests of 16 million empty attachments"""
    body = _empty_attachments()
    return await outcomes(abuser.raw("RunTurn", body) for _ in range(4))


@case()
async def million_labels(abuser: Caller) -> str:
    """A million labels"""
    return await outcome(abuser.turn(metadata={str(index): "v" for index in range(MB)}))


@case()
async def million_filters(abuser: Caller) -> str:
    """A listing by a million labels"""
    return await outcome(abuser.ListSessions(metadata={str(index): "v" for index in range(MB)}))


@case()
async def million_denials(abuser: Caller) -> str:
    """A million names in `deny_tools`"""
    return await outcome(abuser.turn(options={"deny_tools": [f"t{n}" for n in range(MB)]}))


@case()
async def long_id(abuser: Caller) -> str:
    """A session id of 30 MB"""
    return await outcome(abuser.GetSession(session_id="é" * 15 * MB))


@case()
async def repeated_skill(abuser: Caller) -> str:
    """A 20 KB skill, named 60,000 times"""
    return await outcome(abuser.turn(agent="skilled", options={"skills": ["forms"] * 60_000}))


def _typed(abuser: Caller, schema: object, answer: object) -> Any:
    options = {"output_schema_json": json.dumps(schema)}
    return abuser.turn([{"text": json.dumps(answer)}] * 3, agent="roomy", options=options)


@case()
async def doubling_schema(abuser: Caller) -> str:
    """A 3 KB schema whose references double 40 times"""
    levels: dict[str, object] = {
        f"d{level}": {"allOf": [{"$ref": f"#/$defs/d{level + 1}"}] * 2} for level in range(40)
    }
    schema = {"$defs": levels | {"d40": {"type": "object"}}, "$ref": "#/$defs/d0"}
    return await outcome(_typed(abuser, schema, {}))


@case()
async def backtracking_pattern(abuser: Caller) -> str:
    """A schema's pattern that backtracks"""
    schema = {"properties": {"a": {"pattern": r"^(?=a)(a+)+\1$"}}}
    return await outcome(_typed(abuser, schema, {"a": "a" * 60 + "!"}))


@case()
async def unique_items(abuser: Caller) -> str:
    """`uniqueItems` over 50,000 objects"""
    schema = {"properties": {"a": {"uniqueItems": True}}}
    return await outcome(_typed(abuser, schema, {"a": [{"n": n} for n in range(50_000)]}))


@case()
async def deep_json(abuser: Caller) -> str:
    """A context nested 100,000 deep"""
    return await outcome(abuser.turn(options={"context_json": "[" * 100_000 + "]" * 100_000}))


@case()
async def many_client_tools(abuser: Caller) -> str:
    """5,000 client tools"""
    schemas = (json.dumps({"properties": {"a": {"pattern": f"{n}.+"}}}) for n in range(5000))
    tools = [{"name": f"t{n}", "parameters_json": each} for n, each in enumerate(schemas)]
    return await outcome(abuser.RunTurn(agent={"client_tools": tools}, input={"text": message([])}))


@case()
async def impossible_cron(abuser: Caller) -> str:
    """64 loops for the 30th of February"""
    await abuser.CreateSession(session_id="s")
    spec = {
        "input": {"text": "hi"},
        "cron": {"expression": "0 0 30 2 *"},
        "limits": {"unlimited": True},
    }
    return await outcomes(abuser.submit("s", start_loop={"spec": spec}) for _ in range(64))
