"""A turn keeps to its checkpoints, its output schema and its limits."""

import json

from sojourn import v1 as pb


class Options:
    def __init__(self, session):
        self._world = session.world
        self._options = {}  # by turn
        self._checkpoint = None
        self._passed = set()  # calls' ids, and "" for the model's
        self._replies = 0
        self._policy = None  # that under which the latest model call was decided

    def turn_queued(self, event, body):
        self._options[event.turn] = body.options

    def turn_started(self, event, body):
        self._checkpoint, self._passed, self._replies = None, set(), 0

    def session_paused(self, event, body):
        self._checkpoint = body.call_id if body.checkpoint else None

    def session_resumed(self, event, body):
        self._passed.add(self._checkpoint)

    def reply_started(self, event, body):
        if self._options[event.turn].checkpoints.before_model:
            assert "" in self._passed, "a model call ran through a checkpoint"
        self._passed.clear()

    def tool_started(self, event, body):
        if event.turn:
            self._check_passed(event, body.call.id)

    def call_deferred(self, event, body):
        self._check_passed(event, body.result.call_id)

    def _check_passed(self, event, call_id):
        if self._options[event.turn].checkpoints.before_tool:
            assert call_id in self._passed, "a tool call ran through a checkpoint"

    def assistant_message(self, event, body):
        self._replies += 1

    def written(self, event):
        if event.HasField("reply_started"):
            self._policy = self._world.policy

    def started(self, work, state):
        # After a commit that only seemed to fail, the limit may have been lowered since.
        since = work.disk.events[work.began.seq :]
        if work.kind == "reply_started" and not any(e.HasField("agent_updated") for e in since):
            most = min(state.agent.limits.max_steps, self._policy.agent(state).max_steps)
            assert self._replies < most, "a turn went past max_steps"

    def turn_finished(self, event, body):
        typed = self._options.pop(event.turn).output_schema_json
        if typed and body.result.status == pb.TURN_STATUS_COMPLETED:
            assert json.loads(body.result.output_json) == {"n": 1}, "an answer breaks its schema"
