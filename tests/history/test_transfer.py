"""Fork, export, import and deletion."""

import pytest

from sojourn import v1 as pb
from sojourn_server.testing import Call, Gate, Reply, ScriptedServer
from tests.harness import Client, command, reason, refusal, send, steer
from tests.history.support import (
    PNG,
    agent,
    approve,
    export,
    file_of,
    first,
    import_,
    order,
    plain,
    read_blob,
    say,
    seen,
    settled,
    show,
    with_tools,
)

HOURLY = {"input": {"text": "tick"}, "every": {"seconds": 3600}, "limits": {"unlimited": True}}


async def eventful(client, model):
    """A journal with a file, a loop, reviews, calls, a queue, a steer, a pause and summaries."""
    await show(client)
    await order(client, start_loop={"spec": HOURLY})
    model.add(Reply(reasoning="Two.", calls=[Call("refund"), Call("refund")]))
    await client.run("refund twice")
    await client.submit(send("queued"))
    for wait in (await client.session()).waits:
        await order(client, review={"wait_id": wait.id, "decision": pb.DECISION_APPROVE})
    model.add(Reply(["Once ", gate := Gate()]))
    await client.submit(send("a story"))
    await gate.reached
    await client.submit(steer("shorter"))
    await settled(client)
    for kind in ({"pause": {}}, {"compact": {}}, {"resume": {}}, {"reset": {"summarize": True}}):
        await order(client, **kind)
    return await client.events()


@pytest.mark.parametrize("api", ["openai-chat", "anthropic"])
async def test_a_fork_at_any_position_runs_nothing_and_takes_a_message(serve, refund, api):
    client, model = await serve(plain, api=api, **with_tools(refund, review="always"))
    events = await eventful(client, model)
    for seq in range(1, len(events) + 1):
        asked = len(model.requests)
        fork = (await client.ForkSession(session_id="s", seq=seq)).session
        assert fork.forked_from == pb.Lineage(session_id="s", seq=seq)
        assert not (fork.active_turn or fork.queued_turns or fork.waits or fork.loops)
        assert await say(client, "hello", fork.id) == "ok"
        assert sum(not request.refusal for request in model.requests[asked:]) == 1
    assert refund.runs == 2
    assert await client.events() == events


async def test_a_journal_that_ends_at_any_position_imports_and_goes_on(serve, refund):
    client, model = await serve(plain, **with_tools(refund, review="always"))
    events = await eventful(client, model)
    for seq in range(1, len(events) + 1):
        copy = (await import_(client, file_of(events[:seq], blobs=[PNG]), f"copy{seq}")).id
        await client.submit(command(resume={}), copy)
        await order(client, copy, cancel={"clear_queue": True})
        assert await say(client, "hello", copy) == "ok"
    assert refund.runs == 2


async def test_a_fork_tells_the_model_that_a_started_call_may_have_run(serve, refund):
    client, model = await serve(plain, **with_tools(refund))
    await say(client, "use refund")
    seq = first(await client.events(), "tool_started").seq
    await client.ForkSession(session_id="s", seq=seq, new_session_id="fork")
    await say(client, "well?", "fork")
    assert "Outcome unknown" in seen(model.requests[-1])


async def test_forking_is_repeatable_adds_labels_and_inherits_no_command_ids(serve):
    client, _ = await serve(plain)
    await say(client, "hello", command_id="c1", metadata={"user": "u1"})
    request = {"session_id": "s", "new_session_id": "fork", "metadata": {"try": "2"}}
    fork = (await client.ForkSession(**request)).session
    assert dict(fork.metadata) == {"user": "u1", "try": "2"}
    assert (await client.ForkSession(**request)).session == fork
    assert reason(await refusal(client.ForkSession(**request, seq=1))) == "SESSION_EXISTS"
    assert reason(await refusal(client.ForkSession(session_id="s", seq=99))) == "CURSOR_PAST_END"
    assert not (await client.submit(send("hello", "c1"), "fork")).duplicate
    assert [s.id for s in (await client.ListSessions(metadata={"try": "2"})).sessions] == ["fork"]


async def test_a_chat_token_cannot_undo_a_restriction_by_forking_before_it(monkeypatch, refund):
    monkeypatch.setenv("BACKEND", "backend-secret")
    monkeypatch.setenv("USER_TOKEN", "user-secret")
    tokens = {
        "backend": {"token_env": "BACKEND", "scopes": ["chat", "configure"]},
        "user": {"token_env": "USER_TOKEN"},
    }
    async with (
        ScriptedServer(plain, tokens=tokens, **with_tools(refund)) as server,
        Client(server.address, "backend-secret") as backend,
        Client(server.address, "user-secret") as user,
    ):
        await backend.CreateSession(session_id="s", metadata={"user": "u1"})
        await order(backend, update_agent={"agent": {"tools": {}}})
        relabelled = user.ForkSession(session_id="s", metadata={"user": "u2"})
        assert reason(await refusal(relabelled)) == "MISSING_SCOPE"
        assert not (await user.ForkSession(session_id="s", seq=1)).session.agent.tools.names


async def test_a_waiting_turn_its_queue_and_its_loop_go_on_on_another_server(serve, refund):
    config = with_tools(refund, review="always")
    source, _ = await serve(plain, api="anthropic", **config)
    await show(source)
    await order(source, anchor={"label": "start"})
    await order(source, start_loop={"spec": HOURLY})
    await source.run("use refund", command_id="c1")
    await source.submit(send("queued"))
    before, events = await source.session(), await source.events()

    target, model = await serve(plain, api="anthropic", **config)
    after = await import_(target, await export(source), piece=7)
    for field in ("id", "agent", "status", "waits", "queued_turns", "loops", "usage"):
        assert getattr(after, field) == getattr(before, field)
    assert (await target.events())[: len(events)] == events
    assert (await target.ListAnchors(session_id="s")).anchors[0].label == "start"
    assert (await target.submit(send("use refund", "c1"))).duplicate

    await approve(target)
    assert (refund.runs, model.requests[-1].text) == (1, "queued")
    assert model.requests[-1].messages[0].media == ["image/png"]


async def test_an_import_keeps_the_pinned_spec_whatever_the_targets_defaults(serve):
    source, _ = await serve(plain)
    await source.run("hello", agent={"pin": True})
    other = agent(instructions="Speak French.", output_schema={"type": "object"}, temperature=2)
    target, _ = await serve(plain, **other)
    imported = await import_(target, await export(source))
    assert imported.agent == (await source.session()).agent


async def test_an_export_is_the_documented_format_and_never_replaces_a_session(serve):
    # The demo is sent no request, whose record only the export would have.
    client, _ = await serve(plain, model="demo:echo")
    await say(client, "hello")
    data = await export(client)
    assert data == file_of(await client.events())
    assert reason(await refusal(import_(client, data))) == "SESSION_EXISTS"


def on_disk(folder):
    return b"".join(path.read_bytes() for path in folder.iterdir())


async def test_a_blob_lasts_as_long_as_any_fork_that_names_it(serve, tmp_path):
    client, model = await serve(plain, store=str(tmp_path / "sojourn.db"))
    blob_id = (await show(client)).input.attachments[0].blob_id
    await client.ForkSession(session_id="s", new_session_id="fork")
    await client.ForkSession(session_id="s", new_session_id="early", seq=1)
    await client.DeleteSession(session_id="s")

    await say(client, "again", "fork")
    assert model.requests[-1].messages[0].media == ["image/png"]
    assert await read_blob(client, blob_id, "fork") == PNG
    assert reason(await refusal(read_blob(client, blob_id, "early"))) == "BLOB_NOT_FOUND"
    await client.DeleteSession(session_id="fork")
    assert PNG not in on_disk(tmp_path)


async def test_deletion_stops_the_turn_and_leaves_no_trace_in_the_database_files(serve, tmp_path):
    script = [Call("remember", {"text": "private fact"}), "private reply", "private notes"]
    config = {"store": str(tmp_path / "sojourn.db"), "hibernate_after": 0}
    client, model = await serve([*script, "ok"], **config, **agent(memory="agent"))
    spec = {"instructions": "private instructions"}
    await client.CreateSession(session_id="s", agent=spec, metadata={"user": "private label"})
    await show(client, b"private file " * 5000, "application/zip")
    await order(client, compact={})
    await order(client, anchor={"label": "private anchor"})
    await say(client, "someone else", "other")
    model.add(Reply(hold=(gate := Gate())))
    await client.submit(send("private message"))
    await gate.reached
    assert b"private" in on_disk(tmp_path)

    await client.DeleteSession(session_id="s")
    await gate.aborted
    assert b"private" not in on_disk(tmp_path)
    assert not (await client.ListMemories()).memories
    assert reason(await refusal(client.run("hello"))) == "SESSION_DELETED"
    assert len(await client.events("other")) == 6
