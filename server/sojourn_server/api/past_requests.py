"""Gives what a model was sent in a past call."""

from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

from google.protobuf.message import DecodeError

from sojourn import v1 as pb
from sojourn_server.api.paging import PIECE_BYTES
from sojourn_server.core import checks, faults, inputs, sent, snapshot, views
from sojourn_server.core.authority import Actor
from sojourn_server.core.context import compaction
from sojourn_server.core.context.prompt import Entry, Selection
from sojourn_server.core.machine import Machine
from sojourn_server.core.state import State
from sojourn_server.core.units import copied, millis
from sojourn_server.effects import summary
from sojourn_server.effects.generation import Generation, Generations
from sojourn_server.effects.history import History
from sojourn_server.effects.model import whole_prompt
from sojourn_server.engine.facts import FactFinder
from sojourn_server.errors import Code, Fault, invalid, not_found
from sojourn_server.memory import Claim, Pool
from sojourn_server.shares import TENANT
from sojourn_server.slices import paced, sliced
from sojourn_server.store import Store, Stored

_PURPOSES: dict[str | None, str] = {
    "reply_started": "reply",
    "compaction_started": "summary",
    "loop_plan_started": "planner",
    "check_started": "judge",
}
# These may lie after the event that holds their call's records.
_BEGUN_BY: dict[str | None, str] = {
    "assistant_message": "reply_started",
    "reply_held": "reply_started",
    "context_compacted": "compaction_started",
}
_UNGUARDED = "reading text that no output guard has passed"
_UNREADABLE = ValueError, LookupError, TypeError, AttributeError, RecursionError, DecodeError


class _Call(NamedTuple):
    stored: Stored
    began: pb.Event
    state: State
    """As the call began."""
    history: History
    claim: Claim


class PastRequests:
    def __init__(
        self, generations: Generations, store: Store, facts: FactFinder, pool: Pool
    ) -> None:
        self._store = store
        self._journal = store.journal
        self._facts = facts
        self._generations = generations
        self._pool = pool

    async def read_model_request(
        self, actor: Actor, request: pb.ReadModelRequestRequest
    ) -> AsyncIterator[pb.ReadModelRequestResponse]:
        stored = await self._store.directory.get(actor.tenant, request.session_id)
        checks.check_cursor("seq", request.seq, stored.last_seq)
        if self._generations.current.many_tenants:
            TENANT.set(actor.tenant)
        with self._pool.claim(actor.tenant) as claim:
            part, body = await self._rebuilt(actor, stored, request, claim)
            # What was read during a redaction or a deletion may be half of each state.
            await self._store.directory.get(*stored.ref.name)
            await self._journal.check_not_redacted(stored)
            # Its reader may stall, so other work must not count on its end.
            claim.set(len(body))
            for start in range(0, len(body), PIECE_BYTES):
                part.body = bytes(body[start : start + PIECE_BYTES])
                yield pb.ReadModelRequestResponse(request=part)
                part.Clear()

    async def _rebuilt(
        self, actor: Actor, stored: Stored, request: pb.ReadModelRequestRequest, claim: Claim
    ) -> tuple[pb.ModelRequest, bytes | bytearray]:
        began = await self._beginning(stored, request.seq)
        state = await self._journal.state(stored, began.seq - 1)
        search = _Search(snapshot.decode(await sliced(snapshot.encode, state)), request.number)
        faults.salvage(state, began)
        call = _Call(stored, began, state, History(self._journal, stored.ref.key), claim)
        if await self._is_guarded(call):
            actor.require(_UNGUARDED, "review")
        about = pb.ModelRequest(began_seq=began.seq, purpose=_PURPOSES[began.WhichOneof("kind")])
        async for events in self._journal.pages(stored.ref.key, began.seq - 1, stored.last_seq):
            if await sliced(search.take, events):
                break
        if (record := search.record()) or search.count:
            about.count = min(search.count, 2**32 - 1)
            about.number = request.number or about.count
            if about.number > about.count:
                raise invalid("number", f"is too high: the call's last request is {about.count}")
            if record is None:
                raise _no_record(f"request {about.number} is beyond what is kept of one call")
            if record.setup.guarded:
                actor.require(_UNGUARDED, "review")
            body = await self._from_record(call, record, about)
        elif about.purpose == "reply" and not request.number:
            with self._generations.current as generation:
                body = await self._from_config(call, about, generation)
        else:
            raise _no_record(f"the call that event {began.seq} began has no record of a request")
        about.exact = not about.gaps
        return about, body

    async def _beginning(self, stored: Stored, seq: int) -> pb.Event:
        """The event that began the call which this one belongs to."""
        if not seq:
            raise invalid("seq", "is required")
        event = await self._event(stored, seq)
        if (kind := event.WhichOneof("kind")) in _PURPOSES:
            return event
        ended = [record.began_seq for record in event.requests if record.number]
        if ended and 0 < ended[-1] < seq:
            began = await self._event(stored, ended[-1])
            if began.WhichOneof("kind") in _PURPOSES:
                return began
        elif kind in _BEGUN_BY:
            earlier = await self._journal.page_back(stored.ref.key, seq, [_BEGUN_BY[kind]])
            # A reply that was brought in with a history has no call.
            if earlier and earlier[0].turn == event.turn:
                return earlier[0]
        problem = f"names a {kind} with no model call: give a reply, a summary, a plan or a verdict"
        raise invalid("seq", problem)

    async def _event(self, stored: Stored, seq: int) -> pb.Event:
        for event in await self._journal.at(stored.ref.key, [seq]):
            return event
        raise not_found(stored.ref.id, deleted=True)

    async def _is_guarded(self, call: _Call) -> bool:
        """A request holds summaries and reasoning, which no output guard judges."""
        state, agents = call.state, self._generations.config().agents
        names = (*state.earlier_agents, state.agent.name)
        has_guards = any(name in agents and agents[name].output_guards for name in names)
        if has_guards or state.has_sealed_iteration or sent.was_guarded(state.request_setup):
            return True
        # A context's summary comes first, but for what it has carried over.
        opening = state.context.seqs[: 1 + len(state.context.carried)]
        return any(map(views.is_unguarded, await self._journal.at(call.stored.ref.key, opening)))

    async def _from_record(
        self, call: _Call, record: pb.SentRequest, about: pb.ModelRequest
    ) -> bytes | bytearray:
        # The HTTP libraries are slow to import, and the demo does without them.
        from sojourn_server.models.rebuilding import Rebuilding

        pieces = [*sent.pieces_of(record.setup), *sent.texts_of(record)]
        is_reply = about.purpose == "reply"
        is_planned_summary = about.purpose == "summary" and not record.number
        selection = Selection.of(call.state) if is_reply or is_planned_summary else Selection([])
        await call.history.make_room(call.claim, selection.seqs, len(pieces) * sent.PIECE_BYTES)
        blobs = {}
        for blob_id in {piece.blob_id for piece in pieces}:
            if blob := await self._journal.blob(call.stored.ref.key, blob_id, 0, sent.PIECE_BYTES):
                blobs[blob_id] = blob[0]
        try:
            rebuilding = Rebuilding(record, blobs)
            conversation: Sequence[Entry] | None = None
            if is_reply:
                selection.files_from = call.state.context.files_from.get(rebuilding.first_model, 0)
                conversation = list((await call.history.entries(selection))[0].values())
            elif is_planned_summary:
                asked = compaction.as_planned(call.state, call.began, record.context_window)
                if (message := await summary.first_message(asked, call.history)) is None:
                    raise _no_record("there was nothing to summarise, so no request was sent")
                conversation = [Entry(message)]
            body = await sliced(rebuilding.body, conversation)
            about.model = rebuilding.model
        except _UNREADABLE:
            # An import can hold anything here.
            raise _no_record("this server cannot read the record of that request") from None
        about.gaps[:] = await sliced(rebuilding.gaps, body)
        return await sliced(body.joined)

    async def _from_config(
        self, call: _Call, about: pb.ModelRequest, generation: Generation
    ) -> bytes | bytearray:
        """A preview at that point of the journal, which runs no context provider."""
        ref, preview = call.stored.ref, inputs.PreviewRequest(pb.PreviewRequestRequest())
        (machine := Machine(*ref.name)).load(call.state)
        facts = await self._facts.find(ref, machine.lookup([preview]), generation)
        try:
            ((_, planned),) = (await sliced(machine.rehearse, preview, facts)).answers
        except Fault as fault:
            why = f"the call has no record, and the config cannot stand in: {fault.message}"
            raise _no_record(why) from None
        about.gaps.append(pb.REQUEST_GAP_NO_RECORD)
        if planned.prompt.settings.context:
            about.gaps.append(pb.REQUEST_GAP_CONTEXT)
        planned.context, about.model = None, planned.prompt.profile.model
        await call.history.make_room(call.claim, planned.selection.seqs)
        prompt, *_ = await whole_prompt(generation.code, planned, call.history)
        return await sliced(generation.models.render, prompt)


class _Search:
    """Folds on from before a call, for its request of this number, or with 0 its last.

    The request that was planned has the number 0, so it is the last only where there is no other.
    """

    def __init__(self, state: State, number: int) -> None:
        self.count = 0
        self._state = state
        self._began = state.last_seq + 1
        self._number = number
        self._found: tuple[pb.SentRequest, pb.RequestSetup] | None = None

    def record(self) -> pb.SentRequest | None:
        """It has its setup, also where the journal leaves that to an earlier record."""
        if self._found is None:
            return None
        (record := copied(self._found[0])).setup.CopyFrom(self._found[1])
        return record

    def take(self, events: Sequence[pb.Event]) -> bool:
        """Says whether no more can follow."""
        state = self._state
        for event in paced(events):
            # The events of one round have one time.
            has_ended = event.seq > self._began and self._began not in state.effects
            if has_ended and millis(event.time) != state.updated_ms:
                return True
            # A summary that a shutdown has cut begins again, and counts from 1 again.
            setup, before = state.request_setup, self.count
            for record in paced(event.requests):
                setup = record.setup if record.HasField("setup") else setup
                is_wanted = record.began_seq == self._began and (record.number or not self.count)
                if is_wanted and setup is not None:
                    self.count = max(self.count, number := before + record.number)
                    if number == (self._number or self.count):
                        self._found = record, setup
            faults.salvage(state, event)
        return False


def _no_record(problem: str) -> Fault:
    return Fault(Code.NOT_FOUND, "REQUEST_NOT_RECORDED", problem)
