"""What goes into a request beside the history, and the preview of it."""

import json

import pytest

from sojourn import v1 as pb
from sojourn_server import Context
from sojourn_server.testing import Call
from tests.harness import command, reason, refusal, send
from tests.history.support import (
    APIS,
    PNG,
    agent,
    approve,
    export,
    lookup,
    order,
    plain,
    read_blob,
    say,
    seen,
    show,
    summaries,
    with_tools,
    words,
)


def account(context: Context) -> str:
    return f"User {context.metadata.get('user')}, turn {context.turn}, data {context.data}."


@pytest.fixture
def skills(tmp_path):
    (tmp_path / "refunds").mkdir()
    text = "---\nname: refunds\ndescription: Deciding refunds.\n---\nCheck the order's age."
    (tmp_path / "refunds/SKILL.md").write_text(text)
    return [str(tmp_path)]


async def test_context_providers_run_for_every_model_call_and_are_never_stored(serve):
    calls = []

    async def counter():
        calls.append(None)
        return f"Call {len(calls)}." if len(calls) > 1 else None

    config = with_tools(lookup, instructions="Rules.", context=[account, counter])
    client, model = await serve(plain, **config)
    await say(client, "use lookup", metadata={"user": "u1"}, options={"context_json": "7"})
    assert [request.instructions for request in model.requests] == [
        "Rules.\n\nUser u1, turn 1, data 7.",
        "Rules.\n\nUser u1, turn 1, data 7.\n\nCall 2.",
    ]
    assert b"User u1" not in await export(client)


async def test_a_context_provider_can_read_the_message_that_is_being_answered(serve):
    def retrieve(context: Context) -> str:
        return f"Documents about {context.input}."

    client, model = await serve(plain, **agent(context=[retrieve]))
    await say(client, "tea")
    assert model.requests[0].instructions == "Documents about tea."


async def test_a_context_provider_keeps_its_input_when_the_message_is_summarised_away(serve):
    inputs = []

    def dump() -> str:
        """Gives a large result."""
        return words(2000)

    def retrieve(context: Context) -> None:
        inputs.append(context.input)

    client, _ = await serve(plain, **with_tools(dump, context=[retrieve], context_window=2000))
    await say(client, "use dump")
    assert inputs == ["use dump"] * 2


async def test_data_from_a_context_provider_is_given_as_json(serve):
    client, model = await serve(plain, **agent(context=[lambda: {"vip": True, "debt": None}]))
    await say(client, "hello")
    assert json.loads(model.requests[0].instructions) == {"vip": True, "debt": None}


async def test_a_failing_context_provider_fails_one_turn_and_is_named(serve):
    problems = [RuntimeError("the database is down")]

    def flaky():
        if problems:
            raise problems.pop()

    client, model = await serve(plain, **agent(context=[flaky]))
    failure = (await client.run("first")).turn.result.failure
    assert failure.reason == "CONTEXT_PROVIDER_FAILED" and "flaky" in failure.message
    await say(client, "second")
    assert [seen(request) for request in model.requests] == ["first\n\nsecond"]


async def test_a_skill_is_listed_loaded_on_demand_and_selected_for_one_turn(serve, skills):
    script = [Call("load_skill", {"name": "refunds"}), "ok", "ok", "ok"]
    client, model = await serve(script, **agent(skills=skills))
    await say(client, "one")
    await say(client, "two", options={"skills": ["refunds"]})
    await say(client, "three")
    assert "Deciding refunds." in model.requests[0].instructions
    assert "order's age" in model.requests[1].results[0].text
    assert ["order's age" in r.instructions for r in model.requests] == [False, False, True, False]
    unknown = await refusal(client.run("four", options={"skills": ["nope"]}))
    assert "nope" in unknown.details()


async def test_a_text_file_goes_inline_and_is_stored_as_it_came(serve):
    client, model = await serve(plain)
    turn = await show(client, "\ufeffname,price\r\ncafé,3\r\n".encode(), "text/csv")
    assert "café,3" in model.requests[-1].text
    assert (await read_blob(client, turn.input.attachments[0].blob_id)).endswith(b"3\r\n")


async def test_a_large_text_file_counts_towards_the_window_by_its_size(serve):
    client, model = await serve(plain, **agent(context_window=20_000))
    model.window = 20_000
    await say(client, words(8000))
    await show(client, words(9000).encode(), "text/plain")
    assert (await client.session()).last_result.status == pb.TURN_STATUS_COMPLETED


async def test_a_summary_is_written_from_the_text_of_attached_files(serve):
    client, model = await serve(plain)
    await show(client, b"The deadline is 3 May.", "text/plain")
    await order(client, reset={"summarize": True})
    assert "The deadline is 3 May." in summaries(model)[0].text


@pytest.mark.parametrize("api", APIS)
async def test_a_preview_is_byte_for_byte_what_is_then_sent(serve, skills, api):
    config = with_tools(lookup, context=[account], skills=skills, memory="session")
    client, model = await serve(plain, api=api, **config)
    await client.CreateSession(session_id="s", metadata={"user": "u1"})
    message = {"text": "use lookup", "attachments": [{"media_type": "image/png", "data": PNG}]}
    forced = {"tool_choice": "lookup", "temperature": 0, "model": "scripted:other"}
    for options in ({}, {}, {"skills": ["refunds"], "context_json": "1", "profile": forced}):
        request = {"session_id": "s", "input": message, "options": options}
        last_seq, sent = (await client.session()).last_seq, len(model.requests)
        preview = await client.PreviewRequest(**request)
        assert ((await client.session()).last_seq, len(model.requests)) == (last_seq, sent)
        await client.RunTurn(**request)
        assert preview.body_json.encode() == model.requests[sent].raw
        if sent:
            await order(client, compact={})


@pytest.mark.parametrize("held_by", ["checkpoint", "pause"])
async def test_a_preview_with_no_input_shows_the_call_that_is_held_back(serve, held_by):
    client, model = await serve(plain, **agent(context=[account]))
    await say(client, "first")
    if held_by == "pause":
        await client.submit(command(pause={}))
    checkpoints = {"before_model": held_by == "checkpoint"}
    await client.submit(send("second", options={"checkpoints": checkpoints, "context_json": "1"}))
    preview = await client.PreviewRequest(session_id="s")
    await order(client, resume={})
    assert preview.body_json.encode() == model.requests[-1].raw


async def test_a_preview_during_a_review_leaves_the_review_pending(serve):
    client, _ = await serve(plain, **with_tools(lookup, review="always"))
    await client.run("use lookup")
    preview = await client.PreviewRequest(session_id="s")
    assert json.loads(preview.body_json)["messages"][-1]["role"] == "tool"
    assert (await approve(client)).turn_finished.result.text == "ok"


async def test_a_preview_refuses_the_input_that_a_send_would(serve):
    client, _ = await serve(plain)
    await client.CreateSession(session_id="s")
    assert reason(await refusal(client.PreviewRequest(session_id="s", input={}))) == "EMPTY_INPUT"
