"""The fault boundary hides nothing, and an input that is refused or repeated changes nothing."""

from sojourn import v1 as pb
from sojourn_server.core.calls.questions import Ask
from sojourn_server.core.commands import is_relayed
from sojourn_server.core.inputs import GiveUp, Refuse, Settle, Submit, TakeAnswer, Wake
from sojourn_server.errors import Code, Fault, internal_fault
from tests.simulation.injection import Injected


def _is_internal(answer):
    return isinstance(answer, Fault) and answer.code == Code.INTERNAL


def _is_relayed(item):
    return isinstance(item, Submit | TakeAnswer) and is_relayed(item.command)


def _faulted(decided):
    return any(event.HasField("session_faulted") for event in decided.events)


class Containment:
    def __init__(self, session):
        self._injection = session.world.injection
        self.expects_a_salvage = False
        self._spoiled = set()  # the parent's orders whose verdict was a bug

    def event(self, event):
        assert (event.seq == 1) == event.HasField("session_created"), "a session has no creation"

    def raised(self, inputs, error):
        """That is how a fork or an import is refused."""
        if not (inputs[0].adopts or (isinstance(error, Injected) and self._injection.may_escape)):
            raise AssertionError(f"the machine raised {error!r}") from error

    def decided(self, before, inputs, facts, decided):
        salvaged = self.expects_a_salvage and _faulted(decided)
        bugs = decided.bugs[1:] if salvaged else decided.bugs
        for bug in bugs:
            if not isinstance(bug, Injected):
                raise AssertionError(f"the fault boundary caught a {type(bug).__name__}") from bug
        culprits, answers = self._injection.culprits, dict(decided.answers)
        assert bool(culprits) == bool(bugs), "a bug is not logged"
        self._spoiled.update(item.number for item in culprits if isinstance(item, TakeAnswer))
        for item in inputs:
            if isinstance(item, TakeAnswer) and item.number in self._spoiled:
                continue  # A copy gets the first verdict.
            if item in culprits or _is_relayed(item) or isinstance(item, Ask):
                continue
            assert item in answers, "an input is not answered"
            assert not _is_internal(answers[item]), "an input is refused for another's fault"
        for item in culprits:
            if item is not None and not item.vital:
                assert _is_internal(answers[item]), "an input at fault is not refused"
            elif decided.state.last_seq > len(decided.events):  # A new session has no work yet.
                failed = isinstance(item, Settle) and item.began not in decided.state.effects
                refused = item is not None and item.refusable and isinstance(answers[item], Fault)
                assert failed or refused or _faulted(decided), "a fault is not recorded"
        if culprits and not any(item is None or item.vital for item in culprits):
            asked = any(isinstance(item, GiveUp) for item in inputs)
            assert asked or not _faulted(decided), "a client's fault costs the session its work"


def _passed_on(item, decided):
    """Whether its answer may be a descendant's verdict, on this try or on one that it joined."""
    if not _is_relayed(item):
        return False
    return any(e.order_delivered.number or e.actor == item.actor.name for e in decided.events)


def _noted(item, decided):
    """Whether it is a parent's order whose verdict this round records."""
    numbers = (event.answer_decided.number for event in decided.events)
    return isinstance(item, TakeAnswer) and item.number in numbers


class Refusals:
    """Decides the round again with a blank in the place of each such input, and compares."""

    def __init__(self, session):
        self._session = session
        self._stale = set()

    def stale(self, item):
        self._stale.add(item)

    def decided(self, before, inputs, facts, decided):
        answers = dict(decided.answers)
        idle = [item for item in inputs if item in self._stale or _did_nothing(item, answers)]
        idle = [item for item in idle if not (_passed_on(item, decided) or _noted(item, decided))]
        # A question has been put by the time that a bug can spoil its answer.
        idle = [item for item in idle if not isinstance(item, Ask)]
        # The second machine has no bug, so it can only follow where every culprit is left out.
        culprits = self._session.world.injection.culprits
        if not idle or any(item not in idle or item.vital for item in culprits):
            return
        blanked = [_blank(item) if item in idle else item for item in inputs]
        before._owed = {}
        before.load(self._session.disk.load())
        without = before.decide(blanked, facts)
        late = all(isinstance(item, Settle) for item in idle)
        assert _changes(without) == _changes(decided), (
            "a late outcome had an effect" if late else "a refusal or a repeat had an effect"
        )


def _did_nothing(item, answers):
    answer = answers.get(item)
    # A repeat still brings its secrets, which a call may be waiting for after a restart.
    repeated = (
        isinstance(answer, pb.Ack) and answer.duplicate and not getattr(item, "secrets", None)
    )
    return isinstance(answer, Fault) or repeated


def _blank(item):
    return Refuse(internal_fault()) if item.refusable else Wake()


def _changes(decided):
    return decided.events, decided.state, decided.blobs, decided.costs, decided.accepted
