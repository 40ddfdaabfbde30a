"""The tools by which an agent remembers and recalls.

Memories are shared between sessions, so they have a table of their own and are in no journal. To
the machine these are tools like any other, whose calls are safe to repeat.
"""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator

from sojourn import v1 as pb
from sojourn_server.clock import now_ms
from sojourn_server.core import matching, schemas
from sojourn_server.core.own_tools import define_tool
from sojourn_server.core.policy import ToolRule
from sojourn_server.core.units import timestamp
from sojourn_server.hooks import Context
from sojourn_server.slices import paced, sliced
from sojourn_server.store.memories import MAX_PER_SCOPE, Memories
from sojourn_server.tools import recall, results

_RECALLED = 20
_PAGE = 250
_readers = weakref.WeakValueDictionary[str, asyncio.Lock]()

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
    """Gives None where the session lacks the owner or label, so that it shares no scope."""
    if setting == "session":
        return f"session/{context.session_id}"
    if setting == "agent":
        return f"agent/{context.agent}"
    if setting == "owner":
        return f"owner/{context.owner}" if context.owner else None
    key = setting.removeprefix("metadata.")
    return f"metadata/{key}/{value}" if (value := context.metadata.get(key)) else None


async def run(
    memories: Memories, setting: str, name: str, arguments_json: str, context: Context
) -> pb.ToolResult:
    if (scope := scope_of(setting, context)) is None:
        lacking = "an owner" if setting == "owner" else setting
        return results.failed(f"This session has no memory: it lacks {lacking}.")
    arguments, tenant = schemas.parse(arguments_json), context.tenant
    if name == "remember":
        if await memories.count(tenant, scope) >= MAX_PER_SCOPE:
            return results.failed(f"Memory is full ({MAX_PER_SCOPE}): forget something first.")
        memory = pb.Memory(scope=scope, text=arguments["text"], create_time=timestamp(now_ms()))
        await memories.add(tenant, context.session_id, context.idempotency_key, memory)
        return results.result(["Remembered."])
    async with _whole_scope(memories, tenant, scope) as repeats:
        if name == "recall":
            best = await recall.ranked(texts := list(repeats), arguments.get("query", ""))
            found = (repeats[texts[index]][0] for index in best[:_RECALLED])
            lines = "\n".join(f"[{m.id}] {m.text}" for m in found)
            return results.result([lines or "Nothing matches."])
        # Its repeats are erased too, or one of them would take its place.
        doomed = next((same for same in repeats.values() if arguments["id"] in _ids(same)), [])
    for memory_id in _ids(doomed):
        await memories.erase(tenant, scope, memory_id)
    return results.result(["Forgotten." if doomed else "There is no such memory."])


@contextlib.asynccontextmanager
async def _whole_scope(
    memories: Memories, tenant: str, scope: str
) -> AsyncIterator[dict[str, list[pb.Memory]]]:
    """A large scope can take 50 MB, so a tenant has only one of them in memory at a time."""
    page = rows = await memories.page(tenant, scope, 0, _PAGE)
    is_large = len(page) == _PAGE
    async with (
        _readers.setdefault(tenant, asyncio.Lock()) if is_large else contextlib.nullcontext()
    ):
        while len(page) == _PAGE and len(rows) < MAX_PER_SCOPE:
            page = await memories.page(tenant, scope, rows[-1][0], _PAGE)
            rows += page
        yield await sliced(_by_text, [memory for _, memory in rows])


def _by_text(memories: list[pb.Memory]) -> dict[str, list[pb.Memory]]:
    """The memories, newest first, with the repeats of one text together."""
    repeats: dict[str, list[pb.Memory]] = {}
    for memory in paced(reversed(memories)):
        repeats.setdefault(matching.folded(memory.text), []).append(memory)
    return repeats


def _ids(memories: list[pb.Memory]) -> list[str]:
    return [memory.id for memory in memories]
