"""Acknowledged means on disk, and there is one history."""

import re

from sojourn import v1 as pb
from sojourn_server.core import snapshot, views
from sojourn_server.core.state import State
from tests.simulation.disk import folded
from tests.simulation.runners import UNGUARDED

_MARK = re.compile(rf"{UNGUARDED}(?:<\d+>)?".encode())


class Commands:
    def __init__(self, session):
        self._disk = session.disk
        self._applied = set()
        self._acked = {}

    def event(self, event):
        if event.command_id and event.command_digest:
            assert event.command_id not in self._applied, "a command was applied twice"
            self._applied.add(event.command_id)

    def session_forked(self, event, body):
        self._applied.clear()

    def acked(self, command, ack):
        first, first_ack = self._acked.get(command.id, (None, None))
        if first == command:
            assert ack.duplicate, "a repeat was not recognised"
            assert (ack.seq, ack.turn, ack.loop) == first_ack, "a repeat got another ack"
        elif first is not None:
            assert ack.failure.reason == "COMMAND_ID_REUSED", "an id was taken for two commands"
        elif not ack.HasField("failure"):
            self._check_written(command, ack)
            if command.id:
                self._acked[command.id] = command, (ack.seq, ack.turn, ack.loop)

    def _check_written(self, command, ack):
        # Before a steer may come the reply that it cut, and the cost of earlier tries.
        events = self._disk.events[ack.seq - 1 : ack.seq + 2]
        assert not command.id or events[0].command_id == command.id, "an acked command is lost"
        if text := command.send.input.text or command.steer.input.text:
            said = [e.turn_queued.input.text or e.turn_steered.input.text for e in events]
            assert text in said, "an acked message is lost"


class Readers:
    """A client that follows the journal, and now and then connects again from an old cursor."""

    def __init__(self, session):
        self._disk, self._chance = session.disk, session.world.chance
        self._seen = []
        self._held = None
        self._released = session.world.released  # a child's answer travels

    def event(self, event):
        assert event.seq == len(self._seen) + 1, "a gap in the journal"
        self._seen.append(sent := _as_sent(event))
        assert self._released >= set(_MARK.findall(sent)), "unguarded text was published"

    def reply_held(self, event, body):
        self._held = f"wait_{event.seq + 1}", body.reply.text

    def wait_ended(self, event, body):
        if self._held and (body.wait_id, body.outcome) == (self._held[0], pb.WAIT_OUTCOME_APPROVED):
            self._released.update(_MARK.findall(self._held[1].encode()))

    def viewed(self, view):
        assert view.last_seq == len(self._seen), "a view is not of what is on disk"
        shown = set(_MARK.findall(view.SerializeToString()))
        assert self._released >= shown, "unguarded text is in the session's view"
        if self._chance.random() < 0.02:
            cursor = self._chance.randint(0, view.last_seq)
            again = [_as_sent(event) for event in self._disk.events[cursor:]]
            assert again == self._seen[cursor:], "the history has changed"


def _as_sent(event):
    return views.publish(event).sent.SerializeToString(deterministic=True)


class Replay:
    """The live state is the fold of the journal, wherever snapshots are taken on the way."""

    def __init__(self, session):
        self._session = session
        self._replica = State()

    def rested(self, state):
        events, chance = self._session.disk.events, self._session.world.chance
        if chance.random() < 0.3:
            folded(self._replica, events[: chance.randint(self._replica.last_seq, len(events))])
            self._replica = snapshot.decode(snapshot.encode(self._replica))
        assert folded(self._replica, events) == state, "the state is not the journal's fold"

    def healed(self):
        whole = folded(State(), self._session.disk.events)
        assert whole == self._session.state, "the state is not the journal's fold"
