"""The tools by which an agent remembers and recalls."""

import hashlib
import math
import re
from typing import Any

from sojourn import v1 as pb
from sojourn_server.clock import now_ms
from sojourn_server.core.policy import ToolRule, define_tool
from sojourn_server.core.units import timestamp
from sojourn_server.store import SessionRef, Store
from sojourn_server.text import folded
from sojourn_server.tools import Context

MAX_PER_SCOPE = 5000
MAX_BYTES = 10_000  # one memory, encoded
_RECALLED = 20
_WORD = re.compile(r"\w+")
# Thai, Japanese and Chinese put no spaces between words, so each two characters count as one.
_UNSPACED_PAIR = re.compile("(?=([\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]{2}))")

MEMORY_RULES = [
    ToolRule(definition, on_crash="retry")
    for definition in (
        define_tool(
            "remember",
            "Stores one fact for later conversations. Write it so that it stands alone.",
            text={"type": "string", "minLength": 1, "maxLength": 2000},
        ),
        define_tool(
            "recall",
            "Finds stored facts by their words. An empty query gives the newest.",
            query={"type": "string", "maxLength": 1000, "default": ""},
        ),
        define_tool(
            "forget",
            "Erases a stored fact that is wrong or out of date.",
            id={"type": "string", "pattern": "^[0-9a-f]{16}$", "description": "From recall."},
        ),
    )
]


def scope_of(setting: str, context: Context) -> str | None:
    """None where the session lacks the label, so that such sessions never share a scope."""
    if setting == "session":
        return f"session/{context.session_id}"
    if setting == "agent":
        return f"agent/{context.agent}"
    key = setting.removeprefix("metadata.")
    return f"metadata/{key}/{value}" if (value := context.metadata.get(key)) else None


async def own(store: Store, ref: SessionRef) -> list[pb.Memory]:
    """The memories that are the session's alone, and so go with a copy of it."""
    stored = await store.memories.page(ref.tenant, f"session/{ref.id}", 0, MAX_PER_SCOPE)
    return [memory for _, memory in stored]


def copied(memory: pb.Memory, to: SessionRef) -> pb.Memory:
    return pb.Memory(
        id=_id(f"{to.key} {memory.id}"),
        scope=f"session/{to.id}",
        text=memory.text,
        session_id=to.id,
        create_time=memory.create_time,
    )


def _id(seed: str) -> str:
    return hashlib.sha256(seed.encode()).hexdigest()[:16]


async def run(
    store: Store, ref: SessionRef, setting: str, name: str, arguments: Any, context: Context
) -> pb.ToolResult:
    if (scope := scope_of(setting, context)) is None:
        return _result(f"This session has no memory: it lacks {setting}.", failed=True)
    if name == "remember":
        return await _remember(store, ref, scope, arguments["text"], context)
    stored = [m for _, m in await store.memories.page(ref.tenant, scope, 0, MAX_PER_SCOPE)][::-1]
    if name == "recall":
        distinct = {folded(memory.text): memory for memory in stored}
        found = _best(distinct, arguments.get("query", ""))
        return _result("\n".join(f"[{m.id}] {m.text}" for m in found) or "Nothing matches.")
    doomed = {folded(memory.text) for memory in stored if memory.id == arguments["id"]}
    for memory in stored:  # its repeats too, or one of them would take its place
        if folded(memory.text) in doomed:
            await store.memories.erase(ref.tenant, scope, memory.id)
    return _result("Forgotten." if doomed else "There is no such memory.")


async def _remember(
    store: Store, ref: SessionRef, scope: str, text: str, context: Context
) -> pb.ToolResult:
    if await store.memories.count(ref.tenant, scope) >= MAX_PER_SCOPE:
        return _result(f"Memory is full ({MAX_PER_SCOPE}): forget something first.", failed=True)
    memory = pb.Memory(
        id=_id(context.idempotency_key),
        scope=scope,
        text=text,
        session_id=ref.id,
        create_time=timestamp(now_ms()),
    )
    await store.memories.add(store.directory.new_key(), ref, memory)
    return _result("Remembered.")


def _best(by_text: dict[str, pb.Memory], query: str) -> list[pb.Memory]:
    """Ranks by the query's words that each holds, then by age. A rare word counts for more."""
    texts, newest_first = list(by_text), list(by_text.values())
    if not (words := set(_WORD.findall(query := folded(query)))):
        return newest_first[:_RECALLED]
    words.update(_UNSPACED_PAIR.findall(query))
    scores: dict[int, float] = {}
    for word in words:
        holders = [index for index, text in enumerate(texts) if word in text]
        for index in holders:
            scores[index] = scores.get(index, 0) + math.log(1 + len(texts) / len(holders))
    ranked = sorted(scores, key=lambda index: (-scores[index], index))
    return [newest_first[index] for index in ranked[:_RECALLED]]


def _result(content: str, *, failed: bool = False) -> pb.ToolResult:
    outcome = pb.TOOL_OUTCOME_FAILED if failed else pb.TOOL_OUTCOME_SUCCEEDED
    return pb.ToolResult(outcome=outcome, content=content)
