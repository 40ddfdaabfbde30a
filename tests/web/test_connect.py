"""The Connect protocol carries the same calls, with the same results, as gRPC."""

import asyncio
import base64
import gzip
import json
import random

import grpc
import pytest
from google.rpc.error_details_pb2 import ErrorInfo, RetryInfo

from sojourn import v1 as pb
from sojourn_server.errors import Code
from sojourn_server.testing import Gate, Reply
from sojourn_server.transports.http import refusals
from sojourn_server.transports.http.json_codec import JsonCodec
from tests.harness import insist, send
from tests.web.support import SERVICE, enveloped, refusal, updates_until

either_codec = pytest.mark.parametrize("codec", ["json", "proto"])
STREAM = {"Content-Type": "application/connect+json"}


@either_codec
@pytest.mark.parametrize("text", ["Hello", 'Grüße "\\ 🙂\n' * 20_000], ids=["small", "large"])
async def test_a_turn_reads_the_same_through_both_ports(start, codec, text):
    site = await start(lambda request: request.text, agents={"default": {"context_window": 10**7}})
    web = site.web(codec=codec)
    assert (await web.run(text)).turn.result.text == text
    listed = await site.grpc().ListEvents(session_id="s")
    assert await web.call("ListEvents", session_id="s") == listed


@either_codec
async def test_a_watcher_gets_text_while_the_reply_goes_on(start, codec):
    gate = Gate()
    web = (await start([Reply(["One ", gate, "two."])])).web(codec=codec)
    await web.call("CreateSession", session_id="s")
    async with web.stream("WatchSession", session_id="s") as stream:
        assert (await anext(stream)).updates[0].attached.id == "s"
        await web.call("Submit", session_id="s", command=send("Count."))
        while not any(update.delta.text == "One " for update in (await anext(stream)).updates):
            pass
        gate.open()
        events = [update.event for update in await updates_until(stream, "turn_finished")]
    assert [e.turn_finished.result.text for e in events if e.HasField("turn_finished")] == [
        "One two."
    ]


@either_codec
async def test_a_file_comes_back_whole_and_its_stream_ends(start, codec):
    web, data = (await start(["Seen."])).web(codec=codec), b"a line\n" * 400_000
    given = {"text": "Read.", "attachments": [{"media_type": "text/plain", "data": data}]}
    turn = (await web.call("RunTurn", session_id="s", agent={}, input=given)).turn
    blob_id = turn.input.attachments[0].blob_id
    async with web.stream("ReadBlob", session_id="s", blob_id=blob_id) as stream:
        assert b"".join([piece.data async for piece in stream]) == data


async def test_a_watcher_that_hangs_up_frees_its_place_and_stops_no_turn(start, caplog):
    gate = Gate()
    site = await start([Reply([gate, "Done."])], max_streams=1)
    web, client = site.web(), site.grpc()
    await web.call("CreateSession", session_id="s")
    async with web.stream("WatchSession", session_id="s") as stream:
        await anext(stream)
        await web.call("Submit", session_id="s", command=send("Go."))
        async with web.stream("WatchSession", session_id="s") as second:
            assert (await refusal(anext(second))).reason == "OVERLOADED"
    watch = client.WatchSession
    await insist(lambda: watch(session_id="s").read(), grpc.StatusCode.RESOURCE_EXHAUSTED)
    gate.open()
    await client.until(lambda session: session.last_result.text == "Done.")
    assert not caplog.records


async def test_a_refusal_has_its_status_reason_and_delay(start):
    web = (await start(tenant_defaults={"requests_per_second": 0.001, "request_burst": 1})).web()
    missing = await web.post("GetSession", b'{"sessionId": "none"}')
    assert (missing.status, missing.headers["Sojourn-Reason"]) == (404, "SESSION_NOT_FOUND")
    assert (await missing.json())["code"] == "not_found"

    limited = await web.post("GetSession", b'{"sessionId": "none"}')
    assert limited.status == 429
    info, retry = (base64.b64decode(d["value"] + "==") for d in (await limited.json())["details"])
    assert ErrorInfo.FromString(info).reason == "RATE_LIMIT"
    seconds = RetryInfo.FromString(retry).retry_delay.ToMilliseconds() / 1000
    assert 0 <= int(limited.headers["Retry-After"]) - seconds < 1


def test_every_code_has_a_status():
    assert refusals._STATUSES.keys() == set(Code)


async def test_a_timeout_ends_the_call_and_not_its_turn(start):
    gate = Gate()
    site = await start([Reply([gate, "Late."])])
    await site.grpc().CreateSession(session_id="s")
    await site.grpc().submit(send("Wait.", "first"))
    repeat = json.dumps({"sessionId": "s", "commandId": "first", "input": {"text": "Wait."}})
    late = await site.web().post("RunTurn", repeat, {"Connect-Timeout-Ms": "50"})
    assert (late.status, (await late.json())["code"]) == (504, "deadline_exceeded")
    gate.open()
    await site.grpc().until(lambda session: session.last_result.text == "Late.")


@pytest.mark.parametrize(
    "body",
    [b'{"sessionId": "a"}', b'{"session_id": "a"}', b'\xef\xbb\xbf\r\n{"sessionId": "a"}\r\n'],
)
async def test_json_is_read_as_people_write_it(start, body):
    typed = {"Content-Type": "Application/JSON; charset=utf-8"}
    response = await (await start()).web().post("CreateSession", body, typed)
    assert (await response.json())["session"]["id"] == "a"


async def test_bad_json_is_refused_with_its_cause_and_never_with_a_secret(start, caplog):
    web = (await start()).web()
    causes = {
        b'{"sesionId": "a"}': "no field 'sesionId'",
        b'{"input": {"txt": "a"}}': "no field 'input.txt'",
        b'{"sessionId": 7}': "sessionId",
        b'{"input": "Hello"}': "input must be an object",
        b'{"input": [{"text": "Hello"}]}': "input",
        b'{"input": {"attachments": [null]}}': "input.attachments must be an object",
        b'{"input": {"attachments": [{"data": "a"}]}}': "data",
        b'{"input": {"attachments": [{"data": "data:text/plain;base64,SGk="}]}}': "be base64",
        b'{"secrets": "hunter2"}': "secrets must be an object",
        b'{"secrets": {"key": ["hunter2"]}}': "secrets must be an object",
        b'{"sessionId": "\\ud800"}': "not a JSON object",
        b'{"sessionId": "\xff"}': "not a JSON object",
        b"{'sessionId': 'a'}": "not a JSON object",
        b'{"agent": {"maxSessionCost": 1%s}}' % (b"0" * 400): "too large",
        b"[]": "not a JSON object",
        b'{"input": ' + b"[" * 30_000 + b"]" * 30_000 + b"}": "nested too deeply",
    }
    for body, cause in causes.items():
        response = await web.post("RunTurn", body)
        assert response.status == 400, body[:80]
        assert cause in (message := (await response.json())["message"]), body[:80]
        assert "hunter2" not in message
    assert not caplog.records


async def test_a_request_outside_the_protocol_is_told_what_to_send(start):
    web = (await start()).web()
    assert (await web.post("Nothing")).status == 404
    assert (await web.http.get("/nothing")).status == 404
    assert (await web.http.get(f"{SERVICE}/ListSessions")).status == 405
    assert (await web.post("ListSessions", headers={"Connect-Timeout-Ms": "soon"})).status == 400
    packed = gzip.compress(b"{}"), {"Content-Encoding": "gzip"}
    assert (await web.post("ListSessions", *packed)).status == 501
    for rpc in ("Converse", "ImportSession", "Work"):
        assert "needs gRPC" in (await (await web.post(rpc)).json())["message"]
    plain = await web.post("WatchSession")
    assert plain.status == 415
    assert "application/connect+json" in plain.headers["Accept-Post"]
    binary = await web.post("GetSession", b"\xff", {"Content-Type": "application/proto"})
    assert binary.headers["Sojourn-Reason"] == "BAD_REQUEST"


@pytest.mark.parametrize(
    "body", [b"", b"{}", enveloped(b"{}") * 2, enveloped(b"{}")[:-1], enveloped(b"{}", 2)]
)
async def test_a_streams_request_must_be_one_envelope(start, body):
    answer = await (await (await start()).web().post("WatchSessions", body, STREAM)).read()
    assert answer[0] == 2
    assert "must be one message" in json.loads(answer[5:])["error"]["message"]


async def test_calls_at_once_each_get_their_own_answer(start):
    web = (await start(lambda request: request.text)).web()
    texts = [f"{number} " * 3000 for number in range(20)]
    responses = await asyncio.gather(*(web.run(text, text.split()[0]) for text in texts))
    assert [each.turn.result.text for each in responses] == texts
    assert {each.turn.status for each in responses} == {pb.TURN_STATUS_COMPLETED}


@pytest.mark.parametrize("size", [1, 2, 3, 49_151, 49_152, 49_153, 200_000])
async def test_base64_is_read_in_each_of_its_forms(size):
    data, codec = random.Random(size).randbytes(size), JsonCodec()
    forms = base64.b64encode(data), base64.encodebytes(data), base64.urlsafe_b64encode(data)
    for form in (*forms, forms[0].rstrip(b"=")):
        body = json.dumps({"input": {"attachments": [{}, {"data": form.decode()}]}}).encode()
        request = await codec.decode(pb.RunTurnRequest, body, "tenant")
        assert [each.data for each in request.input.attachments] == [b"", data]
    codec.close()
