"""What a session gets of an MCP server: the order of its calls, its instructions and its links."""

import json

import pytest

from sojourn_server.testing import Call, Reply, ScriptedModel
from tests.acting.support import approve, ended, outcomes, shown, waits
from tests.harness import Client, ServerProcess, command, model_config, send
from tests.tools.support import DESK_SERVER, RAW_SERVER

DESK = {"command": DESK_SERVER, "review": "never"}


def using(**servers):
    return {"mcp": servers, "agents": {"default": {"tools": list(servers), "instructions": "Hi."}}}


async def test_calls_that_may_write_keep_the_models_order_and_others_run_together(serve):
    delays = {"one": 0.2, "two": 0.1, "three": 0}
    edits = [Call("s_edit", {"word": word, "takes": takes}) for word, takes in delays.items()]
    meetings = [Call("s_meet", {"of": 3})] * 3  # None of these ends until all have begun.
    client, model = await serve([Reply(calls=[*edits, *meetings]), "Done."], **using(s=DESK))
    await client.run("Go.")
    assert shown(model)[:3] == ['"ONE two three"', '"ONE TWO three"', '"ONE TWO THREE"']
    assert await outcomes(client) == ["SUCCEEDED"] * 6


async def test_a_read_does_not_overtake_a_write_that_waits_for_its_review(serve):
    calls = [Call("s_edit", {"word": "one", "takes": 0}), Call("s_meet", {"of": 1})]
    client, _ = await serve([Reply(calls=calls), "Done."], **using(s={"command": DESK_SERVER}))
    (wait,) = (await client.run("Go.")).session.waits
    assert not await outcomes(client)
    await client.submit(approve(wait))
    await ended(client)
    assert await outcomes(client) == ["SUCCEEDED"] * 2


async def test_instructions_go_with_a_servers_tools_and_stay_the_same(serve):
    wordy = {"command": RAW_SERVER, "env": {"INSTRUCTIONS": f"First. {'x' * 50_000} Last."}}
    config = using(s=DESK, wordy=wordy, silent={"command": RAW_SERVER})
    config["agents"]["plain"] = {"instructions": "Hi."}
    client, model = await serve([Call("s_capabilities"), *["Done."] * 3], **config)
    await client.run("Go.")
    await client.run("Go.", options={"deny_tools": ["s"]})
    await client.run("Go.", "other", agent={"name": "plain"})
    first, second, denied, plain = (request.instructions for request in model.requests)
    heading = "The MCP server 's' says this of its tools, whose names here begin with s_:"
    assert first.startswith(f"Hi.\n\n{heading}\nBook before you edit.\n\n") and first == second
    assert all(words in first for words in ("First.", "[The middle is left out.]", "Last."))
    assert len(first) < 17_000 and "silent" not in first
    assert "Book before" not in denied and "First." in denied
    assert plain == "Hi."


async def test_the_model_reads_the_links_that_it_was_given_and_no_others(serve):
    uris = ["desk://a", "desk://logo", "desk://long", "desk://gone"]
    reads = [Call("s_read_link", {"uri": uri}) for uri in (*uris, "desk://private")]
    reads.append(Call("t_read_link", {"uri": "desk://a"}))
    script = [Call("s_link", {"uris": uris}), Reply(calls=reads), "Done.", reads[0], "Done."]
    client, model = await serve(script, **using(s=DESK, t=DESK))
    await client.run("Go.")
    text, logo, long, gone, unlinked, foreign = shown(model)[-6:]
    assert text == "[Resource: desk://a]\nThe text of desk://a"
    assert "image/png" in logo
    assert "read_result(" in long and len(long) < 40_000
    assert "no such resource" in gone and "desk://new" in gone
    await client.run("Go.", "other")
    for refused in (unlinked, foreign, shown(model)[-1]):
        assert refused == "Not run: no tool of this server has returned that link here."


@pytest.mark.parametrize("protocol", ["auto", "modern"])
async def test_a_client_sees_progress_and_answers_a_servers_question(serve, protocol, tmp_path):
    config = using(s=DESK | {"protocol": protocol})
    config["agents"]["default"]["tools"].append("ask_user")
    report = Call("s_report", {"name": "Step", "gate": str(tmp_path / "gate")})
    client, model = await serve([report, Call("s_book", {"question": "Seats?"}), "Done."], **config)
    stream = await client.attach("s", agent={})
    await stream.submit(send("Go."))
    await stream.until(lambda: any(each.progress.message == "Step 2" for each in stream.updates))
    (tmp_path / "gate").touch()
    (wait,) = await waits(client)
    assert (wait.question.call.name, wait.question.text) == ("s_book", "Seats?")
    await stream.submit(command(answer={"wait_id": wait.id, "text": '{"seats": 2}'}))
    assert (await stream.result()).text == "Done."
    assert json.loads(shown(model)[-1]) == ["accept", {"seats": 2}]


async def test_a_link_outlasts_a_crash(tmp_path):
    link, read = Call("s_link", {"uris": ["desk://a"]}), Call("s_read_link", {"uri": "desk://a"})
    with ScriptedModel([link, "Found.", read, "Read."]) as model:
        config = (
            f'{model_config(model)}\ntools = ["s"]\n[mcp.s]\ncommand = {json.dumps(DESK_SERVER)}'
        )
        for text in ("Find it.", "Read it."):
            with ServerProcess(tmp_path, config) as server:
                async with Client(server.address) as client:
                    await client.run(text)
    assert shown(model)[-1].endswith("The text of desk://a")
