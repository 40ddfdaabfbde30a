"""500 turns, 20 workflows and 20 loops meet a provider's 503s, with a kill -9 half-way through.

All settings are the defaults. A workflow has two steps, and a loop has two iterations. Once the
work is sent, the client only reads listings, which wake nothing.
"""

import asyncio
import os
import signal
import time
import uuid
from typing import Any

from benchmarks.rig import PATIENCE, Rig
from benchmarks.server import Server
from sojourn import v1 as pb

UNIT, SIZES, QUICK = "seconds of outage", (180,), (10,)
TURNS, WORKFLOWS, LOOPS = 500, 20, 20
SECTIONS = """
[workflows.pair.steps.one]
participant = "default"
task = "hi"
[workflows.pair.steps.two]
participant = "default"
task = "hi"
after = ["one"]
"""
LOOP = {"input": {"text": "hi"}, "every": {"seconds": 1}, "limits": {"max_iterations": 2}}


async def submit(server: Server, session_id: str, **kind: Any) -> None:
    await server.stub.CreateSession(pb.CreateSessionRequest(session_id=session_id))
    command = pb.Command(id=str(uuid.uuid4()), **kind)
    await server.stub.Submit(pb.SubmitRequest(session_id=session_id, command=command))


async def until_finished(server: Server, session_id: str, turns: int) -> None:
    while True:
        listed = (await server.stub.ListTurns(pb.ListTurnsRequest(session_id=session_id))).turns
        assert not any(turn.result.HasField("failure") for turn in listed), listed
        if sum(turn.status == pb.TURN_STATUS_COMPLETED for turn in listed) == turns:
            return
        await asyncio.sleep(0.2)


async def measure(rig: Rig, size: int) -> dict[str, float]:
    turns = {f"turn-{index}": 1 for index in range(TURNS)}
    workflows = {f"workflow-{index}": 1 for index in range(WORKFLOWS)}
    loops = {f"loop-{index}": 2 for index in range(LOOPS)}
    async with Server(rig, sections=SECTIONS) as server:
        await rig.ask_model("/strain?status=503")
        began = time.monotonic()
        await asyncio.gather(
            *(submit(server, each, send={"input": {"text": "hi"}}) for each in turns),
            *(submit(server, each, start_loop={"spec": LOOP}) for each in loops),
        )
        for each in workflows:
            await server.stub.StartWorkflow(pb.StartWorkflowRequest(name="pair", session_id=each))
        await asyncio.sleep(began + size / 2 - time.monotonic())
        os.kill(server.pid, signal.SIGKILL)
    async with Server(rig, sections=SECTIONS) as server:
        await asyncio.sleep(began + size - time.monotonic())
        refused, ended = await rig.ask_model("/strain"), time.monotonic()
        async with asyncio.timeout(PATIENCE):
            for session_id, count in (turns | workflows | loops).items():
                await until_finished(server, session_id, count)
        seconds = time.monotonic() - ended
    log = (rig.folder / "log").read_text()
    return {
        "requests during the outage": refused,
        "requests after it": await rig.ask_model("/strain") - refused,
        "s from its end until all have finished": seconds,
        "log lines that say down": log.count("is down"),
        "log lines that say back": log.count("is back"),
    }
