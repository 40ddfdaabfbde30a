"""Sessions as data: fork, export and import."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncIterator, Callable, Sequence

from google.protobuf.message import DecodeError

from sojourn import v1 as pb
from sojourn_server.clock import now_ms
from sojourn_server.core import checks, fold, lifecycle, snapshot, views
from sojourn_server.core.advance import advance
from sojourn_server.core.context import message_of
from sojourn_server.core.draft import Draft, blob_id_of, digest
from sojourn_server.core.state import State
from sojourn_server.core.units import millis
from sojourn_server.errors import Code, Fault
from sojourn_server.runtime import memory, reads
from sojourn_server.runtime.archive import Decoder, Encoder, Kind, bad_export
from sojourn_server.runtime.faults import already_exists
from sojourn_server.runtime.host import Host
from sojourn_server.runtime.loading import listing_of, load_state
from sojourn_server.store import Commit, SessionRef, Stored
from sojourn_server.store.journal import LAST, PAGE_BYTES, PAGE_EVENTS


@contextlib.asynccontextmanager
async def _staged(host: Host, tenant: str, session_id: str) -> AsyncIterator[SessionRef]:
    """A journal under construction. Unless the block ends well, nothing of it remains."""
    directory = host.store.directory
    if any(await directory.find(tenant, session_id)):
        raise already_exists(session_id)
    ref = SessionRef(directory.new_key(), tenant, session_id)
    await directory.stage(ref.key)
    try:
        yield ref
    except BaseException:
        await asyncio.shield(directory.sweep(ref.key))
        raise


async def _unveil(host: Host, ref: SessionRef, draft: Draft, memories: Sequence[pb.Memory]) -> None:
    state = draft.state
    commit = Commit(ref, draft.events, draft.blobs, listing_of(state), draft.now_ms, state.metadata)
    commit.snapshot = snapshot.encode(state)
    async with host.exclusive(ref.tenant, ref.id) as session:
        if any(await host.store.directory.find(ref.tenant, ref.id)):
            raise already_exists(ref.id)
        session.forget()
        copies = [(host.store.directory.new_key(), memory.copied(m, ref)) for m in memories]
        await host.store.directory.unveil(commit, host.store.memories.insertion(ref, copies))


async def fork(
    host: Host, tenant: str, request: pb.ForkSessionRequest, *, rewind_spec: bool
) -> pb.Session:
    """Without `rewind_spec` it takes the parent's present spec, and undoes no restriction."""
    new_id, origin = request.new_session_id or str(uuid.uuid4()), digest(request)
    checks.check_name("new_session_id", new_id)
    existing, _ = await host.store.directory.find(tenant, new_id)
    if existing and (await load_state(host.store.journal, existing)).origin == origin:
        return await reads.view_of(host, existing)
    parent = await host.find(tenant, request.session_id)
    through = await _fork_point(host, parent, request)
    state = await load_state(host.store.journal, parent, through)
    remembered = await memory.own(host.store, parent.ref)
    if through < parent.last_seq:
        remembered = [m for m in remembered if millis(m.create_time) <= state.updated_ms]
    draft = Draft(state, host.services.policy(), now_ms())
    lifecycle.fork(draft, parent.ref.id, request.metadata, origin)
    if (
        not rewind_spec
        and (spec := (await load_state(host.store.journal, parent)).agent) != state.agent
    ):
        draft.emit(pb.AgentUpdated(agent=spec))
    async with _staged(host, tenant, new_id) as ref:
        await host.store.directory.copy(parent.ref.key, ref.key, through)
        await host.find(tenant, parent.ref.id)  # or a deletion has left holes in the copy
        await _unveil(host, ref, draft, remembered)
    return views.session_view(new_id, state, hibernated=True)


async def _fork_point(host: Host, parent: Stored, request: pb.ForkSessionRequest) -> int:
    if not request.HasField("anchor"):
        checks.check_cursor("seq", request.seq, parent.last_seq)
        if request.HasField("seq") and not request.seq:
            raise Fault(Code.OUT_OF_RANGE, "CURSOR_PAST_END", "seq counts from 1")
        return request.seq or parent.last_seq
    for anchor in reversed(await reads.anchors(host.store.journal, parent.ref.key, 0, LAST)):
        if anchor.label == request.anchor and anchor.seq <= parent.last_seq:
            return anchor.seq
    message = f"the session has no anchor {checks.quoted(request.anchor)}"
    raise Fault(Code.NOT_FOUND, "ANCHOR_NOT_FOUND", message)


async def export(
    host: Host, tenant: str, session_id: str, require_reviewer: Callable[[], None]
) -> AsyncIterator[bytes]:
    stored, journal, encoder = await host.find(tenant, session_id), host.store.journal, Encoder()
    key = stored.ref.key
    blobs = (await journal.blob_ids(key, stored.last_seq))[::-1]
    agent = host.services.config.agents.get((await load_state(journal, stored)).agent.name)
    if agent and agent.output_guards:
        require_reviewer()
    yield encoder.begin(session_id)
    async for events in journal.pages(key, 0, stored.last_seq):
        records: list[bytes] = []
        for event in events:
            if (
                event.HasField("reply_held")
                or event.context_compacted.sealed
                or event.context_reset.sealed
            ):
                require_reviewer()
            while blobs and blobs[-1][1] <= event.seq:
                if blob := await journal.blob(key, blobs.pop()[0]):
                    yield b"".join([*records, encoder.record(Kind.BLOB, blob[0])])
                    records = []
            records.append(encoder.record(Kind.EVENT, event.SerializeToString()))
        yield b"".join(records)
    for fact in await memory.own(host.store, stored.ref):
        yield encoder.record(Kind.MEMORY, fact.SerializeToString())
    await host.find(tenant, session_id)  # or a deletion has left holes in the file
    yield encoder.end()


async def import_(
    host: Host, tenant: str, session_id: str, pieces: AsyncIterator[bytes]
) -> pb.Session:
    if not __debug__:  # the fold's assertions are what checks a file
        raise Fault(
            Code.FAILED_PRECONDITION,
            "ASSERTIONS_OFF",
            "the server runs under python -O, and cannot check an export",
        )
    decoder = Decoder(pieces)
    header = await decoder.header()
    session_id = session_id or header.session_id
    checks.check_name("session_id", session_id)
    async with _staged(host, tenant, session_id) as ref:
        remembered: list[pb.Memory] = []
        state = await _copy_in(host, ref, decoder, remembered)
        draft = Draft(state, host.services.policy(), now_ms())
        lifecycle.adopt(draft)
        await _unveil(host, ref, draft, remembered)
    with contextlib.suppress(Fault):  # it is stored, and whoever wakes it next takes it up
        await host.session(tenant, session_id).ask(advance)
    return await reads.view_of(host, await host.find(tenant, session_id))


async def _copy_in(
    host: Host, ref: SessionRef, decoder: Decoder, remembered: list[pb.Memory]
) -> State:
    """Writes the file's events and blobs, and proves the journal by folding it."""
    state, events, size = State(), list[pb.Event](), 0
    blob_ids, results, forked_at = set[str](), set[int](), 0
    async for kind, body in decoder.records():
        if kind == Kind.MEMORY:
            remembered.append(_memory(body, len(remembered)))
            continue
        if kind == Kind.BLOB:
            blob_ids.add(blob_id := blob_id_of(body))
            await host.store.journal.append(
                Commit(ref, blobs={blob_id: (state.last_seq + 1, body)})
            )
            continue
        events.append(event := _folded(state, kind, body))
        if event.HasField("session_forked"):
            forked_at = event.seq
        elif event.HasField("tool_finished"):
            results.add(event.seq)
        elif event.HasField("context_compacted") and results.intersection(state.context.seqs[1:2]):
            raise bad_export(f"event {event.seq} parts a call from its result")
        for file in getattr(message_of(event), "attachments", ()):
            if file.blob_id not in blob_ids:
                raise bad_export(f"event {event.seq} names a blob that is not in it")
        if (size := size + len(body)) >= PAGE_BYTES or len(events) >= PAGE_EVENTS:
            await host.store.journal.append(Commit(ref, events))
            events, size = [], 0
    if not state.last_seq:
        raise bad_export("it holds no events")
    await host.store.journal.append(Commit(ref, events))
    if forked_at:
        await host.store.directory.forget_commands(ref.key, before=forked_at)
    return state


def _memory(body: bytes, count: int) -> pb.Memory:
    with contextlib.suppress(DecodeError):
        if len(body) <= memory.MAX_BYTES and count < memory.MAX_PER_SCOPE:
            return pb.Memory.FromString(body)
    raise bad_export("its memories are damaged, too large or too many")


def _folded(state: State, kind: int, body: bytes) -> pb.Event:
    seq, problem = state.last_seq + 1, "does not follow from those before it"
    try:
        event = pb.Event.FromString(body)
        if event.seq == seq and event.WhichOneof("kind") is None:
            problem = "is of a kind that only a newer Sojourn knows: upgrade"
        assert kind == Kind.EVENT and event.HasField("session_created") == (seq == 1)
        fold.apply(state, event)
    except Exception as error:
        raise bad_export(f"event {seq} {problem}") from error
    return event
