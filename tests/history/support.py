"""What the tests of long conversations share."""

import hashlib
import struct

from sojourn import v1 as pb
from sojourn_server.testing import Call, Reply
from tests.harness import PATIENCE, command, kinds

APIS = ["openai-chat", "openai-responses", "anthropic"]
PNG = b"\x89PNG\r\n\x1a\n" + b"pixels" * 20
MAGIC = b"Sojourn export\n"
HEADER, EVENT, BLOB, END = 1, 2, 3, 4


def words(count, word="word"):
    """About 1.25 of the scripted model's tokens for each."""
    return " ".join([word] * count)


def asks_for_summary(request):
    return request.instructions.startswith("You keep the notes")


def summaries(model):
    return [request for request in model.requests if asks_for_summary(request)]


def seen(request):
    return "\n".join(message.text for message in request.messages)


def plain(request):
    """Summarises on request, calls the tool that "use NAME" names, and otherwise says "ok"."""
    if asks_for_summary(request):
        return f"notes {hashlib.sha256(request.raw).hexdigest()[:8]}"
    last = request.messages[-1]
    if last.role == "user" and (line := last.text.splitlines()[-1:]) and line[0].startswith("use "):
        return Reply(reasoning="I need a tool.", calls=[Call(name) for name in line[0].split()[1:]])
    return "ok"


def lookup() -> str:
    """Looks something up."""
    return "found"


def agent(**settings):
    return {"agents": {"default": settings}}


def with_tools(*functions, review="never", **settings):
    tools = {function.__name__: {"python": function, "review": review} for function in functions}
    return {"tools": tools, **agent(tools=list(tools), **settings)}


async def say(client, text, session_id="s", **fields):
    """A turn that must complete."""
    turn = (await client.run(text, session_id, **fields)).turn
    assert turn.status == pb.TURN_STATUS_COMPLETED, turn.result
    return turn.result.text


async def show(client, data=PNG, media_type="image/png", session_id="s"):
    message = {"text": "look", "attachments": [{"media_type": media_type, "data": data}]}
    return (await client.RunTurn(session_id=session_id, agent={}, input=message)).turn


async def settled(client, session_id="s"):
    return await client.until(lambda s: s.status != pb.SESSION_STATUS_RUNNING, session_id)


async def order(client, session_id="s", **kind):
    """Submits a command, waits for the work that it starts, and gives the last event."""
    await client.submit(command(**kind), session_id)
    await settled(client, session_id)
    return (await client.events(session_id))[-1]


async def approve(client, session_id="s"):
    (wait,) = (await client.session(session_id)).waits
    review = {"wait_id": wait.id, "decision": pb.DECISION_APPROVE}
    return await order(client, session_id, review=review)


async def bodies(client, kind, session_id="s"):
    return [getattr(e, kind) for e in await client.events(session_id) if e.HasField(kind)]


async def causes(client):
    return [started.cause for started in await bodies(client, "compaction_started")]


async def read_blob(client, blob_id, session_id="s"):
    pieces = client.ReadBlob(session_id=session_id, blob_id=blob_id)
    return b"".join([piece.data async for piece in pieces])


async def export(client, session_id="s"):
    return b"".join([piece.data async for piece in client.ExportSession(session_id=session_id)])


async def import_(client, data, session_id="", piece=1000):
    requests = (
        pb.ImportSessionRequest(data=data[at : at + piece], session_id=session_id)
        for at in range(0, len(data) or 1, piece)
    )
    call = client.stub.ImportSession(requests, metadata=client.metadata, timeout=PATIENCE)
    return (await call).session


def file_of(events, header=b'{"version":2,"session_id":"s"}', blobs=()):
    """Writes an export as docs/sessions.md describes it, numbering the events afresh."""

    def record(kind, body):
        return struct.pack(">BI", kind, len(body)) + body

    data = record(HEADER, header) + b"".join(record(BLOB, blob) for blob in blobs)
    for seq, event in enumerate(events, 1):
        event.seq = seq
        data += record(EVENT, event.SerializeToString())
    return MAGIC + data + record(END, hashlib.sha256(data).digest())


def first(events, kind):
    return events[kinds(events).index(kind)]
