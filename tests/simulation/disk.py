"""One session's part of a store. It keeps copies, so nothing in memory can reach into it."""

from types import SimpleNamespace

from sojourn import v1 as pb
from sojourn_server.core import faults, fold, snapshot, views
from sojourn_server.core.state import State
from sojourn_server.engine.tails import read_tail
from sojourn_server.store import SessionRef
from tests.simulation.models import at_once


def folded(state, events, apply=fold.apply):
    for event in events[state.last_seq :]:
        apply(state, event)
    return state


class _Journals:
    """A session's key is its disk."""

    async def landmarks(self, disk, kind, after, limit):
        return [event for event in disk.events if event.HasField(kind) and event.turn > after][
            :limit
        ]

    async def pages(self, disk, after, through):
        yield disk.events[after:through]

    async def fold_rest(self, stored, state, through):
        return folded(state, stored.ref.key.events[:through], faults.salvage)


class _Directory:
    def __init__(self, disks):
        self._disks = disks

    async def descendant(self, parent, path):
        disk = self._disks.get(path[0])
        return disk if disk and disk.listing.parent_id == parent.id else None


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
            if event.command_id and event.command_digest:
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

    def find_tails(self, lookup, facts, session_id, state, disks):
        """Runs the server's own reader. `disks` has every session's, by id."""
        store = SimpleNamespace(journal=_Journals(), directory=_Directory(disks))
        for turn in {named or state.last_standing_turn for named in lookup.rewound_turns}:
            if tail := at_once(read_tail(store, SessionRef(self, "", session_id), state, turn)):
                facts.tails[turn] = tail

    def agent_name(self):
        pins = ("session_created", "session_imported", "agent_updated", "handed_off")
        kinds = ((event, event.WhichOneof("kind")) for event in reversed(self.events))
        return next(getattr(event, kind).agent.name for event, kind in kinds if kind in pins)
