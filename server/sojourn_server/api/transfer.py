"""Sessions as data: fork, export and import.

A fork or an import first writes its journal where no reader can find it. The new session's machine
then takes that journal over, and the commit of its first round makes it visible.
"""

import asyncio
import contextlib
import logging
import uuid
from collections.abc import AsyncIterator, Callable

from google.protobuf.message import DecodeError

from sojourn import v1 as pb
from sojourn_server.api.archive import MAX_RECORD_BYTES, Decoder, Encoder, Kind, bad_export
from sojourn_server.api.paging import PIECE_BYTES, pieces
from sojourn_server.api.reads import Reads, anchors
from sojourn_server.config import Config
from sojourn_server.core import bounds, checks, inputs, parts, sent, views
from sojourn_server.core.authority import Actor
from sojourn_server.core.context.soundness import Soundness
from sojourn_server.core.context.state import ModelContext
from sojourn_server.core.input import Input
from sojourn_server.core.proof import Proof
from sojourn_server.core.session import budgets, owner
from sojourn_server.core.session.lifecycle import Original
from sojourn_server.core.state import State
from sojourn_server.core.units import blob_id_of, digest, millis
from sojourn_server.engine.host import Host
from sojourn_server.errors import Code, Fault, already_exists, moved, no_blob
from sojourn_server.memory import PATIENCE, Budget, Claim, no_room
from sojourn_server.store import Commit, SessionRef, Store, Stored, memories
from sojourn_server.store.budgets import sharing
from sojourn_server.store.database import Write
from sojourn_server.store.journal import LAST, PAGE_BYTES, PAGE_EVENTS
from sojourn_server.store.leases import Elsewhere
from sojourn_server.store.slices import SLICE_BYTES, SLICE_ROWS
from sojourn_server.text import quoted

_COPIES = 3
_SHEDDING = 0.5
_DOES_NOT_FOLLOW = "does not follow from those before it"
log = logging.getLogger(__name__)


class Transfers:
    def __init__(
        self, config: Callable[[], Config], host: Host, store: Store, reads: Reads, budget: Budget
    ) -> None:
        self._budget = budget
        self._config = config
        self._host = host
        self._store = store
        self._journal = store.journal
        self._directory = store.directory
        self._reads = reads

    @contextlib.asynccontextmanager
    async def staged(
        self, tenant: str, session_id: str, first: Callable[[int], list[Write]] = lambda _: []
    ) -> AsyncIterator[SessionRef]:
        """A journal under construction. Unless the block ends well, nothing of it remains.

        `first` gives more writes to begin with, for its key.
        """
        if any(await self._directory.find(tenant, session_id)):
            raise already_exists(session_id)
        await self._store.meter.check(tenant)
        ref = SessionRef(self._directory.new_key(), tenant, session_id)
        try:
            await self._directory.stage(ref, first(ref.key))
            yield ref
        except BaseException:
            await asyncio.shield(self._store.sweeper.sweep(ref.key))
            raise

    async def unveil(
        self, ref: SessionRef, state: State, first: Input[None], remembered: list[pb.Memory]
    ) -> pb.Session:
        await self._store.memories.copy(ref, remembered)
        try:
            await self._host.session(*ref.name).adopt(ref, state, first, self._directory.unveil)
        except Elsewhere:
            # The call cannot go on at another node, since this one has the staged journal.
            raise moved() from None
        return await self._reads.view(await self._directory.get(*ref.name))

    async def fork_session(
        self, actor: Actor, request: pb.ForkSessionRequest
    ) -> pb.ForkSessionResponse:
        checks.check_name("new_session_id", new_id := request.new_session_id or str(uuid.uuid4()))
        checks.check_metadata(request.metadata)
        try:
            return pb.ForkSessionResponse(session=await self._fork(actor, request, new_id))
        except Fault:
            # A repeat finds its fork, also if the first call was still under way when it began.
            existing, _ = await self._directory.find(actor.tenant, new_id)
            if not existing or (await self._journal.state(existing)).origin != digest(request):
                raise
            return pb.ForkSessionResponse(session=await self._reads.view(existing))

    async def _fork(self, actor: Actor, request: pb.ForkSessionRequest, new_id: str) -> pb.Session:
        parent = await self._directory.get(actor.tenant, request.session_id)
        through = await self._fork_point(parent, request)
        size = await self._store.user_bytes.reserve_copy(actor, parent.ref.key, through)
        state = await self._journal.state(parent, through)
        remembered = await self._store.memories.own(parent.ref)
        present = await self._journal.state(parent) if through < parent.last_seq else state
        if request.owner:
            owner.check_may_have(present, request.owner)
        budget_id = budgets.own_id(parent.ref.id, present)
        stored_sum = await self._store.budgets.spent(actor.tenant, budget_id)
        original = Original(present, stored_sum, "configure" in actor.scopes)
        if through < parent.last_seq:
            remembered = [m for m in remembered if millis(m.create_time) <= state.updated_ms]
        shared = [*present.restrictions.budgets, *(() if original.may_configure else [budget_id])]

        def first(key: int) -> list[Write]:
            writes = sharing(actor.tenant, shared, parent.ref.key, key) if shared else []
            return writes + self._store.user_bytes.adding(actor.user, key, size)

        async with self.staged(actor.tenant, new_id, first) as ref:
            await self._directory.copy(parent.ref.key, ref, through)
            # A deletion of the parent meanwhile would have left holes in the copy.
            await self._directory.get(*parent.ref.name)
            await self._journal.check_not_redacted(parent)
            return await self.unveil(ref, state, inputs.Fork(request, original), remembered)

    async def _fork_point(self, parent: Stored, request: pb.ForkSessionRequest) -> int:
        if not request.HasField("anchor"):
            checks.check_cursor("seq", request.seq, parent.last_seq)
            if request.HasField("seq") and not request.seq:
                raise Fault(Code.OUT_OF_RANGE, "CURSOR_PAST_END", "seq counts from 1")
            return request.seq or parent.last_seq
        for anchor in reversed(await anchors(self._journal, parent.ref.key, 0, LAST)):
            if anchor.label == request.anchor and anchor.seq <= parent.last_seq:
                return anchor.seq
        message = f"the session has no anchor {quoted(request.anchor)}"
        raise Fault(Code.NOT_FOUND, "ANCHOR_NOT_FOUND", message)

    async def export_session(
        self, actor: Actor, request: pb.ExportSessionRequest
    ) -> AsyncIterator[pb.ExportSessionResponse]:
        async for data in self._records(actor, request.session_id):
            for piece in pieces(data):
                yield pb.ExportSessionResponse(data=piece)

    async def _records(self, actor: Actor, session_id: str) -> AsyncIterator[bytes]:
        stored, state = await self._store.read(actor.tenant, session_id)
        if state.unsound:
            # Waking records the fault, without which an import would take the journal for damaged.
            tick = pb.DeliverRequest(tenant=actor.tenant, session_id=session_id, tick=True)
            await self._host.deliver(tick)
            stored, state = await self._store.read(actor.tenant, session_id)
        key, encoder = stored.ref.key, Encoder()
        blobs = (await self._journal.blob_ids(key, stored.last_seq))[::-1]
        unguarded = "exporting text that no output guard has passed"
        agent = self._config().agents.get(state.agent.name)
        if (agent and agent.output_guards) or sent.was_guarded(state.request_setup):
            actor.require(unguarded, "review")
        yield encoder.begin(session_id)
        after = 0
        while after < stored.last_seq:
            with self._budget.responses.claim(actor.tenant) as claim:
                await claim.need(PAGE_BYTES * _COPIES, "more exports")
                if not (events := await self._journal.page(key, after, stored.last_seq)):
                    break
                if any(map(views.is_unguarded, events)):
                    actor.require(unguarded, "review")
                page = [(event.seq, event.SerializeToString()) for event in events]
                del events
                claim.set(sum(len(body) for _, body in page) * 2 + PIECE_BYTES)
                records: list[bytes] = []
                for after, body in page:
                    while blobs and blobs[-1][1] <= after:
                        yield b"".join(records)
                        records = []
                        async for piece in self._blob_record(stored.ref, blobs.pop()[0], encoder):
                            yield piece
                    records.append(encoder.record(Kind.EVENT, body))
                yield b"".join(records)
        for memory in await self._store.memories.own(stored.ref):
            yield encoder.record(Kind.MEMORY, memory.SerializeToString())
        # A deletion meanwhile would have left holes in the file.
        await self._directory.get(*stored.ref.name)
        await self._journal.check_not_redacted(stored)
        yield encoder.end()

    async def _blob_record(
        self, ref: SessionRef, blob_id: str, encoder: Encoder
    ) -> AsyncIterator[bytes]:
        """It waits for no room, since the claim for its export's page covers one piece."""
        offset, size = 0, 1
        while offset < size:
            if (found := await self._journal.blob(ref.key, blob_id, offset, PIECE_BYTES)) is None:
                # Only a deletion, a redaction or damage takes a blob away.
                await self._directory.get(*ref.name)
                raise no_blob(blob_id)
            piece, size = found
            opening = b"" if offset else encoder.opening(Kind.BLOB, size)
            yield opening + encoder.part(piece)
            offset += PIECE_BYTES

    async def import_session(
        self,
        actor: Actor,
        first: pb.ImportSessionRequest,
        rest: AsyncIterator[pb.ImportSessionRequest],
    ) -> pb.ImportSessionResponse:
        if not __debug__:
            why = "the server runs under python -O, but the fold's assertions must check an export"
            raise Fault(Code.FAILED_PRECONDITION, "ASSERTIONS_OFF", why)
        # Its frames wait for room among requests, so what it keeps of them counts as work.
        with self._budget.work.claim(actor.tenant) as claim:
            room = _Room(claim)
            decoder = Decoder(first.data, (request.data async for request in rest), room.make)
            return await self._import(actor, first, decoder, room)

    async def _import(
        self, actor: Actor, first: pb.ImportSessionRequest, decoder: Decoder, room: "_Room"
    ) -> pb.ImportSessionResponse:
        header = await decoder.header()
        checks.check_name("session_id", session_id := first.session_id or header.session_id)
        async with self.staged(actor.tenant, session_id) as ref:
            state, remembered = await self._copy_in(ref, decoder, room.unnamed)
            try:
                taken = inputs.Import(header.session_id)
                session = await self.unveil(ref, state, taken, remembered)
            except Fault:
                raise
            except Exception as error:
                log.warning("an import could not be taken up", exc_info=error)
                raise bad_export("its events lead to a state that no session can be in") from None
        return pb.ImportSessionResponse(session=session)

    async def _copy_in(
        self, ref: SessionRef, decoder: Decoder, unnamed: dict[str, bytes]
    ) -> tuple[State, list[pb.Memory]]:
        """Writes the file's events and blobs, and proves the journal by folding it."""
        proof, events, remembered = Proof(), list[pb.Event](), list[pb.Memory]()
        state, soundness = proof.state, Soundness()
        blob_ids, results, forked_at, size = set[str](), set[int](), 0, 0
        async for kind, body in decoder.records():
            if kind == Kind.MEMORY:
                remembered.append(_memory(body, len(remembered)))
                continue
            if kind == Kind.BLOB:
                unnamed[blob_id_of(body)] = body
                if len(unnamed) > PAGE_EVENTS or sum(map(len, unnamed.values())) > MAX_RECORD_BYTES:
                    raise bad_export("it holds too many blobs ahead of their events")
                continue
            events.append(event := _folded(proof, kind, body))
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
                await self.append(Commit(ref, blobs={name: (event.seq, unnamed.pop(name))}))
            if (size := size + len(body)) >= SLICE_BYTES or len(events) >= SLICE_ROWS:
                await self.append(Commit(ref, events))
                events, size = [], 0
        if not state.last_seq:
            raise bad_export("it holds no events")
        if seq := proof.unexcused:
            raise bad_export(f"event {seq} {_DOES_NOT_FOLLOW}")
        await self.append(Commit(ref, events))
        if forked_at:
            await self._directory.forget_commands(ref, before=forked_at)
        return state, remembered

    async def append(self, commit: Commit) -> None:
        await self._journal.append(commit)
        await self._store.meter.check(commit.ref.tenant)


class _Room:
    """The memory of one import."""

    def __init__(self, claim: Claim) -> None:
        self.unnamed: dict[str, bytes] = {}
        """A blob is stored with the first event that names it, and never if none does."""
        self._claim = claim

    async def make(self, record_bytes: int) -> None:
        kept = sum(map(len, self.unnamed.values()))
        size = kept + (max(record_bytes, PAGE_BYTES) + PAGE_BYTES) * _COPIES
        if size == self._claim.size or self._claim.grow(size):
            return
        # An import that holds blobs waits only for idle sessions to be shed.
        if not await self._claim.take(size, _SHEDDING if kept > PAGE_BYTES else PATIENCE):
            raise no_room("more imports")
        # Its client may stall, so other work must not count on its end.
        self._claim.set(self._claim.size)


def _memory(body: bytes, count: int) -> pb.Memory:
    with contextlib.suppress(DecodeError):
        if len(body) <= memories.MAX_BYTES and count < memories.MAX_PER_SCOPE:
            return pb.Memory.FromString(body)
    raise bad_export("its memories are damaged, too large or too many")


def _folded(proof: Proof, kind: int, body: bytes) -> pb.Event:
    seq, problem = proof.state.last_seq + 1, _DOES_NOT_FOLLOW
    try:
        event = pb.Event.FromString(body)
        if event.seq == seq and event.WhichOneof("kind") is None:
            problem = "is of a kind that only a newer Sojourn knows: upgrade"
        assert kind == Kind.EVENT and event.HasField("session_created") == (seq == 1)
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
