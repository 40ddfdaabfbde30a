"""What a worker can send."""

import asyncio
import contextlib
from typing import Any

import grpc

from benchmarks.abuse.caller import Caller, calls, outcome, outcomes, tool_outcomes
from benchmarks.abuse.case import case
from sojourn import v1 as pb


async def _join(abuser: Caller, tools: int = 1) -> Any:
    stream = Caller(abuser.address, "worker").call("Work")
    offered = [{"name": f"job{n}", "parameters_json": '{"type": "object"}'} for n in range(tools)]
    # If the server has refused the stream already, reading gives its reason.
    with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
        await stream.write(pb.WorkRequest(offer={"name": "crew", "tools": offered, "slots": 1}))
    await stream.read()
    return stream


async def _answer(abuser: Caller, content: str, reports: int = 0) -> str:
    """Runs one turn, whose call a worker answers."""
    stream = await _join(abuser)
    turn = abuser.turn(calls("job0"), "s", "staffed")
    while not (ticket := (await stream.read()).call.ticket):
        pass
    for step in range(reports):
        progress = {"ticket": ticket, "progress": {"message": f"step {step}"}}
        await stream.write(pb.WorkRequest(progress=progress))
    await stream.write(pb.WorkRequest(result={"ticket": ticket, "content": content}))
    return await tool_outcomes(abuser, turn, "s")


@case()
async def worker_large_offer(abuser: Caller) -> str:
    """A worker that offers 200,000 tools"""
    return await outcome(_join(abuser, 200_000))


@case()
async def worker_large_result(abuser: Caller) -> str:
    """A worker's result of 30 MB"""
    return await _answer(abuser, "word " * 6_000_000)


@case()
async def worker_progress(abuser: Caller) -> str:
    """A worker that reports progress 20,000 times"""
    return await _answer(abuser, "Done.", 20_000)


@case()
async def many_workers(abuser: Caller) -> str:
    """500 workers that join at once"""
    return await outcomes(_join(abuser) for _ in range(500))
