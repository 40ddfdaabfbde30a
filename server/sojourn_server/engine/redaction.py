"""Takes a message out of its session, and out of the copies and relatives that share it."""

import contextlib
import dataclasses
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence

from sojourn import v1 as pb
from sojourn_server.core import checks, snapshot
from sojourn_server.core.inputs import Wake
from sojourn_server.core.redaction.copies import check_holds_message, wait_began
from sojourn_server.core.redaction.record import Redact
from sojourn_server.core.redaction.relayed import Relayed, id_in_copy, names_in
from sojourn_server.core.redaction.rewriting import Rewriting
from sojourn_server.core.units import millis
from sojourn_server.core.views import card_of
from sojourn_server.engine.counterparts import Counterparts
from sojourn_server.engine.session import LiveSession
from sojourn_server.engine.watch import Until
from sojourn_server.errors import Code, Fault, internal_fault, moved, not_found
from sojourn_server.slices import paced, sliced
from sojourn_server.store import Commit, SessionRef, Store
from sojourn_server.store.database import Write
from sojourn_server.store.slices import SLICE_BYTES, SLICE_ROWS
from sojourn_server.text import quoted

MAX_NAMED = 1000
_MAX_RESPONSE_BYTES = 3 * 2**20

_Done = tuple[SessionRef, pb.MessageRedacted]


class Redactor:
    def __init__(
        self,
        store: Store,
        session: Callable[[str, str], LiveSession],
        exchange: Callable[[pb.DeliverRequest], Awaitable[pb.DeliverResponse]],
    ) -> None:
        self._store = store
        self._session = session
        self._exchange = exchange

    async def redact(self, tenant: str, session_id: str, seq: int) -> pb.RedactMessageResponse:
        """It fails unless every copy is redacted. A repeat then does those that are left."""
        stored = await self._store.directory.get(tenant, session_id)
        checks.check_cursor("seq", seq, stored.last_seq)
        ref, target = stored.ref, await self._event(stored.ref, seq)
        check_holds_message(target)
        done = await self._redact_everywhere(ref, target, set())
        return await self._response(done, millis(target.time))

    async def _redact_everywhere(
        self, ref: SessionRef, target: pb.Event, followed: set[tuple[str, str]]
    ) -> list[_Done]:
        """`followed` has the tasks and answers that have been redacted on one side."""
        done = await self._redact_shared(ref, target)
        for holder, redacted in list(done):
            done += await self._redact_above(holder, redacted)
            async for other in Counterparts(self._store).of(holder, set(redacted.seqs)):
                if other.message in followed:
                    continue
                followed.add(other.message)
                with _naming(other.session_id):
                    theirs = (await self._store.directory.get(ref.tenant, other.session_id)).ref
                    event = await self._event(theirs, other.seq)
                    more = await self._redact_everywhere(theirs, event, followed)
                    done += [each for each in more if each[1].seqs and each not in done]
        return done

    async def _redact_shared(self, ref: SessionRef, target: pb.Event) -> list[_Done]:
        known = set[int]()
        # The copies go first, so that one which is busy leaves the named session as it was.
        copies = await self._redact_copies(ref, target, known, waits=False)
        own = await self._redact_at(ref, target.seq)
        copies += await self._redact_copies(ref, target, known, waits=True)
        if source := await self._source_of(ref, target, own):
            done = {copy.key for copy, _ in copies}
            copies += await self._redact_copies(ref, source, done, waits=True)
        return [(ref, own), *copies]

    async def _redact_above(self, ref: SessionRef, redacted: pb.MessageRedacted) -> list[_Done]:
        """Takes a child's message out of its ancestors, and of their forks and imports."""
        if not (above := await self._store.census.parent(ref)):
            return []
        names, done = set[str](), list[_Done]()
        for seq in redacted.seqs:
            names.update(names_in(ref.id, await self._event(ref, seq)))
        while above and (relayed := sorted(names)):
            parent, began = above
            done += (own := await self._redact_copy(parent, began.seq, relayed))
            naming = [began.seq + 1, *(seq for _, each in own for seq in each.seqs)]
            async for copy in self._copies(parent, began, set(), waits=True):
                # An import has its own id for the child, even once its copy of that is deleted.
                new_id = await self._id_in_copy(ref.id, parent, copy, naming)
                renamed = [name.replace(ref.id, new_id, 1) for name in relayed]
                done += await self._redact_copy(copy, began.seq, renamed)
            above = await self._store.census.parent(parent)
        return [each for each in done if each[1].seqs]

    async def _id_in_copy(
        self, child_id: str, original: SessionRef, copy: SessionRef, seqs: list[int]
    ) -> str:
        journal = self._store.journal
        for seq in seqs:
            pair = [*await journal.at(original.key, [seq]), *await journal.at(copy.key, [seq])]
            if len(pair) == 2 and (found := id_in_copy(child_id, *pair)):
                return found
        return child_id

    async def _source_of(
        self, ref: SessionRef, target: pb.Event, redacted: pb.MessageRedacted
    ) -> pb.Event | None:
        """The earlier event that a turn has its message from. A fork may end between the two."""
        queued = target.turn_queued
        if queued.copy_of:
            return await self._event(ref, queued.copy_of)
        for seq in redacted.seqs if queued.loop else ():
            if (event := await self._event(ref, seq)).loop_started.loop == queued.loop:
                return event
        return None

    async def _redact_copies(
        self, ref: SessionRef, target: pb.Event, known: set[int], *, waits: bool
    ) -> list[_Done]:
        done = list[_Done]()
        async for copy in self._copies(ref, target, known, waits=waits):
            done += await self._redact_copy(copy, target.seq, ())
        return done

    async def _copies(
        self, ref: SessionRef, target: pb.Event, known: set[int], *, waits: bool
    ) -> AsyncIterator[SessionRef]:
        """With `waits`, it also reaches the forks that are being made."""
        census = self._store.census
        starts = await census.starts([ref] if waits else [])
        # A copy may be forked before its turn comes, so the search is repeated.
        while True:
            await census.wait_for_copies(ref.tenant, starts)
            if not (copies := await census.sharing(ref, target, known)):
                return
            for copy in copies:
                yield copy

    async def _redact_copy(self, copy: SessionRef, seq: int, relayed: Sequence[str]) -> list[_Done]:
        with _naming(copy.id):
            return [(copy, await self._redact_at(copy, seq, relayed))]
        return []

    async def _redact_at(
        self, ref: SessionRef, seq: int, relayed: Sequence[str] = ()
    ) -> pb.MessageRedacted:
        """It goes to the node that holds the session."""
        order = pb.DeliverRequest(tenant=ref.tenant, session_id=ref.id, redact=seq, relayed=relayed)
        return (await self._exchange(order)).redacted

    async def _response(self, done: list[_Done], since_ms: int) -> pb.RedactMessageResponse:
        response, store, size = pb.RedactMessageResponse(), self._store, 0
        for ref, redacted in done:
            redaction = pb.Redaction(
                session_id=ref.id,
                redacted=redacted,
                related_session_ids=await store.census.told(ref, since_ms, MAX_NAMED),
                memory_ids=await store.memories.written_since(ref, since_ms, MAX_NAMED),
            )
            if (size := size + redaction.ByteSize()) > _MAX_RESPONSE_BYTES:
                response.clipped = True
                break
            response.redactions.append(redaction)
        return response

    async def redact_one(
        self, tenant: str, session_id: str, seq: int, relayed: Sequence[str] = ()
    ) -> pb.MessageRedacted:
        session, staged = self._session(tenant, session_id), list[int]()
        try:
            with Until(session, lambda *_: None):
                await session.ask(Wake())
                async with session.exclusive():
                    redacted = await self._redact_held(session, seq, relayed, staged)
            while staged:
                await self._store.sweeper.sweep(staged.pop(0), scrub=not staged)
        finally:
            self._store.sweeper.later(staged)
        await self._store.sweeper.catch_up()
        return redacted

    async def _redact_held(
        self, session: LiveSession, seq: int, relayed: Sequence[str], staged: list[int]
    ) -> pb.MessageRedacted:
        present, ref = await session.state(), session.ref
        if relayed:
            # The rounds are held off, so no rewind that has read the child can be on its way.
            found = Relayed(relayed)
            async for events in self._store.journal.pages(ref.key, seq, present.last_seq):
                await sliced(_try_on, found, events)
            if not found.blanked:
                return await self._recorded(ref, seq, found.named)
            seq = min(found.blanked)
        target, wait = await self._event(ref, seq), pb.Wait()
        if 0 < (began := wait_began(target)) < seq:
            wait = (await self._event(ref, began)).wait_started.wait
        rewriting = await sliced(Rewriting, target, wait, present, relayed)
        if rewriting.is_needless:
            return await self._recorded(ref, seq, [seq])
        # No snapshot of the old state may be stored from here on.
        session.machine.unload()
        try:
            await self._rewrite(session, rewriting, present.last_seq, staged)
            redacted = await sliced(rewriting.outcome)
            await self._record(session, rewriting, redacted, staged)
        except BaseException:
            session.reload()
            raise
        return redacted

    async def _rewrite(
        self, session: LiveSession, rewriting: Rewriting, through: int, staged: list[int]
    ) -> None:
        """Only what would make the last commit large is stored ahead of it."""
        ref, loose = session.ref, rewriting.loose
        async for events in self._store.journal.pages(ref.key, 0, through):
            await sliced(rewriting.take, events)
            if session.retired:
                raise moved()
            if len(loose) >= SLICE_ROWS or sum(e.ByteSize() for e in loose.values()) > SLICE_BYTES:
                await self._store.revisions.write_ahead(ref, loose, staged)
                loose.clear()

    async def _record(
        self,
        session: LiveSession,
        rewriting: Rewriting,
        redacted: pb.MessageRedacted,
        staged: list[int],
    ) -> None:
        events, blobs = rewriting.loose | rewriting.bound, rewriting.blobs
        saved = snapshot.encode(rewriting.state)

        async def append(commit: Commit, more: list[Write]) -> None:
            commit = dataclasses.replace(commit, snapshot=commit.snapshot or saved)
            commit.card = card_of(rewriting.state)
            await self._store.revisions.commit(commit, more, events, blobs, staged)

        if session.retired:
            raise moved()
        before = session.last_seq
        await session.go_on_from(rewriting.state, Redact(redacted), append)
        if session.last_seq == before:
            # The machine contained a bug, or the lease was lost, so nothing may be reported.
            raise moved() if session.retired else internal_fault()

    async def _recorded(self, ref: SessionRef, seq: int, among: list[int]) -> pb.MessageRedacted:
        """What an earlier redaction recorded that changed one of these events, from `seq` on."""
        journal, after = self._store.journal, seq
        while events := await journal.landmarks(ref.key, "message_redacted", after, SLICE_ROWS):
            for event in events:
                if not {*among}.isdisjoint(event.message_redacted.seqs):
                    return event.message_redacted
            after = events[-1].seq
        return pb.MessageRedacted(seq=seq)

    async def _event(self, ref: SessionRef, seq: int) -> pb.Event:
        for event in await self._store.journal.at(ref.key, [seq]):
            return event
        raise not_found(ref.id, deleted=True)


def _try_on(relayed: Relayed, events: list[pb.Event]) -> None:
    for event in paced(events):
        relayed.blank(event)


@contextlib.contextmanager
def _naming(session_id: str) -> Iterator[None]:
    """A refusal says which other session it is about. One that is deleted needs nothing."""
    try:
        yield
    except Fault as fault:
        if fault.code != Code.NOT_FOUND:
            why = f"the session {quoted(session_id)} shares the message: {fault.failure.message}"
            raise Fault(fault.code, fault.reason, why) from None
