"""A tree's budget is never overspent, and refuses nothing while some of it is left.

Each session is held to its own journal. What holds between every parent and child holds for a tree.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from sojourn_server.config import Agent
from sojourn_server.core.units import tokens
from tests.simulation.checkers.delegation import Usage

# A cost shows a little after its grant, and the few children of one reply may each ask meanwhile.
_MOST_IDLE_GRANTS = 8
_SKIPS = {"reached max_subagents": "subagents", "reached its budget of tokens": "tokens"}


def _amounts(allowance):
    return {part.name: amount for part, amount in allowance.ListFields()}


@dataclass
class Books:
    """Of one assignment."""

    granted: dict
    payer: int = 0
    call_id: str = ""
    returned: Counter = field(default_factory=Counter)
    spent: Counter = field(default_factory=Counter)
    refused: set = field(default_factory=set)
    idle_grants: int = 0  # since it last reported a cost
    cancelled: bool = False

    def left(self, part):
        return self.granted.get(part, 0) - self.returned[part] - self.spent[part]


class Budget:
    def __init__(self, session):
        self._session, self._world = session, session.world
        self._children = {}
        self._share, self._share_turn, self._before = None, 0, 0
        self._aside = defaultdict(Counter)  # by turn: what its own usage does not show
        self._origins = {}  # by background call: its turn, and its agent once that has gone
        self._agent, self._turn = None, 0
        self._workflow = None, 0  # its turn and its max_tokens
        self._iteration = 0  # the latest turn that a loop has had a workflow for
        self._given = set()  # the parts of which the latest order gave more

    def session_created(self, event, body):
        self._agent = body.agent

    def handed_off(self, event, body):
        self._origins = {call_id: self._payer(call_id) for call_id in self._origins}
        self._agent = body.agent

    def agent_updated(self, event, body):
        """New limits for the same agent bind its background calls too."""
        same = body.agent.name == self._agent.name
        (self.session_created if same else self.handed_off)(event, body)

    def session_forked(self, event, body):
        self._children, self._share = {}, None

    def session_imported(self, event, body):
        kept = body.child_session_ids
        self._children = {name: each for name, each in self._children.items() if name in kept}
        self._share, self._agent = self._share if body.with_parent else None, body.agent

    def turn_started(self, event, body):
        self._turn = event.turn

    def workflow_opened(self, event, body):
        self._workflow = event.turn, body.definition.max_tokens

    def workflow_turn(self, event):
        self._workflow = event.turn, self._workflow[1]

    def call_deferred(self, event, body):
        self._origins[body.result.call_id] = event.turn, None

    def order_taken(self, event, body):
        if body.assignment:
            self._share, self._before = Books(_amounts(body.allowance)), self._usage.spent()
        if body.HasField("grant"):
            self._share.granted = _amounts(body.grant.total)
            self._share.refused |= set(body.grant.spent)
        self._share_turn = event.turn

    def report_made(self, event, body):
        if self._share:
            self._share.returned = Counter(_amounts(body.report.returned))

    def order_given(self, event, body):
        order, self._given = body.order, set()
        if order.HasField("assignment"):
            payer, granted = self._payer(order.call_id)[0], _amounts(order.assignment.allowance)
            self._children[order.child_session_id] = Books(granted, payer, order.call_id)
            if order.assignment.HasField("workflow") and not order.call_id:
                self._iteration = payer
            self._count_subagents(payer, 0 if order.step else 1)
            self._given = {part for part, amount in granted.items() if amount}
            self._given |= set() if order.step else {"subagents"}
        elif order.cancel and order.child_session_id in self._children:
            self._children[order.child_session_id].cancelled = True
        elif order.HasField("grant"):
            child, total = self._children[order.child_session_id], _amounts(order.grant.total)
            self._given = {part for part in total if total[part] > child.granted[part]}
            assert self._given or order.grant.spent, "a grant says nothing"
            child.granted, child.idle_grants = total, child.idle_grants + 1
            assert child.idle_grants <= _MOST_IDLE_GRANTS, "the asking never ends"

    def order_delivered(self, event, body):
        if body.HasField("failure"):
            child = self._children.pop(body.child_session_id)
            # An iteration that could not pin its workflow tries again, and pays for one only.
            is_wanted = not child.call_id and child.payer == self._iteration and not child.cancelled
            if is_wanted and body.failure.reason == "PROVIDER_MISSING":
                self._count_subagents(child.payer, -1)

    def child_reported(self, event, body):
        report = body.report
        child = self._children[report.child_session_id]
        if not event.turn:
            self._aside[child.payer]["tokens"] += tokens(report.usage) - child.spent["tokens"]
        self._count_subagents(child.payer, report.subagents - child.spent["subagents"])
        spent = Counter(tokens=tokens(report.usage), subagents=report.subagents)
        child.idle_grants, child.spent = child.idle_grants if spent == child.spent else 0, spent
        child.returned = Counter(_amounts(report.returned))
        assert "subagents" not in child.granted or child.left("subagents") >= 0, (
            "too many subagents"
        )
        if body.done:
            del self._children[report.child_session_id]

    def _count_subagents(self, payer, count):
        self._aside[payer]["subagents"] += count
        if self._share and payer == self._share_turn:
            self._share.spent["subagents"] += count

    @property
    def _usage(self):
        return self._session.checkers[Usage]

    def _payer(self, call_id):
        turn, agent = self._origins.get(call_id, (self._turn, None))
        return turn, self._agent if agent is None else agent

    @property
    def _binding_share(self):
        return self._share if self._share_turn == self._turn else None

    def _limits(self, part, call_id):
        """For each limit on a call's turn: what is unspent, and the children that draw on it."""
        (turn, pinned), everyone = self._payer(call_id), list(self._children.values())
        live = self._world.policy.config.agents.get(pinned.name) or Agent()
        most = {"tokens": min(pinned.limits.max_tokens, live.max_tokens)}
        most["subagents"] = live.max_subagents
        budgets = [each for each in (pinned.max_session_tokens, live.max_session_tokens) if each]
        if turn == self._workflow[0]:
            most, budgets = {"tokens": self._workflow[1]}, []
        spent = self._aside[turn] + Counter(tokens=self._usage.spent(turn))
        if most.get(part):
            yield most[part] - spent[part], [child for child in everyone if child.payer == turn]
        if budgets and part == "tokens":
            yield min(budgets) - self._usage.spent(), everyone

    def _free(self, part, call_id):
        limits = list(self._limits(part, call_id))
        if (share := self._binding_share) and part in share.granted:
            share.spent["tokens"] = self._usage.spent() - self._before
            limits.append((share.left(part), self._children.values()))
        free = (left - sum(max(0, c.left(part)) for c in children) for left, children in limits)
        return min(free, default=1)

    def _check_refusal(self, part, call_id=""):
        refused = (share := self._binding_share) and part in share.refused
        spent = any(left < 1 for left, _ in self._limits(part, call_id))
        assert refused or spent, f"work is refused while there are {part} left"

    def written(self, event):
        order = event.order_given.order
        if order.HasField("assignment") or order.HasField("grant"):
            call_id = self._children[order.child_session_id].call_id
            for part in self._given:
                assert self._free(part, call_id) >= 0, f"more {part} are given than there are"
            for part in order.grant.spent:
                self._check_refusal(part, call_id)
        # A turn's first call is free of its own max_tokens, which only guards could have spent.
        if event.HasField("reply_started") and (self._children or self._binding_share):
            free = self._free("tokens", "")
            own = min(left for left, _ in self._limits("tokens", ""))
            assert free > 0 or own < 1, "a model call begins on tokens that are another's"
        # A budget that forks share is summed in the store, and has no allowances.
        failure = event.turn_finished.result.failure
        is_spent = failure.reason == "MAX_TOKENS" or failure.message.startswith(
            "the session reached"
        )
        # An iteration fails as its workflow did, whose own journal is held to this rule.
        if is_spent and event.turn != self._iteration:
            self._check_refusal("tokens")
        result = event.tool_finished.result
        for words, part in _SKIPS.items():
            if result.content.startswith(f"Not run: this turn {words}"):
                self._check_refusal(part, result.call_id)

    def quiet(self):
        """With no message on its way, a child that asks can only be waiting for a person."""
        state = self._session.disk.load()
        if state.link is None and any(child.wanted for child in state.children.values()):
            anyone = (session.disk.load() for session in self._world.stored())
            assert any(each.waits or each.pause for each in anyone), "askers wait for each other"
