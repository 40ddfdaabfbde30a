"""One session's part of a store. It keeps copies, so nothing in memory can reach into it."""

from sojourn import v1 as pb
from sojourn_server.core import fold, snapshot


def folded(state, events):
    for event in events[state.last_seq :]:
        fold.apply(state, event)
    return state


class Disk:
    def __init__(self):
        self.events = []
        self.commit_ends = []
        self.first_events = {}  # by command id
        self.snapshot = None
        # What a scheduler reads without waking the session.
        self.needs_server = False
        self.due_ms = None
        self.status = pb.SESSION_STATUS_NEW

    def append(self, events):
        copies = [pb.Event.FromString(event.SerializeToString()) for event in events]
        for event in copies:
            if event.HasField("session_forked"):
                self.first_events.clear()
            if event.command_id:
                self.first_events.setdefault(event.command_id, event)
        self.events += copies
        self.commit_ends.append(len(self.events))
        return copies

    def load(self):
        return folded(snapshot.decode(self.snapshot), self.events)
