"""Bad requests and bad providers get a clear error, and the session goes on."""

import socket
import time

import pytest

from sojourn import v1 as pb
from sojourn_server.testing import Reply
from tests.conversation.support import (
    COMPLETED,
    MIB,
    assert_goes_on,
    finished,
    mid_reply,
    refused,
    running,
    to_end,
)
from tests.harness import Stream, command, refusal, send, steer

INVALID = ("INVALID_ARGUMENT", "INVALID_ARGUMENT")
SERVICE = "/sojourn.v1.SessionService"


async def test_an_unknown_session_is_not_found_and_not_created(serve):
    client, _ = await serve()
    for call in (
        client.attach("s"),
        client.submit(send("one")),
        client.RunTurn(session_id="s", input={"text": "one"}),
        client.WatchSession(session_id="s").read(),
        client.ReadBlob(session_id="s", blob_id="b").read(),
        client.GetSession(session_id="s"),
        client.ListTurns(session_id="s"),
        client.ListEvents(session_id="s"),
        client.DeleteSession(session_id="s"),
    ):
        assert await refused(call) == ("NOT_FOUND", "SESSION_NOT_FOUND")
    await assert_goes_on(client)


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"agent": {"name": "nobody"}}, ("NOT_FOUND", "AGENT_NOT_FOUND")),
        ({"agent": {"profile": {"model": "demo:echo"}}}, ("PERMISSION_DENIED", "NOT_ALLOWED")),
        ({"input": {}}, ("INVALID_ARGUMENT", "EMPTY_INPUT")),
        ({"input": {"attachments": [{"data": b"x"}]}}, INVALID),
        (
            {"input": {"attachments": [{"media_type": "image/png", "blob_id": "b"}]}},
            ("NOT_FOUND", "BLOB_NOT_FOUND"),
        ),
        ({"options": {"profile": {"temperature": float("nan")}}}, INVALID),
        ({"metadata": {"key": "\0"}}, INVALID),
        ({"command_id": "x" * 257}, INVALID),
        ({"command_id": "id", "session_id": ""}, INVALID),
        ({"session_id": "a\0b"}, INVALID),
    ],
)
async def test_a_refused_first_turn_leaves_no_session_behind(serve, fields, why):
    client, _ = await serve()
    request = {"session_id": "s", "agent": {}, "input": {"text": "one"}} | fields
    assert await refused(client.RunTurn(**request)) == why
    assert not (await client.ListSessions()).sessions
    await assert_goes_on(client)


async def test_bad_cursors_and_page_tokens_are_refused(serve):
    client, _ = await serve()
    await client.run("one")
    for seq in (7, 2**64 - 1):
        for call in (
            client.attach("s", after_seq=seq),
            client.WatchSession(session_id="s", after_seq=seq).read(),
            client.ListEvents(session_id="s", after_seq=seq),
        ):
            assert await refused(call) == ("OUT_OF_RANGE", "CURSOR_PAST_END")
    for token in ("next", "-1", "9" * 30, "²"):
        assert await refused(client.ListSessions(page_token=token)) == INVALID
        assert await refused(client.ListTurns(session_id="s", page_token=token)) == INVALID
    await assert_goes_on(client, "one")


async def test_a_refused_steer_leaves_the_reply_running(serve):
    client, model = await serve()
    stream, gate = await mid_reply(client, model, send("one"))
    for each in (steer(""), steer("x", turn=2), command()):
        assert (await stream.submit(each)).HasField("failure")
    gate.open()
    assert (await stream.result()).text == "Once upon a time."


async def test_a_request_over_32_mib_is_refused(serve):
    client, _ = await serve()
    stream = await client.attach("s", agent={})
    huge = send("x" * 32 * MIB)
    errors = [await refusal(client.submit(huge))]
    call = client.stub.Converse(
        iter([pb.ConverseRequest(attach={"session_id": "s"}), pb.ConverseRequest(command=huge)])
    )
    errors.append(await refusal(to_end(Stream(call))))

    for error in errors:
        assert error.code().name == "RESOURCE_EXHAUSTED"
        assert str(32 * MIB) in error.details()
    assert (await stream.submit(send("one"))).turn == 1
    await assert_goes_on(client, "one")


@pytest.mark.parametrize("place", ["Submit", "attach", "command"])
async def test_a_lone_surrogate_from_a_client_is_an_invalid_argument(serve, place):
    def spoiled(request):
        return request.SerializeToString().replace(b"???", "\ud83d".encode(errors="surrogatepass"))

    client, _ = await serve()
    await client.CreateSession(session_id="s")
    if place == "Submit":
        request = pb.SubmitRequest(session_id="s", command=send("???"))
        call = client.channel.unary_unary(f"{SERVICE}/Submit", spoiled)(request)
    else:
        attach = pb.ConverseRequest(attach={"session_id": "???" if place == "attach" else "s"})
        converse = client.channel.stream_stream(
            f"{SERVICE}/Converse", spoiled, pb.ConverseResponse.FromString
        )
        call = to_end(Stream(converse(iter([attach, pb.ConverseRequest(command=send("???"))]))))

    assert (await refusal(call)).code().name == "INVALID_ARGUMENT"
    await assert_goes_on(client)


async def test_odd_characters_survive_the_store_and_a_restart(model, tmp_path):
    name, said = "'; DROP TABLE events; -- ../é", "a\0b\x1b[2J\uffff"
    model.add(Reply(["nul \0, pair \ud83d", "\ude00, lone \ud83d", " end"]))
    async with running(model, tmp_path) as client:
        stream = await client.attach(name, agent={})
        await stream.submit(send(said))
        text = (await stream.result()).text
    assert text.endswith(", pair 😀, lone \ufffd end")
    async with running(model, tmp_path) as client:
        assert (await client.session(name)).last_result.text == text
        await assert_goes_on(client, said, session_id=name)


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (Reply(status=401, error="bad key"), "key"),
        (Reply(status=503, error="overloaded"), "overloaded"),
        (Reply("Half ", stall=True), "idle_timeout"),
        (Reply("Half ", drop=True), "connection"),
        (Reply("Half ", garbage=True), "other than a reply"),
    ],
)
async def test_a_failing_provider_fails_the_turn_and_keeps_its_text(serve, reply, cause):
    provider = {"retries": 0} | ({"idle_timeout": 0.5} if reply.stall else {})
    client, model = await serve(
        providers={"scripted": provider}, agents={"default": {"patience": 0}}
    )
    model.add(reply)
    answer = await client.run("one")

    assert answer.session.status == pb.SESSION_STATUS_ERROR
    assert answer.turn.status == pb.TURN_STATUS_FAILED
    assert cause in answer.turn.result.failure.message
    assert answer.turn.result.text == reply.text
    await assert_goes_on(client, "one")


async def test_a_provider_that_is_down_is_named_and_the_message_is_kept(model, tmp_path):
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unlistening.getsockname()[1]}"
        down = {"scripted": {"base_url": f"http://{address}/v1"}}
        async with running(model, tmp_path, providers=down) as client:
            assert address in (await client.run("one")).turn.result.failure.message
    async with running(model, tmp_path) as client:
        await assert_goes_on(client, "one")


@pytest.fixture
def step_clock(monkeypatch):
    true_time = time.time_ns
    return lambda days: monkeypatch.setattr(
        time, "time_ns", lambda: true_time() + days * 86400 * 10**9
    )


async def test_a_clock_that_steps_back_disturbs_no_turn_and_no_order(model, tmp_path, step_clock):
    async with running(model, tmp_path) as client:
        stream, gate = await mid_reply(client, model, send("one"))
        step_clock(-1)
        await client.CreateSession(session_id="second")
        gate.open()
        assert (await stream.result()).status == COMPLETED
    step_clock(-2)
    async with running(model, tmp_path) as client:
        await client.CreateSession(session_id="third")
        assert [s.id for s in (await client.ListSessions()).sessions] == ["third", "second", "s"]
        await assert_goes_on(client, "one")


async def test_a_clock_that_steps_back_and_is_put_right_fails_no_turn(serve, step_clock):
    client, model = await serve()
    stream, gate = await mid_reply(client, model, send("one"))
    step_clock(-1)
    await stream.submit(send("two"))
    step_clock(0)
    await stream.submit(steer("go on", after_step=True))
    gate.open()
    assert (await stream.result()).failure.reason == ""


async def test_the_time_that_a_server_was_down_is_not_charged_to_a_turn(
    model, tmp_path, step_clock
):
    async with running(model, tmp_path) as client:
        await mid_reply(client, model, send("one"))
    step_clock(30)
    async with running(model, tmp_path) as client:
        assert (await finished(client)).last_result.status == COMPLETED
