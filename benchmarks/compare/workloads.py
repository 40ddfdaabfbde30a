"""The workloads and their warm-up. Each checks every reply, and gives its figures by name."""

import asyncio
import contextlib
import itertools
import json
import math
import statistics
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any, NamedTuple

from benchmarks.compare.contenders import Contender
from benchmarks.model import text_of
from benchmarks.rig import PATIENCE
from benchmarks.script import CHAT, Script, calling, check_reply, message, words
from benchmarks.tool import TOOLS, instructions, pages, tools

Figures = dict[str, float]
TOOL = calling("add")
WARM_UP_TURNS = 2000
# A window is as many batches as fill this much CPU time.
WINDOW_SECONDS = 2
# A window that costs less than this share of the one before shows a cost that still falls.
FALLING = 0.95
AGENTS, STEPS = 8, 40


def _scaled(contender: Contender, count: int) -> int:
    return math.ceil(count * contender.scale)


@contextlib.asynccontextmanager
async def _making_requests(contender: Contender, expected: int) -> AsyncIterator[None]:
    """A skipped step would flatter a contender, and a retry would add to its cost."""
    before = await contender.rig.ask_model("/steps")
    yield
    made = await contender.rig.ask_model("/steps") - before
    assert made == expected, f"the model got {made} requests, where the work takes {expected}"


async def _turn(contender: Contender, session: str, script: Script) -> float:
    """Gives the seconds from the send to the first token."""
    began = time.perf_counter()
    async with asyncio.timeout(PATIENCE * len(script)):
        text, first = await contender.turn(session, message(script))
    check_reply(text, script)
    return first - began


async def _batch(contender: Contender, scripts: Sequence[Script], turns: int = 1) -> float:
    """Runs a new session for each script, all at once, and gives the CPU seconds."""

    async def converse(script: Script) -> None:
        session = str(uuid.uuid4())
        for _ in range(turns):
            await _turn(contender, session, script)
        await contender.leave(session)

    async with _making_requests(contender, turns * sum(map(len, scripts))):
        before = contender.cpu_seconds()
        await asyncio.gather(*map(converse, scripts))
        return contender.cpu_seconds() - before


async def _cpu_per_turn(contender: Contender, scripts: Sequence[Script], turns: int = 1) -> float:
    """The mean of the last two windows, once the cost has stopped falling or the time is up."""
    scripts = scripts[: _scaled(contender, len(scripts))]
    costs, seconds = [], 0.0
    while seconds < contender.settling_seconds * contender.scale:
        window: list[float] = []
        while sum(window) < WINDOW_SECONDS * contender.scale:
            window.append(await _batch(contender, scripts, turns))
        seconds += sum(window)
        costs.append(statistics.mean(window) / (len(scripts) * turns))
        if len(costs) > 1 and costs[-1] > FALLING * costs[-2]:
            break
    return statistics.mean(costs[-2:])


def _work(steps: int) -> list[Script]:
    """For each agent, steps of 100 tokens and one call, and then a word to end the turn."""

    def step(page: int) -> dict[str, Any]:
        call = {"name": f"read_{page % TOOLS}", "arguments": {"source": "manual", "page": page}}
        return {"tokens": 100, "calls": [call]}

    firsts = range(0, AGENTS * steps, steps)
    return [[*map(step, range(first, first + steps)), {"tokens": 1}] for first in firsts]


async def _history(contender: Contender) -> list[dict[str, Any]]:
    messages = await contender.rig.ask_model("/latest")
    return [each for each in messages if each["role"] not in ("system", "developer")]


async def _said(contender: Contender, role: str) -> list[str]:
    return [text_of(each) for each in await _history(contender) if each["role"] == role]


async def _results(contender: Contender) -> list[str]:
    """ADK sends each one wrapped in an object."""
    results = await _said(contender, "tool")
    return [str(json.loads(each)["result"]) if each[:1] == "{" else each for each in results]


async def _check_prompt(contender: Contender) -> None:
    system = (await contender.rig.ask_model("/latest"))[0]
    assert instructions(contender.size) in text_of(system), "the instructions were not sent"
    offered = await contender.rig.ask_model("/tools")
    assert set(offered) >= {each.__name__ for each in tools(contender.size)}, offered


async def first_turns(contender: Contender) -> Figures:
    """Also shows that the contender keeps its history and runs the tool."""
    session, began = str(uuid.uuid4()), time.perf_counter()
    await _turn(contender, session, CHAT)
    first_turn = contender.ready_seconds + time.perf_counter() - began
    await _turn(contender, session, TOOL)
    await contender.leave(session)
    history = await _history(contender)
    assert [each["role"] for each in history] == ["user", "assistant"] * 2 + ["tool"], history
    assert await _results(contender) == ["3"], history
    return {"ready": contender.ready_seconds, "first-turn": first_turn}


async def warm_up(contender: Contender, turns: int) -> None:
    """Turns with and without a call, until there were enough or the contender's time is up."""
    calls = _work(1) if contender.size else [TOOL] * AGENTS
    turns_left = _scaled(contender, turns)
    seconds_left = contender.settling_seconds * contender.scale
    for scripts in itertools.cycle((calls, [CHAT] * AGENTS)):
        seconds_left -= await _batch(contender, scripts, 2)
        turns_left -= 2 * len(scripts)
        if turns_left <= 0 or seconds_left <= 0:
            return


async def chat(contender: Contender) -> Figures:
    """32 sessions at once, 10 turns each, 50 tokens a reply."""
    return {"chat": await _cpu_per_turn(contender, [CHAT] * 32, 10) * 1e3}


async def tool(contender: Contender) -> Figures:
    """As chat, with one call of `add` in each turn."""
    seconds = await _cpu_per_turn(contender, [TOOL] * 32, 10)
    assert await _results(contender) == ["3"] * 10, "the model did not get every result"
    return {"tool": seconds * 1e3}


async def paced(contender: Contender) -> Figures:
    """50 sessions at once, 200 tokens 20 ms apart."""
    sessions = _scaled(contender, 50)
    # The warm-up's replies came all at once, which takes other code than a token at a time.
    await _batch(contender, [[{"tokens": 50, "gap_ms": 20}]] * sessions)
    seconds = await _batch(contender, [[{"tokens": 200, "gap_ms": 20}]] * sessions)
    return {"paced": seconds / (sessions * 200) * 1e6}


async def first_token(contender: Contender) -> Figures:
    """30 new sessions, one at a time. Opening the stream and creating the session count."""
    seconds, sessions = [], _scaled(contender, 30)
    async with _making_requests(contender, sessions):
        for _ in range(sessions):
            session = str(uuid.uuid4())
            seconds.append(await _turn(contender, session, [{"tokens": 1}]))
            await contender.leave(session)
    return {"first-token": statistics.median(seconds) * 1e3}


async def long(contender: Contender) -> Figures:
    """One session of 200 turns."""
    session, bytes_before = str(uuid.uuid4()), contender.database_bytes()
    turns, ends = _scaled(contender, 200), [time.perf_counter()]
    async with _making_requests(contender, turns):
        for _ in range(turns):
            await _turn(contender, session, CHAT)
            ends.append(time.perf_counter())
    await contender.leave(session)
    assert len(await _history(contender)) == 2 * turns - 1, "the model did not get the history"
    last = min(turns, 20)
    figures = {"long": (ends[-1] - ends[-1 - last]) / last * 1e3}
    if bytes_before is not None:
        figures["growth"] = (contender.database_bytes() - bytes_before) / 1e6
    return figures


async def agent(contender: Contender) -> Figures:
    """8 sessions at once, one turn of 40 steps each. A step's call gives 8 KB."""
    work = _work(STEPS)
    seconds = await _cpu_per_turn(contender, work)
    await _check_prompt(contender)
    # The model's last request was the end of one session, which its message tells from the rest.
    [sent] = await _said(contender, "user")
    *steps, _ = next(script for script in work if message(script) == sent)
    replies = [each.strip() for each in await _said(contender, "assistant") if each]
    assert replies == ["".join(words(step)).strip() for step in steps], "a reply was lost or cut"
    asked = [pages()[step["calls"][0]["arguments"]["page"]] for step in steps]
    assert await _results(contender) == asked, "a result was lost or cut"
    return {"agent": seconds / STEPS * 1e3}


async def prompt(contender: Contender) -> Figures:
    """As chat, with instructions and tools."""
    seconds = await _cpu_per_turn(contender, [CHAT] * 32, 10)
    await _check_prompt(contender)
    return {f"prompt-{contender.size}x": seconds * 1e3}


class Setup(NamedTuple):
    """What a contender is started with. Each setup gets a process of its own."""

    size: int = 0
    """The agent's, as benchmarks/tool.py defines it."""
    tls: bool = False
    warm_up_turns: int = WARM_UP_TURNS


class Workload(NamedTuple):
    run: Callable[[Contender], Awaitable[Figures]]
    setups: tuple[Setup, ...] = (Setup(),)
    watched: bool = False
    """Whether the caller must get a reply's text while it is being written."""
    compared: bool = True
    """Whether others run it too. If not, Sojourn is measured against itself."""


WORKLOADS = {
    "chat": Workload(chat),
    "tool": Workload(tool),
    "paced": Workload(paced, watched=True),
    "first-token": Workload(first_token, watched=True),
    "long": Workload(long),
    "agent": Workload(agent, (Setup(size=1, tls=True),)),
    "prompt": Workload(
        prompt, (Setup(1, warm_up_turns=200), Setup(10, warm_up_turns=200)), compared=False
    ),
}
