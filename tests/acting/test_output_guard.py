"""Under an output guard, no RPC gives out the model's words before they have passed."""

import asyncio

import pytest

from sojourn import v1 as pb
from sojourn.v1.service_pb2 import DESCRIPTOR
from sojourn_server import Block, Review
from sojourn_server.testing import Gate, Reply
from tests.acting.support import approve, deny, ended
from tests.harness import command, reason, refusal, send, steer

SECRET = "s3cr3t"
S = {"session_id": "s"}
PASSED = "Nothing to hide."


async def each(call):
    return [response async for response in call]


async def converse(client):
    stream, last = await client.attach("s", after_seq=0), (await client.session()).last_seq
    await stream.until(lambda: len(stream.events) >= last)
    return stream.updates


async def watch(client):
    call, seen = client.WatchSession(after_seq=0, **S), []
    last = (await client.session()).last_seq
    while not any(update.event.seq >= last for update in seen):
        seen += (await call.read()).updates
    call.cancel()
    return seen


async def watch_all(client):
    call = client.WatchSessions()
    first = await call.read()
    call.cancel()
    return [first]


async def whole_events(client):
    blobs = [f"event-{event.seq}" for event in await client.events()]
    return [piece for id in blobs for piece in await each(client.ReadBlob(blob_id=id, **S))]


async def fork(client):
    session = (await client.ForkSession(**S)).session
    return [session, *await client.events(session.id)]


async def search(client):
    assert not (await client.SearchSession(query=SECRET, **S)).hits
    return [await client.SearchSession(query="e", **S)]


async def search_all(client):
    assert not (await client.SearchSessions(query=SECRET)).matches
    return [await client.SearchSessions(query="e")]


async def for_reviewers(call):
    error = await refusal(call)
    assert reason(error) == "MISSING_SCOPE"
    return [pb.Failure(message=error.details())]


async def past_requests(client):
    begins = ("reply_started", "compaction_started", "loop_plan_started")
    seqs = [event.seq for event in await client.events() if event.WhichOneof("kind") in begins]
    calls = [client.ReadModelRequest(seq=seq, **S) for seq in seqs]
    return [failure for call in calls for failure in await for_reviewers(each(call))]


async def one(call):
    return [await call]


READS = {
    "Converse": converse,
    "WatchSession": watch,
    "WatchSessions": watch_all,
    "Submit": lambda c: one(c.submit(command(anchor={"label": "here"}))),
    "RunTurn": lambda c: one(c.run("Hello.", command_id="first")),
    "CreateSession": lambda c: one(c.CreateSession(**S)),
    "ListSessions": lambda c: one(c.ListSessions()),
    "ListEvents": lambda c: c.events(),
    "ReadBlob": whole_events,
    "ReadModelRequest": past_requests,
    "SearchSession": search,
    "SearchSessions": search_all,
    "ForkSession": fork,
    "ListMemories": lambda c: one(c.ListMemories()),
    "GetHeldReply": lambda c: for_reviewers(c.GetHeldReply(wait_id="any", **S)),
    "ExportSession": lambda c: for_reviewers(each(c.ExportSession(**S))),
    **{
        rpc: lambda c, rpc=rpc: one(getattr(c, rpc)(**S))
        for rpc in ("GetSession", "ListTurns", "ListTools", "ListAnchors", "ListLoops")
    },
    "PreviewRequest": lambda c: one(c.PreviewRequest(input={"text": "Next."}, **S)),
}
# Their answers are counts, or views of a session that the request itself made or named.
NO_READS = {
    "PreviewUpdate",
    "Work",
    "ReloadConfig",
    *("DeleteSession", "DeleteMemories", "DeliverDue", "ImportSession", "ListUsage"),
    *("StartWorkflow", "GetWorkflow", "Erase", "RedactMessage"),
}


def test_every_rpc_in_the_schema_is_accounted_for():
    methods = DESCRIPTOR.services_by_name["SessionService"].methods
    assert {method.name for method in methods} == READS.keys() | NO_READS


@pytest.fixture
async def guarded(serve, monkeypatch):
    """A client with every scope but `review`, its model, and an event for a slow guard's start."""
    judging = asyncio.Event()

    async def guard(text):
        if "slow" in text:
            judging.set()
            await asyncio.Event().wait()
        if "crash" in text:
            raise ValueError(text)
        return Review("doubtful") if "hold" in text else Block("no") if SECRET in text else None

    tokens = {
        "user": {"token_env": "USER_TOKEN", "scopes": ["chat", "configure", "admin"]},
        "desk": {"token_env": "DESK_TOKEN", "scopes": ["review"]},
    }
    for name, token in tokens.items():
        monkeypatch.setenv(token["token_env"], f"{name}-token")
    agents = {"default": {"output_guards": [guard]}, "unguarded": {"model": "scripted:model"}}
    client, model = await serve([], api="anthropic", tokens=tokens, agents=agents)
    sign_in(client, "user")
    await client.CreateSession(**S)
    return client, model, judging


def sign_in(client, name):
    client.metadata = [("authorization", f"Bearer {name}-token")]


async def provoke(client, model, judging):
    """Has the model say the secret in every way that it can, and leaves a reply held."""
    thinking = Reply(PASSED, reasoning=f"I know {SECRET}.")
    model.add(thinking, SECRET, f"crash {SECRET}", Reply(SECRET, finish="length"))
    for id in ("first", "blocked", "crashed", "cut"):
        await client.run("Hello.", command_id=id)

    steered, cancelled = Gate(), Gate()
    model.add(Reply([SECRET, steered]), Reply([SECRET, cancelled]), f"slow {SECRET}")
    await client.submit(send("Hello."))
    await steered.reached
    await client.submit(steer("Again."))
    await cancelled.reached
    await client.submit(command(cancel={}))
    await client.submit(send("Hello."))
    await judging.wait()
    await client.submit(command(cancel={}))

    model.add(f"Notes: {SECRET}", f"Notes: {SECRET}")
    for summary in (command(compact={}), command(reset={"summarize": True})):
        await client.submit(summary)
        await client.until(lambda session: session.status != pb.SESSION_STATUS_RUNNING)

    model.add(thinking, f'{{"stop": true, "delay_seconds": null, "reason": "{SECRET}"}}')
    loop = {"input": {"text": "Check."}, "model_planner": {}, "limits": {"unlimited": True}}
    await client.submit(command(start_loop={"spec": loop}))
    await client.until(lambda session: not session.loops)

    model.add(f"hold {SECRET}")
    assert (await client.run("Hello.")).session.waits
    assert len(model.requests) == 12


@pytest.mark.parametrize("agent", ["default", "unguarded"])
async def test_no_rpc_gives_out_unpassed_text(guarded, agent):
    client = guarded[0]
    live = await client.attach("s", after_seq=0)
    await provoke(*guarded)
    await live.next("wait_started")
    assert PASSED in str(live.updates) and SECRET not in str(live.updates)
    await client.submit(command(update_agent={"agent": {"name": agent}}))
    for rpc, read in READS.items():
        given = b"".join(message.SerializeToString() for message in await read(client))
        assert SECRET.encode() not in given, rpc


@pytest.mark.parametrize("answer", [approve, deny])
async def test_a_held_reply_reaches_clients_only_once_it_is_approved(guarded, answer):
    client, model, _ = guarded
    model.add(f"hold {SECRET}")
    stream = await client.attach("s")
    (wait,) = (await client.run("Hello.")).session.waits
    sign_in(client, "desk")
    assert (await client.GetHeldReply(wait_id=wait.id, **S)).reply.text == f"hold {SECRET}"
    await client.submit(answer(wait))
    assert await stream.result() == await ended(client)
    assert (SECRET in str(stream.updates)) == (answer is approve)


async def test_a_held_reply_that_is_cut_says_so_and_only_a_reviewer_reads_the_whole(guarded):
    client, model, _ = guarded
    model.add(Reply([text := "hold " * 220_000 + SECRET]))
    (wait,) = (await client.run("Hello.")).session.waits
    sign_in(client, "desk")
    held = await client.GetHeldReply(wait_id=wait.id, **S)
    assert len(held.reply.text) < len(text)
    pieces = await each(client.ReadBlob(blob_id=held.whole_blob_id, **S))
    assert pb.AssistantMessage.FromString(b"".join(piece.data for piece in pieces)).text == text
    sign_in(client, "user")
    await for_reviewers(each(client.ReadBlob(blob_id=held.whole_blob_id, **S)))
