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
from sojourn_server.tools import Context

MAX_PER_SCOPE = 5000
_RECALLED = 20
_WORD = re.compile(r"\w+")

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


async def run(
    store: Store, ref: SessionRef, setting: str, name: str, arguments: Any, context: Context
) -> pb.ToolResult:
    if (scope := scope_of(setting, context)) is None:
        return _result(f"This session has no memory: it lacks {setting}.", failed=True)
    if name == "recall":
        stored = await store.memories.page(ref.tenant, scope, 0, MAX_PER_SCOPE)
        found = _best([memory for _, memory in reversed(stored)], arguments.get("query", ""))
        return _result("\n".join(f"[{m.id}] {m.text}" for m in found) or "Nothing matches.")
    if name == "forget":
        erased = await store.memories.erase(ref.tenant, scope, arguments["id"])
        return _result("Forgotten." if erased else "There is no such memory.")
    if await store.memories.count(ref.tenant, scope) >= MAX_PER_SCOPE:
        return _result(f"Memory is full ({MAX_PER_SCOPE}): forget something first.", failed=True)
    memory = pb.Memory(
        id=hashlib.sha256(context.idempotency_key.encode()).hexdigest()[:16],
        scope=scope,
        text=arguments["text"],
        session_id=ref.id,
        create_time=timestamp(now_ms()),
    )
    await store.memories.add(store.directory.new_key(), ref, memory)
    return _result("Remembered.")


def _best(newest_first: list[pb.Memory], query: str) -> list[pb.Memory]:
    """Ranks by the query's words that each holds. A rare word counts for more."""
    if not (words := set(_WORD.findall(query.casefold()))):
        return newest_first[:_RECALLED]
    texts = [memory.text.casefold() for memory in newest_first]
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
