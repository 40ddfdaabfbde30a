"""The promises, each judged from the journal and from what the actors saw.

A checker keeps its own books. A method named after a kind of event is called with each such
event that reaches the disk, and `event` with every one. The other hooks are:

    acked(command, ack)    an ack went out
    started(work, state)   a step began to run
    stopped(work)          a step ended, or was stopped
    rested(state)          a round is over
    viewed(view)           a client read the session
    nothing_due(now_ms)    the scheduler found no reason to wake the session
    healed()               the run is over
"""

from tests.simulation.checkers.calls import Calls
from tests.simulation.checkers.history import Commands, Readers, Replay
from tests.simulation.checkers.loops import Loops
from tests.simulation.checkers.options import Options
from tests.simulation.checkers.requests import Requests
from tests.simulation.checkers.turns import Idleness, Messages, Turns

_ALL = (Commands, Readers, Replay, Turns, Messages, Idleness, Options, Calls, Requests, Loops)


class Checkers:
    def __init__(self, session):
        self._checkers = [checker(session) for checker in _ALL]
        self._hooks = {}

    def tell(self, hook, *details):
        if hook not in self._hooks:
            self._hooks[hook] = [getattr(c, hook) for c in self._checkers if hasattr(c, hook)]
        for method in self._hooks[hook]:
            method(*details)

    def read(self, events):
        for event in events:
            kind = event.WhichOneof("kind")
            self.tell("event", event)
            self.tell(kind, event, getattr(event, kind))
