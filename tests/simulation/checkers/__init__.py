"""The promises, each judged from the journal and from what the actors saw.

A checker keeps its own books. A method named after a kind of event is called with each such
event that reaches the disk, and `event` with every one. Events about a child's wait go to
`shown_KIND` instead. The other hooks are:

    written(event)         the session itself wrote it, just now: it is not copied history
    acked(command, ack)    an ack went out
    started(work, state)   a step began to run
    stopped(work)          a step ended, or was stopped
    rested(state)          a round is over
    viewed(view)           a client read the session
    nothing_due(now_ms)    the scheduler found no reason to wake the session
    quiet()                no session has a step or a job left
    healed()               the run is over
"""

from tests.simulation.checkers.calls import Calls
from tests.simulation.checkers.delegation import Child, Parent, Usage
from tests.simulation.checkers.history import Commands, Readers, Replay
from tests.simulation.checkers.loops import Loops
from tests.simulation.checkers.options import Options
from tests.simulation.checkers.requests import Requests
from tests.simulation.checkers.turns import Crashes, Idleness, Messages, Turns
from tests.simulation.checkers.workflows import Answers, Inputs, Steers

_ALL = (
    *(Commands, Readers, Replay, Turns, Messages, Idleness, Options, Calls, Requests, Loops),
    *(Crashes, Parent, Child, Usage, Answers, Inputs, Steers),
)


class Checkers:
    def __init__(self, session):
        self._checkers = {checker: checker(session) for checker in _ALL}
        self._hooks = {}

    def __getitem__(self, checker):
        return self._checkers[checker]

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
            self.tell(kind, event, body)
            if fresh:
                self.tell("written", event)
