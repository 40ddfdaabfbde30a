"""A session follows the config between turns, and keeps all that a client chose or took away."""

import copy

from sojourn import v1 as pb
from sojourn_server.core.restrictions import limits_of

_FOLLOWED = ("instructions", "model", "temperature")


def _setting(spec, name):
    return getattr(spec if name == "instructions" else spec.profile, name)


class Revisions:
    def __init__(self, session):
        self._world = session.world
        self._spec, self._held = pb.AgentSpec(), pb.Restrictions()
        self._before = self._spec
        self._turn, self._has_replied = 0, False
        self._previous = self._last = pb.Event()
        self._workflow_turn = 0

    def event(self, event):
        self._previous, self._last = self._last, event

    def _take(self, event, body):
        self._before, self._spec = self._spec, body.agent
        self._held_before, self._held = self._held, getattr(body, "restrictions", self._held)

    session_created = session_imported = agent_updated = handed_off = _take

    def session_forked(self, event, body):
        self._held = body.restrictions

    def client_tools_set(self, event, body):
        self._spec = copy.deepcopy(self._spec)
        del self._spec.client_tools[:]
        self._spec.client_tools.extend(body.tools)

    def workflow_turn(self, event):
        self._workflow_turn = event.turn

    def turn_started(self, event, body):
        self._turn, self._has_replied = event.turn, False

    def assistant_message(self, event, body):
        self._has_replied = True

    def turn_finished(self, event, body):
        self._was_active = event.turn == self._turn
        self._turn = 0 if self._was_active else self._turn

    def _configured(self):
        return self._world.policy.config.agents.get(self._spec.name)

    def written(self, event):
        spec, agent = self._spec, self._configured()
        if event.agent_updated.by_config:
            self._check_change(agent)
        elif event.HasField("handed_off"):
            assert spec.pin or not self._before.pin, "a handoff undid a pin"
        elif event.HasField("session_imported"):
            self._check_kept()
        elif event.HasField("turn_started") and agent and not (agent.pin or spec.pin):
            self._check_follows(agent)
        elif event.HasField("turn_finished") and self._was_active:
            revision = "" if event.turn == self._workflow_turn else spec.revision
            said = event.turn_finished.result.agent_revision
            assert said == revision, "a turn names another revision than it ran"
        elif event.HasField("workflow_opened"):
            assert spec.pin, "a workflow is not pinned"
        elif (order := event.order_given.order).HasField("assignment"):
            must_be = spec.pin or order.step
            assert order.assignment.agent.pin or not must_be, "a child is not pinned"

    def _check_change(self, agent):
        self._world.trace.append("a new revision")
        assert not (self._before.pin or agent.pin), "a pinned session followed the config"
        assert self._spec.revision != self._before.revision, "a change that changes nothing"
        if self._turn:
            self._world.trace.append("a new revision for a turn that was held")
            was_held = self._previous.HasField("wait_ended") and not self._has_replied
            assert was_held, "a turn under way was altered"
        assert self._held == self._held_before, "the config changed a restriction"
        self._check_kept()
        self._check_follows(agent)

    def _check_kept(self):
        spec, before = self._spec, self._before
        kept = [_setting(spec, name) == _setting(before, name) for name in before.overridden]
        assert all(kept) and spec.overridden == before.overridden, "an override was lost"
        assert spec.client_tools == before.client_tools, "a client's tool was lost"

    def _check_follows(self, agent):
        spec, held = self._spec, self._held
        assert spec.revision == agent.revision, "a turn starts with an old revision"
        for name in {*_FOLLOWED} - {*spec.overridden}:
            assert _setting(spec, name) == (getattr(agent, name) or _setting(pb.AgentSpec(), name))
        asked = limits_of(held.overrides)
        for name in ("max_steps", "max_tokens"):
            most = min(getattr(agent, name), asked.get(name, getattr(agent, name)))
            assert getattr(spec.limits, name) == most, "a limit is neither the config's nor asked"
        assert not {*spec.tools.names} & {*held.removed_tools}, "a tool was given back"
        if spec.name in held.agent_tools:
            sources = {rule.source: None for rule in self._world.policy.tools.values()}
            whole = {*spec.tools.names} & sources.keys()
            assert whole <= {*held.agent_tools[spec.name].names}, "a tool was gained"

    def started(self, work, state):
        """The journal explains the request, whatever the config is by now."""
        since = work.disk.events[work.began.seq :]
        if work.kind == "reply_started" and not any(e.HasField("agent_updated") for e in since):
            prompt = work.effect.prompt
            assert prompt.instructions.startswith(self._spec.instructions), "other instructions"
            assert prompt.profile.temperature == self._spec.profile.temperature, "other sampling"

    def rested(self, state):
        policy = self._world.policy
        for wait in state.waits.values():
            if not wait.review.call.id or policy.unlisted or policy.unoffered:
                continue
            call = state.call(wait.review.call.id)
            agent = policy.config.agents.get(state.seen_by(call).agent.name)
            if agent and (rule := policy.tools.get(call.call.name)):
                assert rule.source in agent.tools, "a review waits for a tool that has gone"

    def wait_ended(self, event, body):
        if body.outcome == pb.WAIT_OUTCOME_WITHDRAWN and body.comment:
            self._world.trace.append("a review whose tool has gone")
