"""No side effect repeats by itself, or happens without what it needs."""

import json
from dataclasses import dataclass

from sojourn import v1 as pb
from sojourn_server.config import Agent


@dataclass
class Record:
    name: str
    arguments: str
    options: pb.TurnOptions
    doubts: list  # those of its turn
    agent: str = ""  # Set where it is in the background.
    step: str = ""
    starts: int = 0
    retries_ordered: int = 0
    verdict: int = 0
    approved: bool = False
    cleared_elsewhere: bool = False  # offered to clients on the word of an export

    @property
    def effect(self):
        return self.name, json.loads(self.arguments)


class Calls:
    def __init__(self, session):
        self._session = session
        self._ids = set()
        self._open = {}
        self._waits = {}
        self._in_doubt = []
        self._effects_run = set()
        self._options = {}  # by turn
        self._doubts = {}  # by turn, since a retry takes on those of the turn that failed
        self._unknown = {}  # by background call: the doubt that its outcome leaves
        self._queued_doubts = {}  # by the turn that brings the outcome
        self._next_doubts = []  # for the turn that next asks the model
        self._all_doubts = []  # each with its turn
        self._rewound_doubts = []  # for the turn that follows a rewind
        self._rewound_at = 0
        self._policies = {}  # by the event that started a call
        self._agent = ""

    def _pinned(self, event, body):
        self._agent = body.agent.name

    session_created = agent_updated = handed_off = _pinned

    def turn_queued(self, event, body):
        self._options[event.turn] = body.options
        self._doubts[event.turn] = list(self._doubts.get(body.retry_of, ()))
        if body.call_id in self._unknown:
            self._queued_doubts[event.turn] = [self._unknown.pop(body.call_id)]

    def turn_started(self, event, body):
        assert all(record.agent for record in self._open.values()), "a call outlived its turn"
        self._in_doubt = self._doubts[event.turn]
        self._in_doubt += self._rewound_doubts
        self._rewound_doubts = []
        self.turn_finished(event, body)

    def turn_finished(self, event, body):
        self._next_doubts += self._queued_doubts.pop(event.turn, ())

    def reply_started(self, event, body):
        self._in_doubt += self._next_doubts
        self._next_doubts = []

    def context_reset(self, event, body):
        if not body.for_iteration:
            self._next_doubts, self._rewound_doubts = [], []

    def turns_rewound(self, event, body):
        if body.HasField("context"):
            self._next_doubts = []
            doubts = (each for turn, each in self._all_doubts if turn >= event.turn)
            self._rewound_doubts = [each for each in doubts if each[0] > self._rewound_at]
            self._rewound_at = event.seq

    def call_deferred(self, event, body):
        record = self._open[body.result.call_id]
        record.agent, record.doubts = self._agent, list(record.doubts)

    def assistant_message(self, event, body):
        for call in body.tool_calls:
            assert call.id not in self._ids, "two calls have one id"
            self._ids.add(call.id)
            arguments = call.read_arguments_json or call.arguments_json
            arguments, options = "" if call.incomplete else arguments, self._options[event.turn]
            self._open[call.id] = Record(call.name, arguments, options, self._in_doubt)

    def call_made(self, event, call):
        assert call.id not in self._ids, "two calls have one id"
        self._ids.add(call.id)
        step, options = event.attempt_opened.step, self._options[event.turn]
        self._open[call.id] = Record(call.name, call.arguments_json, options, [], step=step)

    def guard_decided(self, event, body):
        if body.call_id:
            self._open[body.call_id].verdict = body.verdict

    def wait_started(self, event, body):
        self._waits[body.wait.id] = body.wait
        if body.wait.HasField("client_tool"):
            self._open[body.wait.client_tool.call.id].cleared_elsewhere = False

    def wait_ended(self, event, body):
        wait = self._waits.pop(body.wait_id)
        if body.outcome == pb.WAIT_OUTCOME_RELEASED and not wait.child_session_id:
            self._open[wait.client_tool.call.id].starts -= 1
        if wait.reconcile.call.id and body.outcome == pb.WAIT_OUTCOME_SATISFIED:
            self._open[wait.reconcile.call.id].retries_ordered += 1
        if wait.review.call.id and body.outcome == pb.WAIT_OUTCOME_APPROVED:
            record = self._open[wait.review.call.id]
            record.approved = True
            if body.arguments_json:
                record.arguments, record.verdict = body.arguments_json, 0

    def session_imported(self, event, body):
        for record in self._open.values():
            record.cleared_elsewhere |= record.approved or bool(record.verdict)
            record.approved, record.verdict, record.retries_ordered = False, 0, 0

    def session_faulted(self, event, body):
        if body.dropped:
            self._open.clear()

    def tool_started(self, event, body):
        assert body.call.id in self._open, "a call that has its result runs again"
        record = self._open[body.call.id]
        assert record.arguments == body.call.arguments_json, "a call runs with other arguments"
        assert record.verdict != pb.VERDICT_BLOCK, "a blocked call runs"
        assert record.approved or record.verdict != pb.VERDICT_REVIEW, "a call runs unapproved"
        options = record.options
        allowed = not options.HasField("allow_tools") or record.name in options.allow_tools.names
        assert allowed and record.name not in options.deny_tools, "a forbidden tool runs"
        record.starts += 1
        if record.starts > 1 and (body.worker_id or record.agent):
            whose = "a worker's" if body.worker_id else "a background"
            self._session.world.trace.append(f"{whose} call runs again")
        if record.agent and body.child_session_id:
            self._session.world.trace.append("a background subagent")
        if body.HasField("expire_time") and not body.worker_id:
            assert record.starts == 1, "a call was claimed twice"
            assert not record.cleared_elsewhere, "an import brought its own approval"

    def tool_finished(self, event, body):
        record = self._open.pop(body.result.call_id, None)
        assert record is not None, "a call has two results"
        if body.result.outcome in (pb.TOOL_OUTCOME_SKIPPED, pb.TOOL_OUTCOME_DENIED):
            assert not record.starts, "a call that started is said not to have run"
        if body.result.outcome == pb.TOOL_OUTCOME_UNKNOWN and not record.step:
            if record.agent:
                self._unknown[body.result.call_id] = event.seq, record.effect
            else:
                self._in_doubt.append((event.seq, record.effect))
                self._all_doubts += [(event.turn, self._in_doubt[-1])] if record.starts else []

    def written(self, event):
        if event.HasField("tool_started"):
            # After a commit that only seemed to fail, the run may begin under a later config.
            self._policies[event.seq] = self._session.world.policy
        if event.tool_started.worker_id:
            self._check_cleared(event)

    def started(self, work, state):
        if work.kind != "tool_started":
            return
        seq = work.began.seq
        assert self._session.disk.events[seq - 1] == work.began, "a tool runs before its commit"
        assert seq not in self._effects_run, "a tool ran twice"
        self._effects_run.add(seq)
        self._check_cleared(work.began)

    def _check_cleared(self, began):
        seq, policy = began.seq, self._policies[began.seq]
        record = self._open[began.tool_started.call.id]
        if (rule := policy.tools.get(record.name)) is None:
            return  # one of Sojourn's own
        of_step = Agent(tools=(rule.source,))
        agent = of_step if record.step else policy.config.agents[record.agent or self._agent]
        assert rule.source in agent.tools, "a tool runs that the config has taken away"
        assert record.approved or not rule.review, "a call runs unapproved"
        assert record.verdict or not (agent.tool_guards or rule.has_predicate), "no guard judged it"
        if rule.on_crash != "retry":
            assert record.starts == 1 or record.retries_ordered, "a tool ran twice"
            doubted = any(at < seq and effect == record.effect for at, effect in record.doubts)
            assert record.approved or not doubted, "a call in doubt is repeated unapproved"
        record.retries_ordered = 0

    def rested(self, state):
        """The turn's calls are one group, and those in the background another."""
        ids = [work.began.tool_started.call.id for work in self._session.running.values()]
        records, policy = [self._open[each] for each in ids if each], self._session.world.policy
        for group in ([r for r in records if r.agent], [r for r in records if not r.agent]):
            if len(group) > 1:
                agents = [policy.config.agents[r.agent or self._agent] for r in group if not r.step]
                most = max((agent.max_parallel_calls for agent in agents), default=len(group))
                assert len(group) <= most, "too many calls at once"
                alone = {name for name, rule in policy.tools.items() if rule.alone}
                assert all(r.name not in alone for r in group), "a tool that runs alone has company"

    def healed(self):
        assert not self._open, "a call never gets its result"
