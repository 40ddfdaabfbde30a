"""The work behind each kind of step.

Preparing a step copies what it needs from the state, which is then as committed. The effect
that comes of it runs later, when the state may have moved on, and never looks at it.
"""

from collections.abc import Callable

from sojourn_server.core.state import State
from sojourn_server.runtime.effects import (
    attempts,
    guards,
    messages,
    planners,
    reply,
    summary,
    tool_call,
)
from sojourn_server.runtime.effects.scene import Effect, Scene

__all__ = ["Effect", "prepare"]

_BY_KIND: dict[str | None, Callable[[Scene, State], Effect]] = {
    "reply_started": reply.prepare,
    "tool_started": tool_call.prepare,
    "guard_started": guards.prepare,
    "compaction_started": summary.prepare,
    "loop_plan_started": planners.prepare,
    "order_given": messages.prepare_order,
    "report_made": messages.prepare_report,
    "attempt_entered": attempts.prepare_entry,
    "check_started": attempts.prepare_check,
}


def prepare(scene: Scene, state: State) -> Effect:
    return _BY_KIND[scene.began.WhichOneof("kind")](scene, state)
