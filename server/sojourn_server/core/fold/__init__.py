"""Events into state. A transition never decides, and never looks at the config."""

from sojourn import v1 as pb
from sojourn_server.core.fold import calls, context, delegation, loops, session, turns, workflows
from sojourn_server.core.fold.table import TRANSITIONS
from sojourn_server.core.state import State
from sojourn_server.core.units import millis

__all__ = ["apply", "calls", "context", "delegation", "loops", "session", "turns", "workflows"]

_AFTER_DOWNTIME = ("turn_recovered", "session_imported", "session_forked")


def apply(state: State, event: pb.Event) -> None:
    kind = event.WhichOneof("kind")
    assert kind is not None, "an event of an unknown kind"
    assert event.seq == state.last_seq + 1, "a gap in the journal"
    time_ms = millis(event.time)
    # Measured from the latest time yet seen, since a clock may step back and be put right.
    if time_ms > state.latest_ms:
        if kind not in _AFTER_DOWNTIME and state.turn_is_working:
            state.turn.active_ms += time_ms - state.latest_ms
        state.latest_ms = time_ms
    state.last_seq = event.seq
    state.updated_ms = time_ms
    TRANSITIONS[kind](state, event, getattr(event, kind))
