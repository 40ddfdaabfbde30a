"""A server process whose every private text is marked, and all that an end user can get from it."""

import contextlib
import hashlib
import re

import grpc

from sojourn import v1 as pb
from sojourn_server.testing import Call, Reply, ScriptedModel
from tests.access.support import fault
from tests.harness import Client, ServerProcess, command, model_config, send

CODE = """
from sojourn_server import Block, Context, Review

def lookup(key: str, context: Context) -> str:
    '''PRIVATE-description'''
    context.progress("PRIVATE-progress")
    return "PRIVATE-result " * (20_000 if key == "large" else 1)

def refund(key: str) -> str:
    return "PRIVATE-refund"

def slow(key: str) -> str:
    return "PRIVATE-outcome"

def on_input(text: str):
    return Block("PRIVATE-input-guard") if text == "rude" else None

def on_output(text: str):
    if "blocked" in text:
        return Block("PRIVATE-output-guard")
    return Review("PRIVATE-review-reason") if "held" in text else None
"""
BREAKAGE = """
from sojourn_server.core.conversation.shown import SHOWN
SHOWN["ToolResult"].append("content attachments")
"""
AGENTS = """
    instructions = "PRIVATE-instructions"
    tools = ["lookup", "refund", "slow"]
    subagents = ["helper"]
    handoffs = ["guarded"]
    input_guards = ["desk:on_input"]
    [agents.helper]
    model = "scripted:PRIVATE-model"
    description = "PRIVATE-colleague"
    [agents.guarded]
    model = "scripted:PRIVATE-model"
    output_guards = ["desk:on_output"]
    [agents.PRIVATE-agent]
    model = "scripted:model"
    [tools]
    lookup.python = "desk:lookup"
    refund = { python = "desk:refund", review = "always" }
    slow = { python = "desk:slow", background = true }
    [workflows.flow]
    output = "only"
    steps.only = { participant = "helper", task = "PRIVATE-step" }
    [tokens.backend]
    token_env = "BACKEND_TOKEN"
    tenant = "acme"
    scopes = ["chat", "review", "configure", "admin"]
"""
CUES = {
    "look": Reply(reasoning="PRIVATE-reasoning", calls=[Call("lookup", {"key": "PRIVATE-key"})]),
    "large": Call("lookup", {"key": "large"}),
    "refund": Call("refund", {"key": "PRIVATE-key"}),
    "slow": Call("slow", {"key": "PRIVATE-key"}),
    "delegate": Call("helper", {"task": "PRIVATE-task"}),
    "charge": Call("charge", {"card": "PRIVATE-card"}),
    "fail": Reply(status=400, error="PRIVATE-provider"),
    "pass on": Call("handoff", {"agent": "guarded", "reason": "PRIVATE-handoff"}),
    "block": "PRIVATE-blocked",
    "hold": "PRIVATE-held",
}
PLANTED = """
    instructions label context extra description progress result refund outcome key reasoning task
    card charged client-tool comment reviewer review-reason input-guard output-guard provider
    handoff blocked held loop anchor summary step input model command colleague
"""
LONG = "public " * 200_000


def script(request):
    # A message whose reply was dropped comes again, before the next.
    if (newest := request.text.rpartition("\n")[2]) in CUES and not request.results:
        return CUES[newest]
    return "PRIVATE-summary" if request.text.startswith("Notes so far") else "Done."


async def act_out(backend):
    """Gives the session "s" and the workflow "w" an event of every private sort."""

    async def answer(text, **kind):
        (wait,) = (await backend.run(text)).session.waits
        for name, fields in kind.items():
            await backend.submit(command(**{name: {"wait_id": wait.id, **fields}}))
        await rest()

    async def rest():
        over = (pb.SESSION_STATUS_FINISHED, pb.SESSION_STATUS_ERROR)
        await backend.until(lambda session: session.status in over and not session.loops)

    options = {"context_json": '"PRIVATE-context"', "extra_instructions": "PRIVATE-extra"}
    await backend.submit(send("look", "PRIVATE-command", options=options))
    for text in ("large", "slow", "delegate", "rude", "fail"):
        await backend.run(text)
        await rest()
    note = {"comment": "PRIVATE-comment", "reviewer": "PRIVATE-reviewer"}
    await answer("refund", review={"decision": pb.DECISION_APPROVE, **note})
    await answer("charge", claim_tool={}, tool_result={"content": "PRIVATE-charged"})
    loop = {"input": {"text": "PRIVATE-loop"}, "every": {"seconds": 60}}
    await backend.submit(command(start_loop={"spec": loop | {"limits": {"max_iterations": 1}}}))
    await rest()
    await backend.submit(command(anchor={"label": "PRIVATE-anchor"}))
    await backend.submit(command(reset={"label": "PRIVATE-anchor", "summarize": True}))
    await rest()
    for text in ("pass on", "block"):
        await backend.run(text)
    await answer("hold", review={"decision": pb.DECISION_DENY, **note})
    await backend.submit(command(reset={}))
    await backend.run(LONG, options=options)
    await backend.StartWorkflow(
        name="flow", session_id="w", owner="ann", input_json='"PRIVATE-input"'
    )
    await backend.until(lambda session: session.HasField("last_result"), "w")


async def all_of(client, blob_ids):
    """Every response and refusal that this client can get of the two sessions."""
    got = []

    async def take(call):
        try:
            got.append(await call)
        except grpc.aio.AioRpcError as error:
            got.append((error.details(), error.trailing_metadata()))

    async def read(call):
        return b"".join([piece.data async for piece in call])

    for name in ("s", "w"):
        got += (events := await client.events(name))
        replay = await client.attach(name, after_seq=0)
        await replay.until(lambda: len(replay.events) >= len(events))  # noqa: B023
        got += replay.updates
        for rpc in ("GetSession", "ListTurns", "ListTools", "ListAnchors", "ListLoops"):
            await take(getattr(client, rpc)(session_id=name))
        await take(client.GetWorkflow(session_id=name))
        await take(client.ForkSession(session_id=name, seq=len(events) // 2))
        await take(client.SearchSession(session_id=name, query="RIVAT"))
        for blob_id in (*blob_ids, *(f"event-{event.seq}" for event in events)):
            await take(read(client.ReadBlob(session_id=name, blob_id=blob_id)))
    await take(client.ListSessions())
    await take(client.SearchSessions(query="RIVAT"))
    await take(client.CreateSession(agent={"name": "mistyped"}))
    return got


def markers(got):
    return set(re.findall(r"PRIVATE-([a-z-]+)", " ".join(map(str, got))))


@contextlib.asynccontextmanager
async def played(folder, issuer, token, code):
    (folder / "desk.py").write_text(code)
    jwt = f'[jwt]\nissuer = "the-issuer"\naudience = "sojourn"\njwks = "{issuer.config()["jwks"]}"'
    with ScriptedModel(script) as model:
        config = model_config(model) + AGENTS + jwt
        with ServerProcess(folder, config, {"BACKEND_TOKEN": "backend"}) as server:
            async with Client(server.address, "backend") as backend:
                await backend.CreateSession(
                    session_id="s",
                    owner="ann",
                    metadata={"plan": "PRIVATE-label"},
                    agent={
                        "client_tools": [{"name": "charge", "description": "PRIVATE-client-tool"}]
                    },
                )
                async with Client(server.address, token) as user:
                    streams = await backend.attach("s"), await user.attach("s")
                    await act_out(backend)
                    last = (await backend.session()).last_seq
                    for stream in streams:
                        await stream.until(lambda s=stream: s.events and s.events[-1].seq >= last)
                    yield backend, user, *(stream.updates for stream in streams)


async def blobs_of(backend):
    files = (f for e in await backend.events() for f in e.tool_finished.result.attachments)
    return [file.blob_id for file in files]


async def test_an_end_user_gets_the_conversation_and_no_marker(tmp_path, issuer, user):
    async with played(tmp_path, issuer, user(), CODE) as (backend, ann, whole, live):
        (hidden,) = await blobs_of(backend)
        # Progress is not stored, and only a reviewer is shown a reply that a guard has stopped.
        unseen = {"progress", "blocked", "held"}
        assert markers([*whole, *await all_of(backend, [hidden])]) >= {*PLANTED.split()} - unseen
        assert not markers([*live, *await all_of(ann, [hidden])])

        events = await ann.events()
        assert [event.seq for event in events] == [event.seq for event in await backend.events()]
        said = {event.turn_queued.input.text for event in events if not event.whole_blob_id}
        assert said == {"", "rude", *CUES}
        (long,) = [event for event in events if event.whole_blob_id]
        pieces = ann.ReadBlob(session_id="s", blob_id=long.whole_blob_id)
        event = pb.Event.FromString(b"".join([piece.data async for piece in pieces]))
        assert event.turn_queued == pb.TurnQueued(input={"text": LONG})

        assert (await ann.SearchSession(session_id="s", query="look")).hits
        for word in PLANTED.split():
            assert not (await ann.SearchSession(session_id="s", query=f"PRIVATE-{word}")).hits
        # A word that is hidden must not decide whether a word that is shown is found.
        assert not (await ann.SearchSession(session_id="s", query="lookup PRIVATE-key")).hits

        absent = hashlib.sha256(b"absent").hexdigest()
        stream, refusals = await ann.attach("s"), []
        for blob_id in (hidden, absent):
            said = {
                "text": "read",
                "attachments": [{"media_type": "text/plain", "blob_id": blob_id}],
            }
            refusals += [
                (await fault(ann.ReadBlob(session_id="s", blob_id=blob_id).read())).failure,
                (await fault(ann.RunTurn(session_id="s", input=said))).failure,
                (await fault(ann.submit(command(steer={"input": said})))).failure,
                (await stream.submit(command(send={"input": said}))).failure,
            ]
        assert refusals == [refusals[0]] * 8 and refusals[0].reason == "BLOB_NOT_FOUND"


async def test_a_server_with_a_broken_view_is_caught(tmp_path, issuer, user):
    async with played(tmp_path, issuer, user(), CODE + BREAKAGE) as (backend, ann, _, live):
        assert {"result", "comment"} <= markers(live)
        assert {"result", "comment"} <= markers(await all_of(ann, await blobs_of(backend)))
