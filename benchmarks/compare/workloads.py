"""The workloads. Each checks every reply, and gives its figures by name."""

import asyncio
import statistics
import time
import uuid

from benchmarks import meter
from benchmarks.compare.contenders import Contender
from benchmarks.rig import PATIENCE
from benchmarks.script import CHAT, Script, calling, check_reply, message

Figures = dict[str, float]
TOOL = calling("add")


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


WORKLOADS = {"chat": chat, "tool": tool, "paced": paced, "first-token": first_token, "long": long}
