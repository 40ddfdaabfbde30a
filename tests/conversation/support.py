"""What the conversation tests share."""

import contextlib

import grpc

from sojourn import v1 as pb
from sojourn_server.testing import Gate, Reply, ScriptedServer
from tests.harness import Client, reason, refusal

MIB = 1024 * 1024
PLAIN_TURN = ["turn_queued", "turn_started", "reply_started", "assistant_message", "turn_finished"]
COMPLETED, CANCELLED = pb.TURN_STATUS_COMPLETED, pb.TURN_STATUS_CANCELLED


@contextlib.asynccontextmanager
async def running(model, folder, **config):
    """A client of a server on the folder's store. Enter it again for a restart."""
    server = ScriptedServer(model, store=str(folder / "sojourn.db"), **config)
    async with server, Client(server.address) as client:
        yield client


def held_reply(model):
    """Makes the next reply stop after "Once ", until the gate that this returns is opened."""
    gate = Gate()
    model.add(Reply(["Once ", gate, "upon a time."]))
    return gate


async def mid_reply(client, model, command, session_id="s"):
    """A stream that has sent the command and seen the start of its reply, and the reply's gate."""
    gate = held_reply(model)
    stream = await client.attach(session_id, agent={}, after_seq=0)
    await stream.submit(command)
    await stream.until(lambda: stream.preview == "Once ")
    return stream, gate


async def refused(call):
    """The status and reason of a call that must fail."""
    error = await refusal(call)
    return error.code().name, reason(error)


def failure(ack):
    """The same two, of a stream's command."""
    (code,) = (code for code in grpc.StatusCode if code.value[0] == ack.failure.code)
    return code.name, ack.failure.reason


async def to_end(stream):
    while await stream.read():
        pass


async def finished(client, session_id="s"):
    return await client.until(lambda s: s.status != pb.SESSION_STATUS_RUNNING, session_id)


async def turns(client, session_id="s"):
    return (await client.ListTurns(session_id=session_id)).turns


async def assert_goes_on(client, *said, session_id="s"):
    """The session holds exactly the turns that were `said`, and takes another."""
    answer = (await client.run("still there?", session_id)).turn.result
    assert answer.status == COMPLETED, answer
    assert answer.text.endswith("still there?")
    assert [turn.input.text for turn in await turns(client, session_id)] == [*said, "still there?"]


def dialogue(request):
    return [(message.role, message.text) for message in request.messages]


def on_disk(folder):
    return b"".join(path.read_bytes() for path in folder.iterdir())
