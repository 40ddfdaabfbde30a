"""The tools by which an agent remembers and recalls.

Memories are shared between sessions, so they have a table of their own and are in no journal. To
the machine these are tools like any other, whose calls are safe to repeat.
"""

from sojourn import v1 as pb
from sojourn_server.clock import now_ms
from sojourn_server.core import schemas
from sojourn_server.core.own_tools import define_tool
from sojourn_server.core.policy import ToolRule
from sojourn_server.core.units import timestamp
from sojourn_server.hooks import Context
from sojourn_server.slices import sliced
from sojourn_server.store.memories import MAX_PER_SCOPE, Memories
from sojourn_server.tools import results
from sojourn_server.tools.shelves import shelf_of

_RECALLED = 20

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
    async with shelf_of(memories, tenant, scope) as shelf:
        if name == "recall":
            best = await sliced(shelf.best, arguments.get("query", ""), _RECALLED)
            found = await memories.at(best)
            lines = "\n".join(f"[{m.id}] {m.text}" for key in best if (m := found.get(key)))
            return results.result([lines or "Nothing matches."])
        # Its repeats are erased too, or one of them would take its place.
        doomed = shelf.with_repeats(arguments["id"])
    for memory_id in doomed:
        await memories.erase(tenant, scope, memory_id)
    return results.result(["Forgotten." if doomed else "There is no such memory."])
