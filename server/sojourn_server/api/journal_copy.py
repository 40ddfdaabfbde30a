"""Copies the journals of an export into the store, and proves each by folding it."""

import contextlib
import logging
from collections.abc import Iterator
from typing import NamedTuple

from google.protobuf.message import DecodeError

from sojourn import v1 as pb
from sojourn_server.api.archive import MAX_RECORD_BYTES, Decoder, Entry, Kind, bad_export, entry_of
from sojourn_server.clock import Pace
from sojourn_server.core import bounds, parts
from sojourn_server.core.context.soundness import Soundness
from sojourn_server.core.context.state import ModelContext
from sojourn_server.core.delegation.renaming import Renaming
from sojourn_server.core.machine import Machine
from sojourn_server.core.proof import Proof
from sojourn_server.core.state import State
from sojourn_server.core.units import blob_id_of
from sojourn_server.errors import Fault
from sojourn_server.memory import PATIENCE, Claim, no_room
from sojourn_server.slices import sliced
from sojourn_server.store import Commit, SessionRef, Store, memories
from sojourn_server.store.journal import PAGE_BYTES, PAGE_EVENTS
from sojourn_server.store.slices import SLICE_BYTES, SLICE_ROWS

_COPIES = 3
_SHEDDING = 0.5
_DOES_NOT_FOLLOW = "does not follow from those before it"
log = logging.getLogger(__name__)


@contextlib.contextmanager
def taking_up() -> Iterator[None]:
    try:
        yield
    except Fault:
        raise
    except Exception as error:
        log.warning("an import could not be taken up", exc_info=error)
        raise bad_export("its events lead to a state that no session can be in") from None


class Room:
    """The memory of one import."""

    def __init__(self, claim: Claim) -> None:
        self.unnamed: dict[str, bytes] = {}
        """A blob is stored with the first event that names it, and never if none does."""
        self._claim = claim
        self._top: SessionRef | None = None
        self._top_bytes = self._child_bytes = self._asked = 0

    async def count(self, ref: SessionRef, state: State) -> None:
        """The topmost session's state is kept to the end, and a child's until the next child."""
        with taking_up():
            await sliced((machine := Machine(*ref.name)).load, state)
        self._top = self._top or ref
        if ref == self._top:
            self._top_bytes = machine.size
        else:
            self._child_bytes = machine.size
        await self.make(0)

    async def make(self, record_bytes: int) -> None:
        kept = sum(map(len, self.unnamed.values())) + self._top_bytes + self._child_bytes
        size = kept + (max(record_bytes, PAGE_BYTES) + PAGE_BYTES) * _COPIES
        # A claim that is larger than its pool is cut to fit, and must not queue for every record.
        before, self._asked = self._asked, size
        if size == before or self._claim.grow(size):
            return
        # An import that holds much already waits only for idle sessions to be shed.
        if not await self._claim.take(size, _SHEDDING if kept > PAGE_BYTES else PATIENCE):
            raise no_room("more imports")
        # Its client may stall, so other work must not count on its end.
        self._claim.set(self._claim.size)


class Copied(NamedTuple):
    state: State
    memories: list[pb.Memory]
    next_entry: Entry | None
    """The session that follows it in the file."""


class JournalCopier:
    def __init__(self, store: Store, decoder: Decoder, room: Room, renaming: Renaming) -> None:
        self._store = store
        self._records = decoder.records()
        self._room = room
        self._renaming = renaming

    async def copy(self, ref: SessionRef, old_id: str) -> Copied:
        """Writes the events and blobs of the file's next journal."""
        unnamed, next_entry = self._room.unnamed, None
        proof, events, remembered = Proof(), list[pb.Event](), list[pb.Memory]()
        state, soundness = proof.state, Soundness()
        blob_ids, results, forked_at, size = set[str](), set[int](), 0, 0
        folded_bytes, count_at, pace = 0, PAGE_BYTES, Pace()
        async for kind, body in self._records:
            await pace.breathe()
            if kind == Kind.CHILD:
                next_entry = entry_of(body, Entry)
                break
            if kind == Kind.MEMORY:
                remembered.append(_memory(body, len(remembered)))
                continue
            if kind == Kind.BLOB:
                unnamed[blob_id_of(body)] = body
                if len(unnamed) > PAGE_EVENTS or sum(map(len, unnamed.values())) > MAX_RECORD_BYTES:
                    raise bad_export("it holds too many blobs ahead of their events")
                continue
            events.append(event := _folded(proof, kind, body, self._renaming))
            if event.HasField("session_created") or event.HasField("session_forked"):
                self._renaming.note_budget(old_id, ref.id, state)
            if problem := soundness.problem_with(event, state):
                raise bad_export(f"event {event.seq} {problem}")
            if event.HasField("session_forked"):
                forked_at = event.seq
            elif event.HasField("tool_finished") or event.HasField("call_deferred"):
                results.add(event.seq)
            elif event.HasField("context_compacted") and _after_summary(state.context) in results:
                raise bad_export(f"event {event.seq} parts a call from its result")
            for name in {file.blob_id for _, file in parts.find(event, pb.Attachment)} - blob_ids:
                if name not in unnamed:
                    raise bad_export(f"event {event.seq} names a blob that is not in it")
                blob_ids.add(name)
                await self._append(Commit(ref, blobs={name: (event.seq, unnamed.pop(name))}))
            if (size := size + len(body)) >= SLICE_BYTES or len(events) >= SLICE_ROWS:
                await self._append(Commit(ref, events))
                events, size = [], 0
            # To measure the state costs as much as its size, so that is done less and less often.
            if (folded_bytes := folded_bytes + len(body)) >= count_at:
                await self._room.count(ref, state)
                count_at = 2 * folded_bytes
        if not state.last_seq:
            raise bad_export("it holds no events")
        if seq := proof.unexcused:
            raise bad_export(f"event {seq} {_DOES_NOT_FOLLOW}")
        await self._append(Commit(ref, events))
        if forked_at:
            await self._store.directory.forget_commands(ref, before=forked_at)
        unnamed.clear()
        await self._room.count(ref, state)
        return Copied(state, remembered, next_entry)

    async def _append(self, commit: Commit) -> None:
        await self._store.journal.append(commit)
        await self._store.meter.check(commit.ref.tenant)


def _memory(body: bytes, count: int) -> pb.Memory:
    with contextlib.suppress(DecodeError):
        if len(body) <= memories.MAX_BYTES and count < memories.MAX_PER_SCOPE:
            return pb.Memory.FromString(body)
    raise bad_export("its memories are damaged, too large or too many")


def _folded(proof: Proof, kind: int, body: bytes, renaming: Renaming) -> pb.Event:
    seq, problem = proof.state.last_seq + 1, _DOES_NOT_FOLLOW
    try:
        event = pb.Event.FromString(body)
        if event.seq == seq and event.WhichOneof("kind") is None:
            problem = "is of a kind that only a newer Sojourn knows: upgrade"
        assert kind == Kind.EVENT and event.HasField("session_created") == (seq == 1)
        renaming.apply(event)
        proof.take(event)
        bounds.check(proof.state, event)
    except Fault as fault:
        raise bad_export(f"event {seq} is beyond a limit: {fault.message}") from None
    except Exception as error:
        raise bad_export(f"event {seq} {problem}") from error
    return event


def _after_summary(context: ModelContext) -> int | None:
    """The first position that a compaction has left as it was."""
    return next(iter(context.seqs[1 + len(context.carried) :]), None)
