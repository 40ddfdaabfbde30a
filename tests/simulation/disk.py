"""One session's part of a store. It keeps copies, so nothing in memory can reach into it."""

from sojourn import v1 as pb
from sojourn_server.core import faults, fold, snapshot, views
from sojourn_server.core.state import State


def folded(state, events, apply=fold.apply):
    for event in events[state.last_seq :]:
        apply(state, event)
    return state


class Disk:
    def __init__(self):
        self.events = []
        self.commit_ends = []
        self.first_events = {}  # by command id
        self.blobs = {}
        self.snapshot = None
        self.worker_calls = {}  # by wait; nodes read this without waking the session
        # A scheduler reads this without waking the session.
        self.listing = views.listing_of(State())

    def append(self, events):
        copies = [pb.Event.FromString(event.SerializeToString()) for event in events]
        for event in copies:
            if event.HasField("session_forked"):
                self.first_events.clear()
            if event.command_id:
                self.first_events.setdefault(event.command_id, event)
        self.events += copies
        return copies

    def commit(self, decided):
        copies = self.append(decided.events)
        self.commit_ends.append(len(self.events))
        self.blobs |= {blob_id: data for blob_id, (_, data) in decided.blobs.items()}
        self.listing, self.snapshot = decided.listing, decided.snapshot or self.snapshot
        for wait_id, (_, call) in decided.worker_calls.items():
            self.worker_calls.pop(wait_id, None)
            self.worker_calls |= {wait_id: call} if call else {}
        if decided.bugs and any(event.session_faulted.dropped for event in decided.events):
            self.worker_calls.clear()
        return copies

    def load(self):
        return folded(snapshot.decode(self.snapshot), self.events, faults.salvage)

    def answer(self, lookup, facts, disk_of):
        """Adds what is stored to the facts. `disk_of` finds another session's disk, if any."""
        for command_id in lookup.command_ids & self.first_events.keys():
            facts.receipts[command_id] = self.first_events[command_id]
        for blob_id in lookup.blob_ids & self.blobs.keys():
            facts.blobs[blob_id] = self.blobs[blob_id]
            facts.blob_sizes[blob_id] = len(self.blobs[blob_id])
        for wait_id, command_id in lookup.relayed_ids:
            if (disk := disk_of(wait_id.split("/")[:-1])) and command_id in disk.first_events:
                facts.relayed_receipts[wait_id, command_id] = disk.first_events[command_id]

    def agent_name(self):
        pins = ("session_created", "session_imported", "agent_updated", "handed_off")
        kinds = ((event, event.WhichOneof("kind")) for event in reversed(self.events))
        return next(getattr(event, kind).agent.name for event, kind in kinds if kind in pins)
