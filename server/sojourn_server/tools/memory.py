"""The tools by which an agent remembers and recalls.

Memories are shared between sessions, so they have a table of their own and are in no journal. To
the machine these are tools like any other, whose calls are safe to repeat.
"""

import math
import re

from sojourn import v1 as pb
from sojourn_server.clock import now_ms
from sojourn_server.core import schemas
from sojourn_server.core.policy import ToolRule, define_tool
from sojourn_server.core.units import timestamp
from sojourn_server.hooks import Context
from sojourn_server.store.memories import MAX_PER_SCOPE, Memories
from sojourn_server.text import folded
from sojourn_server.tools import results

_RECALLED = 20
_WORD = re.compile(r"\w+")
# Thai, Japanese and Chinese put no spaces between words, so each two characters count as one.
_UNSPACED_PAIR = re.compile("(?=([\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]{2}))")

RULES = [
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
    """Gives None where the session lacks the label, so that such sessions never share a scope."""
    if setting == "session":
        return f"session/{context.session_id}"
    if setting == "agent":
        return f"agent/{context.agent}"
    key = setting.removeprefix("metadata.")
    return f"metadata/{key}/{value}" if (value := context.metadata.get(key)) else None


async def run(
    memories: Memories, setting: str, name: str, arguments_json: str, context: Context
) -> pb.ToolResult:
    if (scope := scope_of(setting, context)) is None:
        return results.failed(f"This session has no memory: it lacks {setting}.")
    arguments, tenant = schemas.parse(arguments_json), context.tenant
    if name == "remember":
        if await memories.count(tenant, scope) >= MAX_PER_SCOPE:
            return results.failed(f"Memory is full ({MAX_PER_SCOPE}): forget something first.")
        memory = pb.Memory(scope=scope, text=arguments["text"], create_time=timestamp(now_ms()))
        await memories.add(tenant, context.session_id, context.idempotency_key, memory)
        return results.result(["Remembered."])
    stored = [memory for _, memory in await memories.page(tenant, scope, 0, MAX_PER_SCOPE)][::-1]
    if name == "recall":
        found = _best({folded(each.text): each for each in stored}, arguments.get("query", ""))
        return results.result(
            ["\n".join(f"[{m.id}] {m.text}" for m in found) or "Nothing matches."]
        )
    doomed = {folded(memory.text) for memory in stored if memory.id == arguments["id"]}
    # Its repeats are erased too, or one of them would take its place.
    for memory in stored:
        if folded(memory.text) in doomed:
            await memories.erase(tenant, scope, memory.id)
    return results.result(["Forgotten." if doomed else "There is no such memory."])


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
