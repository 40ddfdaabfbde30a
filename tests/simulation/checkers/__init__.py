"""The promises, each judged from the journal and from what the actors saw.

A checker keeps its own books. A method named after a kind of event is called with each such
event that reaches the disk, and `event` with every one. Events about a child's wait go to
`shown_KIND` instead. The other hooks are:

    workflow_turn(event)   the event's turn runs the workflow, from the start or as a retry
    call_made(event, call) a workflow's step has made this call
    written(event)         the session itself wrote it, just now: it is not copied history
    stale(input)           an input was posted that is a late outcome or a repeated message
    raised(inputs, error)  the machine raised
    decided(before, inputs, facts, round)
                           the machine decided a round, and `before` is a copy of it as it was
    committed(round)       the round's events reached the disk
    acked(command, ack)    an ack went out
    relaying(input)        a client sent an answer to a descendant's wait
    relay_acked(input, ack)
                           its ack went out
    given(worker_id, call) a worker received a call, and so runs it
    settled(worker_id, ticket)
                           a worker was told that its result is no longer needed
    progressed(worker_id, ticket, progress)
                           a worker's progress went out to clients
    told(input, ended)     a running tool heard how its question ended
    started(work, state)   an effect began to run
    stopped(work)          an effect ended, or was stopped
    rested(state)          a round is over
    viewed(view)           a client read the session
    nothing_due(now_ms)    the scheduler found no reason to wake the session
    quiet()                no session has an effect or an input left
    healed()               the run is over
"""

from tests.simulation.checkers.answers import Wholeness
from tests.simulation.checkers.background import Background
from tests.simulation.checkers.boundary import Containment, Refusals
from tests.simulation.checkers.budgets import Budget
from tests.simulation.checkers.calls import Calls
from tests.simulation.checkers.delegation import Child, Parent, Usage
from tests.simulation.checkers.end_users import EndUsers
from tests.simulation.checkers.history import Commands, Readers, Replay
from tests.simulation.checkers.indexes import Indexes
from tests.simulation.checkers.ledger import Ledger
from tests.simulation.checkers.loops import Loops
from tests.simulation.checkers.mcp import Unlisted
from tests.simulation.checkers.moves import Repeats
from tests.simulation.checkers.options import Options
from tests.simulation.checkers.outages import Outages, Retries, Withdrawals
from tests.simulation.checkers.phases import Phases
from tests.simulation.checkers.questions import Questions
from tests.simulation.checkers.relays import Relays
from tests.simulation.checkers.remarks import Remarks
from tests.simulation.checkers.requests import Requests
from tests.simulation.checkers.revisions import Revisions
from tests.simulation.checkers.rewinds import Rewinds
from tests.simulation.checkers.step_inputs import Inputs
from tests.simulation.checkers.turns import Crashes, Idleness, Messages, Turns
from tests.simulation.checkers.workers import Holders
from tests.simulation.checkers.workflows import Answers, Effects, Steers

DESPITE_BUGS = (
    *(Containment, Refusals, Commands, Readers, Replay, Turns, Calls, Requests),
    *(Holders, Background, Questions, Indexes, Remarks, Rewinds),
)
"""These promises hold even while a decision raises."""
ALL = (
    *(
        *DESPITE_BUGS,
        Wholeness,
        Withdrawals,
        Ledger,
        Messages,
        Idleness,
        Options,
        Loops,
        Crashes,
        Unlisted,
    ),
    *(Relays, Parent, Child, Usage, Answers, Inputs, Steers, Outages, Retries, Phases),
    Budget,
    Repeats,
    Effects,
    EndUsers,
    Revisions,
)


class Checkers:
    def __init__(self, session, kinds):
        self._checkers = {checker: checker(session) for checker in kinds}
        self._hooks = {}
        self._workflow_turn = None

    def __getitem__(self, checker):
        return self._checkers[checker]

    def keep_only(self, *kinds):
        self._checkers, self._hooks = {kind: self[kind] for kind in kinds}, {}

    def tell(self, hook, *details):
        if hook not in self._hooks:
            checkers = self._checkers.values()
            self._hooks[hook] = [getattr(c, hook) for c in checkers if hasattr(c, hook)]
        for method in self._hooks[hook]:
            method(*details)

    def read(self, events, *, fresh=False):
        for event in events:
            kind = event.WhichOneof("kind")
            body = getattr(event, kind)
            if kind.startswith("wait_") and "/" in (event.wait_ended.wait_id or body.wait.id):
                kind = f"shown_{kind}"
            self.tell("event", event)
            if kind == "workflow_opened" or event.turn_queued.retry_of == self._workflow_turn:
                self._workflow_turn = event.turn
                self.tell("workflow_turn", event)
            self.tell(kind, event, body)
            if event.attempt_opened.call.id:
                self.tell("call_made", event, body.call)
            if fresh:
                self.tell("written", event)
