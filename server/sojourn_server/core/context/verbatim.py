"""Chooses what a compaction carries over word for word, since a summary of it would not do."""

from collections.abc import Container, Mapping, Sequence

from sojourn import v1 as pb
from sojourn_server.core import schemas
from sojourn_server.core.context.messages import Message, estimate

SHARE = 0.3
"""The share of the window that it may fill."""


def choose(
    older: Mapping[int, Message], said: Sequence[int], carried: Container[int], room: int
) -> list[int]:
    """Gives positions in `older`. `said` holds those of the turn's task and of its steers.

    The task has the first claim on the room, then the steers and then the skills, newest first.
    """
    kept = set()
    for seq in (*said[:1], *reversed(said[1:]), *reversed(_skills(older, carried))):
        if seq in older and (size := estimate(older[seq])) <= room:
            kept.add(seq)
            room -= size
    return [seq for seq in older if seq in kept]


def _skills(older: Mapping[int, Message], carried: Container[int]) -> list[int]:
    """The results that hold a skill's instructions. One that was loaded twice counts once."""
    loads: set[str] = set()
    by_content = {}
    for seq, message in older.items():
        if isinstance(message, pb.AssistantMessage):
            loads.update(call.id for call in message.tool_calls if _loads_skill(call))
        elif isinstance(message, pb.ToolResult):
            loaded = message.call_id in loads and message.outcome == pb.TOOL_OUTCOME_SUCCEEDED
            if loaded or seq in carried:
                by_content[message.content] = seq
    return sorted(by_content.values())


def _loads_skill(call: pb.ToolCall) -> bool:
    try:
        return call.name == "load_skill" and not schemas.parse(call.arguments_json).get("file")
    except (ValueError, AttributeError):
        return False
