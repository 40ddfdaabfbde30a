"""Writes a session and its descendants as a file, one journal at a time."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial

from msgspec.structs import asdict

from sojourn import v1 as pb
from sojourn_server.api.archive import MAX_SESSIONS, VERSION, Encoder, Entry, Header, Kind
from sojourn_server.api.export_states import Outline, outline
from sojourn_server.api.paging import PIECE_BYTES, pieces
from sojourn_server.config import Config
from sojourn_server.core import sent, views
from sojourn_server.core.authority import Actor, beyond_token
from sojourn_server.core.state import State
from sojourn_server.engine.host import Host
from sojourn_server.errors import Code, Fault, no_blob
from sojourn_server.memory import Budget
from sojourn_server.store import SessionRef, Store, Stored
from sojourn_server.store.directory import Member
from sojourn_server.store.journal import PAGE_BYTES
from sojourn_server.text import quoted

_COPIES = 3
_PAUSE_POLL = 0.02
_PAUSE_PATIENCE = 30
_UNGUARDED = "exporting text that no output guard has passed"
_WAY_OUT = "or export the session without its children"


class Exports:
    def __init__(
        self, config: Callable[[], Config], host: Host, store: Store, budget: Budget
    ) -> None:
        self._budget = budget
        self._config = config
        self._host = host
        self._store = store
        self._journal = store.journal
        self._directory = store.directory

    async def export_session(
        self, actor: Actor, request: pb.ExportSessionRequest
    ) -> AsyncIterator[pb.ExportSessionResponse]:
        async for data in self._file(actor, request):
            for piece in pieces(data):
                yield pb.ExportSessionResponse(data=piece)

    async def _file(self, actor: Actor, request: pb.ExportSessionRequest) -> AsyncIterator[bytes]:
        if (top := await self._outline(actor, request.session_id)).is_unsound:
            await self._record_fault(top.ref)
            top = await self._outline(actor, request.session_id)
        members = [Member(top.ref, None, top.last_seq)]
        if not request.without_children:
            if top.needs_pause:
                await self._pause_children(actor, top)
            members = await self._tree(top.ref)
        encoder, ids = Encoder(), {member.ref.id for member in members}
        for member in members:
            is_top = member.ref == top.ref
            with contextlib.nullcontext() if is_top else _about_child(member.ref.id):
                entry = await self._entry(actor, member, None if request.without_children else ids)
                if is_top:
                    below = [each.ref.id for each in members[1:]]
                    entry = Header(VERSION, below, **asdict(entry))
                yield encoder.entry(entry)
                async for data in self._records(actor, member, encoder):
                    yield data
        if len(members) > 1:
            await self._check_unchanged(members[0])
        yield encoder.end()

    async def _record_fault(self, ref: SessionRef) -> None:
        """Without the record that waking writes, an import would take the journal for damaged."""
        await self._host.deliver(pb.DeliverRequest(tenant=ref.tenant, session_id=ref.id, tick=True))

    async def _outline(self, actor: Actor, session_id: str, through: int | None = None) -> Outline:
        name, check = (actor.tenant, session_id), partial(self._check_may_read, actor)
        return await outline(self._store, self._budget.work, name, check, through)

    def _check_may_read(self, actor: Actor, state: State) -> None:
        if not actor.reaches(state):
            raise beyond_token(f"this token is not for its agent: use one that is, {_WAY_OUT}")
        agent = self._config().agents.get(state.agent.name)
        if (agent and agent.output_guards) or sent.was_guarded(state.request_setup):
            actor.require(_UNGUARDED, "review")

    async def _pause_children(self, actor: Actor, top: Outline) -> None:
        # An export that will be refused pauses nothing, and no order may go to a damaged child.
        await self._visit_children(actor, top, once_paused=False)
        ref = top.ref
        request = pb.DeliverRequest(tenant=ref.tenant, session_id=ref.id, pause_children=True)
        await self._host.deliver(request)
        try:
            async with asyncio.timeout(_PAUSE_PATIENCE):
                top = await self._once_paused(actor, ref.id)
                await self._visit_children(actor, top, once_paused=True)
        except TimeoutError:
            raise _changed("its children have not all paused yet") from None

    async def _visit_children(self, actor: Actor, top: Outline, *, once_paused: bool) -> None:
        """Reads the descendants that have an assignment, each before those under it."""
        waiting, read = list(top.children), self._once_paused if once_paused else self._outline
        while waiting:
            if (await self._directory.find(actor.tenant, child_id := waiting.pop()))[0]:
                with _about_child(child_id):
                    waiting += (await read(actor, child_id)).children

    async def _once_paused(self, actor: Actor, session_id: str) -> Outline:
        """It reads the store, since the session may be on another node."""
        while (found := await self._outline(actor, session_id)).is_pausing_children:
            await asyncio.sleep(_PAUSE_POLL)
        return found

    async def _tree(self, top: SessionRef) -> list[Member]:
        """Depth first, and the oldest child first."""
        if len(found := await self._directory.tree(top, MAX_SESSIONS + 1)) > MAX_SESSIONS:
            message = f"an export holds at most {MAX_SESSIONS} sessions: delete some, {_WAY_OUT}"
            raise Fault(Code.OUT_OF_RANGE, "TREE_TOO_LARGE", message)
        below = defaultdict[str | None, list[Member]](list)
        waiting, members = list[Member](), list[Member]()
        for member in sorted(found, reverse=True):
            (waiting if member.ref == top else below[member.parent_id]).append(member)
        while waiting:
            members.append(member := waiting.pop())
            waiting += below.pop(member.ref.id, ())
        if not members:
            await self._directory.get(*top.name)
        return members

    async def _entry(self, actor: Actor, member: Member, ids: set[str] | None) -> Entry:
        ref, found = member.ref, await self._outline(actor, member.ref.id, member.last_seq)
        if found.is_unsound:
            await self._record_fault(ref)
            raise _changed("it had a fault to record first")
        entry = Entry(session_id=ref.id, parent_id=member.parent_id or "", keys=found.keys)
        for child_id in found.unconfirmed if ids is not None else ():
            # One that was deleted may have done some of its work.
            if not (
                child_id in (ids or ()) or (await self._directory.find(ref.tenant, child_id))[1]
            ):
                entry.unborn.append(child_id)
        return entry

    async def _records(
        self, actor: Actor, member: Member, encoder: Encoder
    ) -> AsyncIterator[bytes]:
        ref, last_seq, after = member.ref, member.last_seq, 0
        blobs = (await self._journal.blob_ids(ref.key, last_seq))[::-1]
        while after < last_seq:
            with self._budget.responses.claim(actor.tenant) as claim:
                await claim.need(PAGE_BYTES * _COPIES, "more exports")
                if not (events := await self._journal.page(ref.key, after, last_seq)):
                    break
                if any(map(views.is_unguarded, events)):
                    actor.require(_UNGUARDED, "review")
                page = [(event.seq, event.SerializeToString()) for event in events]
                del events
                claim.set(sum(len(body) for _, body in page) * 2 + PIECE_BYTES)
                records: list[bytes] = []
                for after, body in page:
                    while blobs and blobs[-1][1] <= after:
                        yield b"".join(records)
                        records = []
                        async for piece in self._blob_record(ref, blobs.pop()[0], encoder):
                            yield piece
                    records.append(encoder.record(Kind.EVENT, body))
                yield b"".join(records)
        for memory in await self._store.memories.own(ref):
            yield encoder.record(Kind.MEMORY, memory.SerializeToString())
        await self._check_unchanged(member)

    async def _check_unchanged(self, member: Member) -> None:
        """A deletion meanwhile would have left holes in the file."""
        await self._directory.get(*member.ref.name)
        await self._journal.check_not_redacted(Stored(member.ref, member.last_seq, None))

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


def _changed(why: str) -> Fault:
    return Fault(Code.ABORTED, "SESSION_CHANGED", f"{why}: try again")


@contextlib.contextmanager
def _about_child(child_id: str) -> Iterator[None]:
    try:
        yield
    except Fault as fault:
        if fault.code == Code.NOT_FOUND:
            raise _changed(f"its child {quoted(child_id)} was deleted meanwhile") from None
        advice = f". Delete that, {_WAY_OUT}" if fault.code == Code.DATA_LOSS else ""
        message = f"its child {quoted(child_id)}: {fault.failure.message}{advice}"
        raise Fault(fault.code, fault.reason, message) from None
