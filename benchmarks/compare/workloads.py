"""The workloads. Each checks every reply, and gives its figures by name."""

import asyncio
import statistics
import time
import uuid
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from benchmarks import meter
from benchmarks import tool as kit
from benchmarks.compare.contenders import Contender
from benchmarks.model import text_of
from benchmarks.rig import PATIENCE
from benchmarks.script import CHAT, Script, calling, check_reply, message

Figures = dict[str, float]
TOOL = calling("add")
STEPS = 40


async def _turn(contender: Contender, session: str, script: Script) -> float:
    """Gives the seconds from the send to the first token."""
    began = time.perf_counter()
    async with asyncio.timeout(PATIENCE):
        text, first = await contender.turn(session, message(script))
    check_reply(text, script)
    return first - began


async def _cpu_per_turn(contender: Contender, sessions: int, turns: int, script: Script) -> float:
    async def converse(session: str) -> None:
        for _ in range(turns):
            await _turn(contender, session, script)
        await contender.leave(session)

    before = meter.cpu_seconds(*contender.pids)
    await asyncio.gather(*(converse(str(uuid.uuid4())) for _ in range(sessions)))
    return (meter.cpu_seconds(*contender.pids) - before) / (sessions * turns)


async def _history(contender: Contender) -> list[dict[str, object]]:
    messages = await contender.rig.ask_model("/latest")
    return [each for each in messages if each["role"] not in ("system", "developer")]


async def warm_up(contender: Contender) -> Figures:
    """Also shows that the contender keeps its history and runs the tool."""
    session, began = str(uuid.uuid4()), time.perf_counter()
    await _turn(contender, session, CHAT)
    first_turn = contender.ready_seconds + time.perf_counter() - began
    if contender.size:
        await contender.leave(session)
        await _cpu_per_turn(contender, 8, 10, _work(0, 2))
        return {}
    await _turn(contender, session, TOOL)
    await contender.leave(session)
    history = await _history(contender)
    assert [each["role"] for each in history] == ["user", "assistant"] * 2 + ["tool"], history
    assert "3" in str(history[-1]["content"]), history
    await _cpu_per_turn(contender, 8, 2, TOOL)
    return {"ready": contender.ready_seconds, "first-turn": first_turn}


async def chat(contender: Contender) -> Figures:
    """32 sessions at once, 10 turns each, 50 tokens a reply."""
    return {"chat": await _cpu_per_turn(contender, 32, 10, CHAT) * 1e3}


async def tool(contender: Contender) -> Figures:
    """As chat, with one call of `add` in each turn."""
    return {"tool": await _cpu_per_turn(contender, 32, 10, TOOL) * 1e3}


async def paced(contender: Contender) -> Figures:
    """50 sessions at once, 200 tokens 20 ms apart."""
    seconds = await _cpu_per_turn(contender, 50, 1, [{"tokens": 200, "gap_ms": 20}])
    return {"paced": seconds / 200 * 1e6}


async def first_token(contender: Contender) -> Figures:
    """30 new sessions, one at a time. Opening the stream and creating the session count."""
    seconds = []
    for _ in range(30):
        session = str(uuid.uuid4())
        seconds.append(await _turn(contender, session, [{"tokens": 1}]))
        await contender.leave(session)
    return {"first-token": statistics.median(seconds) * 1e3}


async def long(contender: Contender) -> Figures:
    """One session of 200 turns."""
    session, bytes_before = str(uuid.uuid4()), contender.database_bytes()
    for _ in range(180):
        await _turn(contender, session, CHAT)
    began = time.perf_counter()
    for _ in range(20):
        await _turn(contender, session, CHAT)
    seconds = (time.perf_counter() - began) / 20
    await contender.leave(session)
    assert len(await _history(contender)) == 399, "the model did not get the whole history"
    return {"long": seconds * 1e3, "growth": (contender.database_bytes() - bytes_before) / 1e6}


def _work(first_page: int, steps: int) -> Script:
    """Steps of 100 tokens and one call each, and a word to end the turn."""
    calls = (
        {"name": f"read_{page % kit.TOOLS}", "arguments": {"source": "manual", "page": page}}
        for page in range(first_page, first_page + steps)
    )
    return [*({"tokens": 100, "calls": [call]} for call in calls), {"tokens": 1}]


async def _check_prompt(contender: Contender) -> None:
    system = (await contender.rig.ask_model("/latest"))[0]
    assert kit.instructions(contender.size) in text_of(system), "the instructions were not sent"
    offered = await contender.rig.ask_model("/tools")
    assert set(offered) >= {each.__name__ for each in kit.tools(contender.size)}, offered


async def agent(contender: Contender) -> Figures:
    """8 sessions at once, one turn of 40 steps each. A step's call gives 8 KB."""
    before = meter.cpu_seconds(*contender.pids)
    await asyncio.gather(
        *(_cpu_per_turn(contender, 1, 1, _work(index * STEPS, STEPS)) for index in range(8))
    )
    seconds = meter.cpu_seconds(*contender.pids) - before
    await _check_prompt(contender)
    results = [text_of(each) for each in await _history(contender) if each["role"] == "tool"]
    assert len(results) == STEPS, "the model did not get every result"
    assert min(len(each.encode()) for each in results) >= kit.PAGE_BYTES - 1, "a result was cut"
    return {"agent": seconds / (8 * STEPS) * 1e3}


async def prompt(contender: Contender) -> Figures:
    """As chat, with instructions and tools."""
    seconds = await _cpu_per_turn(contender, 32, 10, CHAT)
    await _check_prompt(contender)
    return {f"prompt-{contender.size}x": seconds * 1e3}


class Setup(NamedTuple):
    """What a contender is started with. Each setup gets a process of its own."""

    size: int = 0
    tls: bool = False


class Workload(NamedTuple):
    run: Callable[[Contender], Awaitable[Figures]]
    setups: tuple[Setup, ...] = (Setup(),)


WORKLOADS = {
    "chat": Workload(chat),
    "tool": Workload(tool),
    "paced": Workload(paced),
    "first-token": Workload(first_token),
    "long": Workload(long),
    "agent": Workload(agent, (Setup(size=1, tls=True),)),
    "prompt": Workload(prompt, (Setup(size=1), Setup(size=10))),
}
