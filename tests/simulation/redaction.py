"""Redacts an event of a copy of a journal, and checks what becomes of the others."""

import copy
import re

from sojourn import v1 as pb
from sojourn_server.core import bounds, fold, inputs
from sojourn_server.core.context.messages import text_of
from sojourn_server.core.facts import Facts
from sojourn_server.core.machine import Machine
from sojourn_server.core.redaction.content import REDACTED
from sojourn_server.core.redaction.copies import wait_began
from sojourn_server.core.redaction.record import Redact
from sojourn_server.core.redaction.rewriting import Rewriting
from sojourn_server.core.state import State
from sojourn_server.errors import Code, Fault
from tests.simulation.checkers import Replay, Requests, Turns
from tests.simulation.disk import folded
from tests.simulation.models import shown
from tests.simulation.session import Session

_WORD = re.compile(r"<\d+>")


def _rewriting(events, seq):
    target = copy.deepcopy(events[seq - 1])
    began = wait_began(target)
    wait = events[began - 1].wait_started.wait if began else pb.Wait()
    return Rewriting(target, wait, folded(State(), events))


def redacted(session, events, seq):
    """The journal afterwards, with its record. A refusal is raised."""
    rewriting, after = _rewriting(events, seq), copy.deepcopy(events)
    if rewriting.is_needless:
        return after
    rewriting.take(after)
    changed = {new.seq for old, new in zip(events, after, strict=True) if old != new}
    assert changed == {*rewriting.bound, *rewriting.loose}, "a change would not be stored"
    assert _rewriting(after, seq).is_needless, "the message is still there"
    _check_folds([rewriting.loose.get(event.seq, event) for event in events])
    assert _check_folds(after) == rewriting.state, "the state is not the journal's fold"
    _check_no_copy(events[seq - 1], after)
    machine = Machine("tenant", session.id)
    machine.load(rewriting.state)
    facts = Facts(session.world.now_ms, session.world.policy)
    return [*after, *machine.rehearse(Redact(rewriting.outcome()), facts).events]


def check_goes_on(world, events):
    """The journal can be imported, and its next request to a model is a proper one."""
    session = Session(
        world, f"session{world.word()}", events, (Replay, Turns, Requests, _Summaries)
    )
    send = pb.Command(send={"input": {"text": world.word()}})
    for item in (inputs.Import(), inputs.Submit(world.network.actor(), send)):
        answers = []
        session.post(item, answers.append)
        session.round()
        if isinstance(answers[0], Fault):
            assert world.injection.count or answers[0].code != Code.INTERNAL, "it cannot go on"
            return


class _Summaries:
    def __init__(self, session):
        pass

    def started(self, work, state):
        for message in shown(work).values() if work.kind == "reply_started" else ():
            assert not text_of(message).endswith(f"so far]\n{REDACTED}"), "a summary is lost"


def _said(event):
    """What a client wrote in the event."""
    text = event.turn_queued.input.text + event.turn_steered.input.text
    return text if event.actor and not event.turn_queued.call_id else ""


def _check_no_copy(target, after):
    """Only a client that sent the same words again can have left them in the journal."""
    for word in _WORD.findall(_said(target)):
        if not any(word in _said(event) for event in after):
            assert all(word.encode() not in e.SerializeToString() for e in after), "a copy is left"


def _check_folds(events):
    state = State()
    for event in events:
        fold.apply(state, event)
        bounds.check(state, event)
    return state
