"""Annotations are what their events add up to, and only the conversation counts as activity."""

from sojourn_server.core.units import millis

_ACTIVITY = ("session_created", "session_forked", "turn_queued", "turn_steered", "turn_finished")
_NO_USE = ("annotated", "feedback_given", "owner_set", "agent_updated")


class Remarks:
    def __init__(self, session):
        self._annotations, self._turns = {}, 0
        self._used_ms = self._activity_ms = 0
        self._owner = ""

    def event(self, event):
        if (kind := event.WhichOneof("kind")) not in _NO_USE:
            self._used_ms = max(self._used_ms, millis(event.time))
        if kind in _ACTIVITY:
            self._activity_ms = self._used_ms
        self._turns = max(self._turns, event.turn)

    def session_created(self, event, body):
        self._annotations = dict(body.annotations)
        self._owner = body.owner

    def owner_set(self, event, body):
        assert body.owner and not self._owner, "a session changed hands"
        self._owner = body.owner

    def annotated(self, event, body):
        merged = self._annotations | dict(body.values)
        self._annotations = {key: value for key, value in merged.items() if key not in body.removed}

    def feedback_given(self, event, body):
        assert 0 < body.turn <= self._turns, "feedback on a turn that there never was"

    def committed(self, decided):
        state = decided.state
        assert state.annotations == self._annotations, "the annotations are not the journal's"
        assert state.latest_ms == self._used_ms, "a remark put off the session's expiry"
        assert state.activity_ms == self._activity_ms, "the activity is not the conversation's"
