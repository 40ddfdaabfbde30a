"""An export holds a session's descendants, and an import gives them to the copy alone."""

import contextlib
import hashlib
import io
import json
import sqlite3
import struct

import grpc
import pytest

from sojourn import v1 as pb
from sojourn_server.api.archive import Kind
from sojourn_server.replay import recording
from sojourn_server.testing import Call, Gate, Reply, ScriptedServer
from tests.access.support import ALL, fault, secret_of, why
from tests.acting.support import approve
from tests.delegation.support import ask, chain, children, everyone, play, released, start, team
from tests.harness import Client, command, until
from tests.history.support import MAGIC, bodies, export, import_

REFUND = Call("refund", {"amount": 5})


def records_of(data):
    at, records = len(MAGIC), []
    while at < len(data):
        kind, size = struct.unpack_from(">BI", data, at)
        records.append((kind, data[at + 5 : (at := at + 5 + size)]))
    return records[:-1]


def file_of(records):
    def framed(kind, body):
        return struct.pack(">BI", kind, len(body)) + body

    data = b"".join(framed(*record) for record in records)
    return MAGIC + data + framed(Kind.END, hashlib.sha256(data).digest())


def edited(data, change):
    records = records_of(data)
    for index, (kind, body) in enumerate(records):
        if kind == Kind.EVENT:
            change(event := pb.Event.FromString(body))
            records[index] = kind, event.SerializeToString()
    return file_of(records)


async def held_up(client, session_id="s"):
    (wait,) = (
        await client.until(lambda s: s.status == pb.SESSION_STATUS_WAITING, session_id)
    ).waits
    return wait


async def under_review(serve, depth=2, **more):
    config, paid = team(review="always", **more)
    client, model = await serve(chain(depth, REFUND), **config)
    await start(client)
    await held_up(client)
    return client, model, paid


async def test_a_copy_beside_its_original_has_grandchildren_of_its_own(serve):
    client, model, paid = await under_review(serve)
    theirs = await held_up(client)
    await import_(client, await export(client), "copy")
    wait = await held_up(client, "copy")
    (child,) = await children(client, "copy")
    (grandchild,) = await children(client, child.id)
    assert grandchild.parent.ancestors == ["copy", child.id]
    assert wait.id.split("/")[:2] == [child.id, grandchild.id] and child.id not in theirs.id
    await client.submit(approve(wait), "copy")
    copy = await client.until(lambda s: not s.active_turn, "copy")
    assert copy.usage.output_tokens == len(model.requests) == 6 and paid == [5]
    assert await held_up(client) == theirs
    await client.DeleteSession(session_id="copy")
    assert await held_up(client) == theirs and await children(client, child.id) == []


async def test_the_export_of_a_child_holds_what_is_under_it_and_nothing_above(serve):
    client, _, paid = await under_review(serve)
    (middle,) = await children(client)
    assert not (await import_(client, await export(client, middle.id), "copy")).HasField("parent")
    (child,) = await children(client, "copy")
    assert (child.parent.ancestors, child.parent.inherited_depth) == (["copy"], 1)
    await client.submit(approve(await held_up(client, "copy")), "copy")
    await client.until(lambda s: not s.active_turn, "copy")
    assert paid == [5] and await held_up(client)


async def test_a_fork_of_a_delegating_session_exports_none_of_its_originals_children(serve):
    client, model, _ = await under_review(serve)
    await client.ForkSession(session_id="s", new_session_id="fork")
    data = await export(client, "fork")
    assert Kind.CHILD not in dict(records_of(data))
    await import_(client, data, "copy")
    assert await children(client, "copy") == [] and len(model.requests) == 3


async def test_an_export_pauses_the_tree_of_a_paused_session_until_it_is_resumed(serve):
    config, paid = team()
    client, _ = await serve(chain(2, Reply(calls=[REFUND], hold=(gate := Gate()))), **config)
    await start(client)
    await gate.reached
    await client.submit(command(pause={}))
    await export(client)
    gate.open()
    await client.until(lambda session: session.status == pb.SESSION_STATUS_PAUSED)
    assert paid == []
    await client.submit(command(resume={}))
    await released(client)
    assert paid == [5]


async def test_the_children_of_a_copy_spend_from_the_copys_budget(serve):
    client, _, _ = await under_review(serve, depth=1, lead={"max_session_tokens": 1000})

    async def budget_of_child(parent_id):
        (child,) = await children(client, parent_id)
        (name,) = (await client.events(child.id))[0].session_created.restrictions.budgets
        return name

    await import_(client, await export(client), "copy")
    before = await budget_of_child("copy")
    assert before != await budget_of_child("s")
    await client.submit(approve(await held_up(client, "copy")), "copy")
    await client.until(lambda s: not s.active_turn, "copy")
    await client.submit(command(send={"input": {"text": "top"}}), "copy")
    await held_up(client, "copy")
    firsts = [(await client.events(each.id))[0] for each in await children(client, "copy")]
    assert [list(e.session_created.restrictions.budgets) for e in firsts] == [[before]] * 2


async def test_a_child_is_held_to_the_targets_config_and_its_refusal_leaves_nothing(serve):
    client, _, _ = await under_review(serve)
    other, _ = await serve(agents={"default": {"subagents": ["helper"]}, "helper": {}})
    refused = await fault(import_(other, await export(client)))
    assert refused.reason == "NOT_ALLOWED" and "in the child" in refused.failure.message
    assert await everyone(other) == [] and await children(other) == []


async def test_the_finished_child_of_a_retired_agent_does_not_stop_a_move(serve):
    client, _ = await serve(play(top=ask("work")), **team()[0])
    await start(client)
    await released(client)
    other, _ = await serve()
    await import_(other, await export(client))
    assert len(await children(other)) == 1


def _another_parent(event):
    if event.session_created.parent.ancestors:
        event.session_created.parent.ancestors[0] = "victim"


def _a_later_order(event):
    if event.HasField("order_taken"):
        event.order_taken.number = 10_000


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda data: edited(data, _another_parent), "names another parent"),
        (lambda data: edited(data, _a_later_order), "not from the same moment"),
        (lambda data: file_of((all_ := records_of(data))[: _children_at(all_)[1]]), "lacks the"),
        (lambda data: file_of((all_ := records_of(data)) + all_[_children_at(all_)[1] :]), "place"),
        (lambda data: data[:-1], "ends too soon"),
    ],
)
async def test_a_file_whose_tree_does_not_hold_together_is_refused_whole(serve, spoil, words):
    client, _, _ = await under_review(serve)
    refused = await fault(import_(client, spoil(await export(client)), "copy"))
    assert refused.reason == "INVALID_EXPORT" and words in refused.failure.message
    assert await children(client, "copy") == []


def _children_at(records):
    return [index for index, (kind, _) in enumerate(records) if kind == Kind.CHILD]


async def as_first_ordered(client):
    """The export as it would have been just before the first child was created."""
    (header, *rest), events = records_of(await export(client)), await client.events()
    given = next(event for event in events if event.HasField("order_given"))
    entry = json.loads(header[1]) | {"descendants": []}
    entry["unborn"] = [given.order_given.order.child_session_id]
    cut = next(at for at, (kind, body) in enumerate(rest) if _seq(kind, body) == given.seq)
    return file_of([(Kind.HEADER, json.dumps(entry).encode()), *rest[: cut + 1]])


def _seq(kind, body):
    return pb.Event.FromString(body).seq if kind == Kind.EVENT else 0


async def test_an_assignment_on_its_way_creates_its_child_within_the_targets_config(serve):
    client, _, _ = await under_review(serve, depth=1)
    await import_(client, data := await as_first_ordered(client), "copy")
    assert (await held_up(client, "copy")).review.call.name == "refund"

    def with_another_tool(event):
        if event.HasField("order_given"):
            event.order_given.order.assignment.agent.tools.names.append("shell")

    assert await why(import_(client, edited(data, with_another_tool), "forged")) == "NOT_ALLOWED"


async def test_an_order_hides_no_second_assignment_behind_a_sound_one(serve):
    client, _, _ = await under_review(serve, depth=1)

    def with_a_second(event):
        if (order := event.order_given.order).HasField("assignment"):
            order.overtaken.CopyFrom(order.assignment)
            order.overtaken.agent.tools.names.append("shell")

    forged = edited(await as_first_ordered(client), with_a_second)
    assert await why(import_(client, forged, "forged")) == "NOT_ALLOWED"


def releasing(**workflows):
    steps = {"draft": {"participant": "default", "task": "Announce.", "checks": ["editor"]}}
    return {
        "agents": {"default": {"workflows": ["release"]}},
        "workflows": {
            name: {"steps": steps, **more} for name, more in {"release": {}, **workflows}.items()
        },
        "checks": {"editor": {"approval": "Publish?"}},
    }


async def test_an_order_for_a_workflow_is_held_to_the_tenants_config(monkeypatch):
    tokens = {name: {"tenant": name, "scopes": ALL, "token_env": name} for name in ("A", "B")}
    for name in tokens:
        monkeypatch.setenv(name, secret_of(name))

    def script(request):
        return Call("release") if request.messages[-1].text == "top" else "Done."

    async with (
        ScriptedServer(script, tokens=tokens, **releasing(theirs={"tenants": ["B"]})) as server,
        Client(server.address, secret_of("A")) as client,
    ):
        await start(client)
        await held_up(client)
        data = await as_first_ordered(client)

        def forged(change):
            def of_order(event):
                if (order := event.order_given.order).HasField("assignment"):
                    change(order.assignment)

            return edited(data, of_order)

        await import_(client, data, "copy")
        assert (await held_up(client, "copy")).review.check == "editor"
        pinned = forged(lambda task: task.pins.add(provider="editor"))
        assert "has pins" in (await fault(import_(client, pinned, "x"))).failure.message
        armed = forged(lambda task: task.workflow.participants["default"].tools.names.append("sh"))
        assert await why(import_(client, armed, "x")) == "NOT_ALLOWED"
        # The other tenant's settings would be in the pins, which an export shows.
        await import_(client, forged(lambda task: setattr(task.workflow, "name", "theirs")), "x")
        await client.until(lambda session: session.waits or not session.active_turn, "x")
        (end,) = await bodies(client, "tool_finished", "x")
        assert "is not in the server's config" in end.result.content


async def test_a_damaged_child_is_named_and_can_be_left_out(serve, tmp_path):
    config = team()[0] | {"store": str(tmp_path / "sojourn.db")}
    async with (
        ScriptedServer(play(top=ask("work")), **config) as server,
        Client(server.address) as client,
    ):
        await start(client)
        await released(client)
        (child,) = await children(client)
    with contextlib.closing(sqlite3.connect(config["store"])) as db, db:
        key = "(SELECT key FROM sessions WHERE id = ?)"
        db.execute(f"UPDATE events SET body = x'ff' WHERE seq = 3 AND session = {key}", [child.id])
    client, _ = await serve(**config)
    with pytest.raises(grpc.aio.AioRpcError, match=f"{child.id}.*Delete that") as refused:
        await export(client)
    assert refused.value.code() == grpc.StatusCode.DATA_LOSS
    await client.DeleteSession(session_id=child.id)
    assert (await import_(client, await export(client), "copy")).last_result.text == "Did work."


async def test_a_token_exports_no_child_that_it_could_not_read(monkeypatch):
    tokens = {
        "all": {"tenant": "acme", "scopes": ALL},
        "lead": {"tenant": "acme", "scopes": ALL, "agents": ["default"]},
        "rival": {"tenant": "rival", "scopes": ALL},
    }
    for name, token in tokens.items():
        monkeypatch.setenv(token.setdefault("token_env", f"TOKEN_{name}"), secret_of(name))
    config, paid = team(review="always")
    async with (
        ScriptedServer(chain(1, REFUND), tokens=tokens, **config) as server,
        Client(server.address, secret_of("all")) as client,
        Client(server.address, secret_of("lead")) as narrow,
        Client(server.address, secret_of("rival")) as rival,
    ):
        await start(client)
        await held_up(client)
        with pytest.raises(grpc.aio.AioRpcError, match="without its children"):
            await export(narrow)
        pieces = narrow.ExportSession(session_id="s", without_children=True)
        assert Kind.CHILD not in dict(records_of(b"".join([p.data async for p in pieces])))
        await import_(rival, await export(client))
        await rival.submit(approve(await held_up(rival)))
        await until(lambda: paid)
        assert await held_up(client)


async def test_a_redaction_in_a_child_reaches_its_copy_and_that_copys_parent(serve):
    config, _ = team(review="always")
    client, _ = await serve(chain(1, Call("refund", {"amount": 987654})), **config)
    await start(client)
    await client.submit(approve(await held_up(client)))
    await released(client)
    await import_(client, await export(client), "copy")
    (child,) = await children(client)
    asked = next(e for e in await client.events(child.id) if e.assistant_message.tool_calls)
    await client.RedactMessage(session_id=child.id, seq=asked.seq)
    (copied,) = await children(client, "copy")
    for session_id in ("s", child.id, "copy", copied.id):
        events = await client.events(session_id)
        calls = [e.wait_started.wait.review.call for e in events if e.HasField("wait_started")]
        assert [call.arguments_json for call in calls] == ["{}"]


@pytest.mark.parametrize("depth", [1, 2])
async def test_a_redaction_reaches_the_parent_of_a_copy_that_was_deleted(serve, depth):
    config, _ = team(review="always")
    client, _ = await serve(chain(depth, Call("refund", {"amount": 987654})), **config)
    await start(client)
    await client.submit(approve(wait := await held_up(client)))
    await released(client)
    await import_(client, await export(client), "copy")
    await client.DeleteSession(session_id=(await children(client, "copy"))[0].id)
    events = await client.events(wait.child_session_id)
    asked = next(event for event in events if event.assistant_message.tool_calls)
    await client.RedactMessage(session_id=wait.child_session_id, seq=asked.seq)
    shown = [e.wait_started.wait for e in await client.events("copy") if e.HasField("wait_started")]
    assert [each.review.call.arguments_json for each in shown] == ["{}"]


async def test_a_replay_reads_only_the_topmost_journal(serve):
    client, _, _ = await under_review(serve)
    read = await recording.read(io.BytesIO(await export(client)))
    assert [event.seq for event in read.events] == [e.seq for e in await client.events()]
