"""Nothing runs again because its session was exported and imported."""

from collections import Counter

from sojourn_server.core.calls.idempotency import key_of, name_of


class Repeats:
    def __init__(self, session):
        self._session, self._world = session, session.world
        self._starts = Counter()  # by call and by step, as its journal has them
        self._steps = {}  # by call
        self._participants = {}  # by step
        self._lost = set()  # the steps whose participant stayed behind

    def tool_started(self, event, body):
        self._starts[body.call.id] += 1
        if step := self._steps.get(body.call.id):
            self._starts[step] += 1

    def call_made(self, event, call):
        self._steps[call.id] = event.attempt_opened.step

    def started(self, work, state):
        if work.kind in ("tool_started", "reply_started"):
            is_late = self._session.id in self._world.moves.exported
            assert not is_late, "work begins that the export of a paused session lacks"
        if work.kind == "tool_started":
            call_id = work.began.tool_started.call.id
            keys = self._world.moves.runs.setdefault((self._session.origin, call_id), [])
            keys.append(work.effect.context.idempotency_key)
            assert len(keys) <= self._starts[call_id], "a call ran in the original and in its copy"
            assert keys[0] == keys[-1], "a call runs again under a new key"
            if step := self._steps.get(call_id):
                self._step_ran(step, keys[-1])

    def _step_ran(self, step, key):
        """`Effects` judges the runs in a journal, so no copy may have one that the next lacks."""
        keys = self._world.moves.step_runs.setdefault((self._session.origin, step), [])
        keys.append(key)
        assert len(keys) <= self._starts[step], "a step ran in the original and in its copy"
        assert keys[0] == key, "a step runs again under a new key"

    def attempt_opened(self, event, body):
        assert body.step not in self._lost, "a lost participant's work begins again unasked"
        self._participants[body.step] = body.attempt.child_session_id

    def attempt_closed(self, event, body):
        if body.replaced:
            self._participants.pop(body.step, None)
            if event.actor:
                self._lost.discard(body.step)

    def session_imported(self, event, body):
        for step, child_id in list(self._participants.items()):
            if child_id and child_id not in body.child_session_ids:
                self._lost.add(step)
                del self._participants[step]

    def rested(self, state):
        """Few calls are both cut by a move and retried, so each is asked for its key."""
        for call in state.open_calls:
            if keys := self._world.moves.runs.get((self._session.origin, call.call.id)):
                key = key_of("tenant", self._session.id, state, name_of(call))
                assert key == keys[0], "a call runs again under a new key"

    def written(self, event):
        if event.HasField("session_imported") and event.session_imported.with_parent:
            self._world.trace.append("an imported child")
