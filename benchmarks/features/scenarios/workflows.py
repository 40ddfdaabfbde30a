"""A workflow's step and a subagent call, against a plain turn. The target is 3 plain turns or less.

A client streams each of them, and every reply has 20 tokens. A chain is set against turns that come
one at a time, and a fan-out against turns that come at once. A subagent call's cost is what it adds
to its parent's turn: the child's whole life, and the parent's second reply.
"""

import asyncio
import statistics
from collections.abc import Awaitable, Sequence

from benchmarks.features.timing import elapsed_ms
from benchmarks.rig import PATIENCE, Rig
from benchmarks.script import message
from benchmarks.server import Server, Stream
from sojourn import v1 as pb

UNIT, SIZES, QUICK = "steps", (10, 100), (2, 10)
ROUNDS = 5
SECTIONS = """
subagents = ["helper"]
[agents.helper]
model = "bench:fake"
[checks.passes]
python = "benchmarks.features.check:passes"
"""
DELEGATING = message([{"calls": [{"name": "helper", "arguments": {"task": "hi"}}]}])
ALONE, AT_ONCE, DELEGATED = "plain turn", "plain turns at once", "subagent call"
# Each workflow, with the plain turns that its steps are set against.
WORKFLOWS = {
    "chain": ALONE,
    "checked-chain": ALONE,
    "fan-out": AT_ONCE,
    "checked-fan-out": AT_ONCE,
}


def definition(name: str, size: int) -> str:
    lines = []
    for index in range(size):
        lines += [f"[workflows.{name}.steps.s{index}]", 'participant = "helper"', 'task = "hi"']
        if "checked" in name:
            lines.append('checks = ["passes"]')
        if "chain" in name and index:
            lines.append(f'inputs.previous = "steps.s{index - 1}"')
    return "\n".join(lines) + "\n"


async def run_workflow(server: Server, name: str, session_id: str, given: str = "") -> None:
    await server.stub.StartWorkflow(
        pb.StartWorkflowRequest(name=name, session_id=session_id, input_json=given)
    )
    stream = Stream(server.stub.Converse())
    await stream.call.write(pb.ConverseRequest(attach={"session_id": session_id, "after_seq": 0}))
    async for _ in stream.until_turn_ends():
        pass
    await stream.close()


async def in_turn(streams: Sequence[Stream], text: str) -> None:
    for stream in streams:
        await stream.turn(text)


async def at_once(streams: Sequence[Stream]) -> None:
    await asyncio.gather(*(stream.turn("hi") for stream in streams))


async def one_round(server: Server, streams: Sequence[Stream], title: str) -> dict[str, float]:
    cpu: dict[str, float] = {}
    wall: dict[str, float] = {}

    async def take(name: str, work: Awaitable[None]) -> None:
        before = server.cpu_seconds()
        wall[name] = await elapsed_ms(asyncio.wait_for(work, PATIENCE)) / len(streams)
        cpu[name] = (server.cpu_seconds() - before) * 1e3 / len(streams)

    await take(ALONE, in_turn(streams, "hi"))
    await take(AT_ONCE, at_once(streams))
    for name in WORKFLOWS:
        await take(name, run_workflow(server, name, f"{name}-{title}"))
    await take(DELEGATED, in_turn(streams, DELEGATING))
    answer = (await server.rig.ask_model("/latest"))[-1]
    assert answer["role"] == "tool" and "w19" in answer["content"], answer

    figures = {}
    for clock, taken in (("CPU", cpu), ("wall", wall)):
        taken[DELEGATED] -= taken[ALONE]
        figures |= {f"{name}: {clock} ms each": ms for name, ms in taken.items()}
        for name, plain in (WORKFLOWS | {DELEGATED: ALONE}).items():
            figures[f"{name}: {clock} in plain turns"] = taken[name] / taken[plain]
    return figures


async def measure(rig: Rig, size: int) -> dict[str, float]:
    sections = SECTIONS + "".join(definition(name, size) for name in WORKFLOWS)
    async with Server(rig, sections=sections) as server:
        streams = [await server.attach() for _ in range(size)]
        await one_round(server, streams, "warm-up")
        rounds = [await one_round(server, streams, str(index)) for index in range(ROUNDS)]
    return {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}
