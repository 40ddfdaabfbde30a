"""Nothing that a provider refuses can stop the next message from working."""

import pytest

from sojourn import v1 as pb
from sojourn_server import Image
from sojourn_server.testing import Call, Gate, Reply
from tests.harness import command, reason, refusal, send
from tests.history.support import (
    APIS,
    PNG,
    agent,
    bodies,
    order,
    plain,
    say,
    seen,
    show,
    summaries,
    with_tools,
    words,
)


def dump() -> str:
    """Gives a large result."""
    return words(20_000, "data") + " THE END"


def screenshot() -> Image:
    """Gives an image."""
    return Image(data=PNG, media_type="image/png")


def blind(request):
    if any(message.media for message in request.messages):
        return Reply(status=400, error="this model does not support image input")
    return plain(request)


@pytest.mark.parametrize("known", [{}, {"context_window": 2000}])
async def test_a_message_larger_than_the_window_fails_alone(serve, known):
    client, model = await serve(plain, **agent(**known))
    model.window = 2000
    failure = (await client.run(words(20_000))).turn.result.failure
    assert failure.reason == "CONTEXT_OVERFLOW"
    await say(client, "hello")
    assert seen(model.requests[-1]) == "hello"


@pytest.mark.parametrize("known", [{}, {"context_window": 2000}])
async def test_a_message_that_can_never_fit_costs_no_history(serve, known):
    client, model = await serve(plain, **agent(**known))
    model.window = 2000
    await say(client, words(400, "dear"))
    assert (await client.run(words(20_000))).turn.status == pb.TURN_STATUS_FAILED
    await say(client, "hello")
    assert words(400, "dear") in seen(model.requests[-1])


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("known", [{}, {"context_window": 2000}])
async def test_a_tool_result_larger_than_the_window_is_summarised(serve, api, known):
    client, model = await serve(plain, api=api, **with_tools(dump, **known))
    model.window = 2000
    await say(client, "use dump")
    await say(client, "hello")
    assert any("data data" in request.text for request in summaries(model))


async def test_the_model_can_read_on_in_a_large_result_after_a_compaction(serve):
    client, model = await serve(plain, **with_tools(dump))
    await say(client, "use dump")
    (finished,) = await bodies(client, "tool_finished")
    await order(client, compact={})
    model.add(Call("read_result", {"id": finished.result.attachments[0].blob_id, "offset": 99_995}))
    await say(client, "how does it end?")
    assert model.requests[-1].results[0].text == "data THE END"


@pytest.mark.parametrize("api", APIS)
async def test_an_image_that_the_provider_refuses_is_withdrawn(serve, api):
    client, model = await serve(blind, api=api, **with_tools(screenshot))
    await say(client, "first")
    assert (await show(client)).result.failure.reason == "REQUEST_REJECTED"
    await say(client, "second")
    await say(client, "use screenshot")
    assert "refused this result" in model.requests[-1].results[0].text
    await say(client, "third")
    assert seen(model.requests[-1]).startswith("first\nok\nsecond\nok\nuse screenshot")


async def test_an_old_image_does_not_brick_a_session_whose_new_model_refuses_images(serve):
    client, _ = await serve(lambda request: (blind if request.model == "text" else plain)(request))
    assert (await show(client)).status == pb.TURN_STATUS_COMPLETED
    await order(client, update_agent={"agent": {"profile": {"model": "scripted:text"}}})
    await client.run("this one may fail")
    await say(client, "but not this one")


async def test_images_that_add_up_to_too_large_a_request_do_not_brick_the_session(serve):
    def script(request):
        if len(request.raw) > 100_000:
            return Reply(status=413, error="Request exceeds the maximum allowed number of bytes.")
        return plain(request)

    client, _ = await serve(script)
    for number in range(4):
        assert (await show(client, PNG + bytes([number]) * 30_000)).result.text == "ok"


async def test_a_message_after_a_cancelled_oversized_one_works(serve):
    client, model = await serve([Reply(hold=(gate := Gate()))])
    await client.CreateSession(session_id="s")
    await client.submit(send(words(20_000)))
    await gate.reached
    await client.submit(command(cancel={}))
    model.window = 2000
    model.add("ok", "ok")
    await say(client, "sorry, wrong paste")


async def test_another_sessions_blob_cannot_be_attached_and_trying_does_no_harm(serve):
    client, model = await serve(plain)
    blob = (await show(client, session_id="owner")).input.attachments[0]
    await say(client, "hello")
    again = {"text": "look", "attachments": [blob]}
    assert reason(await refusal(client.RunTurn(session_id="s", input=again))) == "BLOB_NOT_FOUND"
    await say(client, "hello")
    await client.RunTurn(session_id="owner", input=again)
    assert model.requests[-1].messages[-1].media == ["image/png"]
