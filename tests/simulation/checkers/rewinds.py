"""A rewind gives back the earlier context, leaves no work behind, and hides no call that ran."""

from collections import Counter

from sojourn_server.core import faults
from sojourn_server.core.context.soundness import Soundness
from sojourn_server.core.state import State


class Rewinds:
    def __init__(self, session):
        self._world = session.world
        self._state, self._soundness = State(), Soundness()
        self._rewound = set()
        self._owners = {}  # by position: the turn that a message goes back with
        self._turns_of_calls = {}
        self._ran = {}  # by call: its tool
        self._untold = set()  # the rewound calls that a reset has made the model forget
        self._before = {}  # by turn: the context and the agent as it started, and where
        self._notices = set()
        self._replaced = self._configured = self._faulted = 0  # where that last happened
        self._summaries = 0  # since the last notice
        self._brought_in = set()

    def event(self, event):
        state = self._state
        if event.HasField("turn_started"):
            self._before[event.turn] = list(state.context.seqs), state.agent.name, event.seq
        faults.salvage(state, event)
        problem = self._soundness.problem_with(event, state)
        assert not problem, f"an import would refuse it: it {problem}"

    def turn_queued(self, event, body):
        self._owners[event.seq] = self._turns_of_calls.get(body.call_id, event.turn)
        self._brought_in.update([event.turn] if body.brought_in else ())

    def _own(self, event, body):
        self._owners[event.seq] = event.turn

    turn_steered = call_deferred = tool_finished = answer_rejected = _own

    def assistant_message(self, event, body):
        self._own(event, body)
        for call in body.tool_calls:
            self._turns_of_calls[call.id] = event.turn
            if event.turn in self._brought_in:
                self._ran[call.id] = call.name

    def call_made(self, event, call):
        self._turns_of_calls[call.id] = event.turn

    def tool_started(self, event, body):
        assert self._turns_of_calls[body.call.id] not in self._rewound, "a rewound call runs"
        if body.call.name != "read_result":
            self._ran[body.call.id] = body.call.name

    def reply_started(self, event, body):
        assert event.turn not in self._brought_in, "the model is asked for a history"

    def context_compacted(self, event, body):
        self._own(event, body)
        self._replaced = event.seq
        self._summaries += 1

    def context_reset(self, event, body):
        self._replaced, self._untold = event.seq, set(self._rewound_calls())

    def session_faulted(self, event, body):
        self._faulted = event.seq

    def _rewound_calls(self):
        return [call for call in self._ran if self._turns_of_calls[call] in self._rewound]

    def turns_rewound(self, event, body):
        state, turns = self._state, set(range(event.turn, body.last_turn + 1))
        self._rewound |= turns
        assert turns.isdisjoint(turn.number for turn in state.open_turns), "a rewound turn goes on"
        left = {self._turns_of_calls[call_id] for call_id in state.background}
        assert turns.isdisjoint(left), "a rewound call goes on"
        if body.HasField("past_calls"):
            self._notices.add(event.seq)
            self._summaries = 0
            if any("/" in call.id for call in body.past_calls.calls):
                self._world.trace.append("a notice of a subagent's call")
        if not (started := turns & self._before.keys()):
            self._world.trace.append("a rewind of queued turns")
            return
        seqs, _, began = self._before[min(started)]
        if self._replaced > began:
            self._world.trace.append("a rewind across a summary or a reset")
        wanted = [seq for seq in seqs if seq not in self._notices]
        restored = [seq for seq in state.context.seqs if seq not in self._notices]
        if self._faulted < began:
            assert restored[: len(wanted)] == wanted, "the earlier context is not restored"
        assert all(seq < began or seq in self._owners for seq in restored), "a summary stays"
        self._check_told(state.context, strictly=True)

    def _check_told(self, context, *, strictly):
        owed = Counter(self._ran[c] for c in self._rewound_calls() if c not in self._untold)
        if owed and strictly and not self._faulted:
            assert context.notice in context.seqs, "the model is not told what has run"
            assert owed <= Counter(dict(context.past_calls.totals)), "a call that ran is not told"

    def started(self, work, state):
        if work.kind == "reply_started":
            owners = {self._owners.get(seq) for seq in work.effect.selection.seqs}
            assert owners.isdisjoint(self._rewound), "the model sees a rewound turn"
            self._check_told(state.context, strictly=not self._summaries)
