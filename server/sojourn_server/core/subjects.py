"""Names for the pieces of a session's work, by which a crash is laid at the door of one.

An effect that begins again has a new position, but the same subject.
"""

import zlib

from sojourn import v1 as pb
from sojourn_server.core.state import State

LOADING = "loading"
DECIDING = "deciding"
_MODEL_CALLS = {"reply_started": "model call", "compaction_started": "summary"}


def subject_of(began: pb.Event) -> str:
    """It is at most 45 bytes long, and holds nothing that a user has written."""
    match kind := began.WhichOneof("kind") or "":
        case "reply_started" | "compaction_started":
            return f"{_MODEL_CALLS[kind]} of turn {began.turn}"
        case "tool_started":
            return f"tool {began.tool_started.call.id}"
        case "guard_started":
            return f"guard of {began.guard_started.call_id or began.guard_started.subject_seq}"
        case "attempt_entered":
            return f"evidence {_short(began.attempt_entered.step)}"
        case "check_started":
            return f"check {_short(f'{began.check_started.step} {began.check_started.check}')}"
        case "loop_plan_started":
            return f"planner of loop {began.loop_plan_started.loop}"
    return f"message {began.seq}"


def _short(name: str) -> str:
    return f"{zlib.crc32(name.encode()):08x}"


def is_model_call(subject: str) -> bool:
    return subject.startswith(tuple(_MODEL_CALLS.values()))


def is_message(subject: str) -> bool:
    return subject.startswith("message ")


def is_users_code(subject: str) -> bool:
    return not (is_model_call(subject) or is_message(subject))


def described(state: State, began: pb.Event) -> str:
    """What an operator must look at."""
    turn = f" in turn {began.turn}" if began.turn else ""
    match began.WhichOneof("kind"):
        case "tool_started":
            return f"the tool {began.tool_started.call.name} ({began.tool_started.call.id}){turn}"
        case "guard_started":
            return f"a guard of the agent {state.agent.name}{turn}"
        case "reply_started":
            return f"the model call{turn}, or a context provider or output guard of it,"
        case "attempt_entered":
            return f"a provider of the step {began.attempt_entered.step}"
        case "check_started":
            return f"the check {began.check_started.check} of the step {began.check_started.step}"
    return f"the {subject_of(began)}"
