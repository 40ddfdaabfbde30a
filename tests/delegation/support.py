"""A lead agent with subagents under it, and a model that plays each message's part."""

import dataclasses

import grpc

from sojourn import v1 as pb
from sojourn_server.testing import Call, Reply
from sojourn_server.testing.script import as_reply
from tests.acting.support import refunds
from tests.harness import reason


def ask(task, agent="helper"):
    return Call(agent, {"task": task})


def together(*calls):
    return Reply(calls=calls)


def play(**parts):
    """Answers a message with the part of that name, and results by repeating them.

    Every reply costs one output token.
    """

    def script(request):
        if request.messages[-1].role == "tool":
            step = " + ".join(result.text for result in request.results)
        else:
            step = parts.get(request.text, f"Did {request.text}.")
        return dataclasses.replace(as_reply(step), usage=(10, 1))

    return script


# The user says "top", and the last of the sessions under it does "work".
def chain(depth, work):
    if depth == 1:
        return play(top=ask("work"), work=work)
    return play(top=ask("middle"), middle=ask("work"), work=work)


def team(lead=None, helper=None, **tool):
    """The config, and what its `refund` has paid. A helper can ask other helpers."""
    refund, paid = refunds()
    agents = {
        "default": {"instructions": "Lead.", "subagents": ["helper"], **(lead or {})},
        "helper": {"subagents": ["helper"], "tools": ["refund"], **(helper or {})},
    }
    return {"agents": agents, "tools": {"refund": {"python": refund, **tool}}}, paid


async def children(client, session_id="s"):
    return (await client.ListSessions(parent_session_id=session_id)).sessions


async def everyone(client):
    return (await client.ListSessions()).sessions


async def start(client, text="top", **agent):
    await client.CreateSession(session_id="s", agent=agent)
    await client.Submit(session_id="s", command=pb.Command(send={"input": {"text": text}}))


async def objection(client, command, session_id="s"):
    """The reason why a command was refused, or nothing."""
    try:
        await client.submit(command, session_id)
    except grpc.aio.AioRpcError as error:
        return reason(error)
    return ""


async def released(client):
    """The session, once its turn has ended and its children have all reported."""
    return await client.until(lambda s: not s.active_turn and not s.child_session_ids)
