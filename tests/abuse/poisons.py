"""Users' code that ends the server's process, in the way that a message names: "poison: segfault".

A server that loads this module also has the same faults planted in its own code.
"""

import asyncio
import ctypes
import math
import os
import resource
import signal
import threading
import time
from pathlib import Path

from sojourn_server.core import faults, machine
from sojourn_server.core.context.messages import text_of
from sojourn_server.core.effects import EFFECTS, EffectKind
from sojourn_server.core.turn import replies
from sojourn_server.effects import model

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
SHARED = Path(os.environ["POISON_FOLDER"])


def die(how):
    match how:
        case "segfault":
            ctypes.string_at(0)
        case "abort":
            os.abort()
        case "exit":
            os._exit(1)
        case "killed":
            # As with the OOM killer, the signal cannot be caught, and comes in the midst of work.
            ends = time.thread_time() + 0.1
            while time.thread_time() < ends:
                pass
            os.kill(os.getpid(), signal.SIGKILL)
        case "bloated":
            kept, ends = [], time.thread_time() + 1.2
            while time.thread_time() < ends:
                kept.append(b"x" * 2**20 if len(kept) < 250 else sum(range(100_000)))
            os.kill(os.getpid(), signal.SIGKILL)
        case "stray":
            thread = threading.Thread(target=die, args=["segfault"])
            thread.start()
            thread.join()


def die_of(text, place):
    if str(text).startswith(f"{place}: "):
        die(text.split()[1])


def sync_tool(how: str) -> str:
    time.sleep(0.05)
    die(how)


async def async_tool(how: str) -> str:
    await asyncio.sleep(0.05)
    die(how)


async def threaded_tool(how: str) -> str:
    await asyncio.to_thread(sync_tool, how)


def slow(name: str) -> str:
    """An innocent tool, which runs until the test lets it end."""
    with (SHARED / "ledger").open("a") as ledger:
        ledger.write(f"{name}\n")
    # Opening a named pipe waits for its other end.
    if not (SHARED / "released").exists():
        os.close(os.open(SHARED / "pipe", os.O_RDONLY))
    return "done"


def busy(name: str) -> str:
    """An innocent tool, which computes until the test lets it end."""
    noted = time.thread_time() + 1.2
    while not (SHARED / "released").exists():
        sum(range(100_000))
        if time.thread_time() > noted:
            noted = math.inf
            with (SHARED / "ledger").open("a") as ledger:
                ledger.write(f"{name}\n")
    return "done"


def guard(text):
    die_of(text, "guard")


async def context(context):
    die_of(context.metadata.get("poison"), "context")


def planner(iteration):
    die("segfault")


async def check(answer):
    die("exit")


def _settle(draft, began, reply):
    die_of(reply.message.text, "reply")
    _reply.settle(draft, began, reply)


async def _whole_prompt(code, call, history):
    prompt, entries = await _real_whole_prompt(code, call, history)
    for entry in entries.values():
        die_of(text_of(entry.message), "prompt")
    return prompt, entries


def _advance(draft):
    if (SHARED / "armed").exists() and draft.state.active:
        die_of(draft.state.metadata.get("poison"), "deciding")
    _real_advance(draft)


def _salvage(state, event):
    if (SHARED / "armed").exists():
        die_of(event.turn_queued.input.text, "loading")
    _real_salvage(state, event)


_reply, _real_advance, _real_salvage = EFFECTS["reply_started"], machine._advance, faults.salvage
EFFECTS["reply_started"] = EffectKind(replies._plan, _settle, _reply.fail)
machine._advance, faults.salvage = _advance, _salvage
_real_whole_prompt, model.whole_prompt = model.whole_prompt, _whole_prompt
