"""The RPCs that read from the store alone. None of them wakes a session."""

import itertools
from collections.abc import AsyncIterator

from sojourn import v1 as pb
from sojourn_server.api.paging import PIECE_BYTES, fitting, page_size, pieces, position
from sojourn_server.core import checks, views
from sojourn_server.core.authority import Actor
from sojourn_server.core.clipping import clip
from sojourn_server.core.context.state import is_rewound
from sojourn_server.core.conversation.view import seen_by
from sojourn_server.core.session import identity
from sojourn_server.core.state import State
from sojourn_server.effects.generation import Generations
from sojourn_server.engine.host import Host
from sojourn_server.errors import Code, Fault, no_blob
from sojourn_server.memory import Budget
from sojourn_server.slices import sliced
from sojourn_server.store import Damaged, Store, Stored, naming
from sojourn_server.store.journal import Journal
from sojourn_server.text import quoted

# An event is read whole, and its size is not known before.
_EVENT_BYTES = 32 * 1024 * 1024
_HELD_PREFIX = "held-"


class Reads:
    def __init__(self, host: Host, store: Store, budget: Budget, generations: Generations) -> None:
        self._generations = generations
        self._pool = budget.responses
        self._host = host
        self._store = store
        self._journal = store.journal

    async def state(self, stored: Stored) -> tuple[State, bool]:
        """Its present state, and whether it is hibernated."""
        live = self._host.in_memory(stored.ref)
        state = live.machine.state if live else None
        if state is None or state.last_seq < stored.last_seq:
            state = await self._journal.state(stored)
        return state, not (live or stored.leased)

    async def view(self, stored: Stored) -> pb.Session:
        state, hibernated = await self.state(stored)
        return await sliced(views.session_view, stored.ref.id, state, hibernated=hibernated)

    async def listed(
        self, actor: Actor, stored: Stored, *, brief: bool = False
    ) -> pb.Session | None:
        """For a listing, which a damaged session must neither break nor be missing from.

        It gives None if the session has been deleted or handed out of reach since it was found.
        """
        try:
            state, hibernated = await self.state(stored)
        except Damaged as damage:
            return pb.Session(
                id=stored.ref.id,
                status=pb.SESSION_STATUS_ERROR,
                hibernated=True,
                last_seq=stored.last_seq,
                last_result=pb.TurnResult(status=pb.TURN_STATUS_FAILED, failure=damage.failure),
            )
        except Fault as fault:
            if fault.code != Code.NOT_FOUND:
                raise
            return None
        if not actor.reaches(state):
            return None
        view = views.brief_view if brief else views.session_view
        session = await sliced(view, stored.ref.id, state, hibernated=hibernated)
        return session if brief else self._with_pin(actor, session)

    def _with_pin(self, actor: Actor, session: pb.Session) -> pb.Session:
        agents = self._generations.policy().for_tenant(actor.tenant).config.agents
        session.pinned_by_agent = bool((agent := agents.get(session.agent.name)) and agent.pin)
        return session

    async def get_session(
        self, actor: Actor, request: pb.GetSessionRequest
    ) -> pb.GetSessionResponse:
        stored = await self._store.directory.get(actor.tenant, request.session_id)
        if request.HasField("expected"):
            if request.expected.metadata:
                # One who may not read labels must not be able to guess them.
                actor.require("comparing labels", "chat", "review", "configure", "admin")
            state = await self._store.journal.state(stored)
            identity.check(request.session_id, state, request.expected)
        return pb.GetSessionResponse(session=self._with_pin(actor, await self.view(stored)))

    async def list_turns(self, actor: Actor, request: pb.ListTurnsRequest) -> pb.ListTurnsResponse:
        after, size = position(request.page_token), page_size(request.page_size)
        stored, state = await self._store.read(actor.tenant, request.session_id)
        active = state.active.number if state.active else 0
        size = max(0, min(size, state.turn_count - after))
        turns = await turns_between(actor, self._journal, stored.ref.key, after, size, active)
        for turn in turns:
            turn.rewound = is_rewound(state.rewound, turn.number)
        if turns and (
            given := await self._journal.feedback(stored.ref.key, after + 1, turns[-1].number)
        ):
            by_number = {turn.number: turn for turn in turns}
            for event in sorted(given, key=lambda event: not event.feedback_given.by_user):
                turn = by_number[event.feedback_given.turn]
                place = turn.other_feedback if turn.HasField("feedback") else turn.feedback
                place.CopyFrom(views.feedback_view(event))
            turns = await sliced(fitting, turns)
        return pb.ListTurnsResponse(turns=turns, next_page_token=_token(turns, state.turn_count))

    async def list_events(
        self, actor: Actor, request: pb.ListEventsRequest
    ) -> pb.ListEventsResponse:
        stored = await self._store.directory.get(actor.tenant, request.session_id)
        checks.check_cursor("after_seq", request.after_seq, last_seq := stored.last_seq)
        size = page_size(request.page_size)
        page = await self._journal.page(stored.ref.key, request.after_seq, last_seq, size)
        return pb.ListEventsResponse(
            events=[each.sent for each in await sliced(views.publish_all, page)], last_seq=last_seq
        )

    async def read_blob(
        self, actor: Actor, request: pb.ReadBlobRequest
    ) -> AsyncIterator[pb.ReadBlobResponse]:
        seq = views.whole_event_seq(request.blob_id)
        # The id of a deep descendant's wait can be longer than a name.
        if not (is_held := request.blob_id.startswith(_HELD_PREFIX)):
            checks.check_name("blob_id", request.blob_id)
        stored = await self._store.directory.get(actor.tenant, request.session_id)
        if is_held or seq is not None:
            with self._pool.claim(actor.tenant) as claim:
                await claim.need(_EVENT_BYTES, "more readers")
                if seq is None:
                    data = await self._whole_reply(actor, request)
                else:
                    data = await self._whole_event(actor, stored.ref.key, seq)
                claim.set(len(data))
                for piece in pieces(data):
                    yield pb.ReadBlobResponse(data=piece)
            return
        if not await naming.file_sizes(self._journal, stored.ref.key, [request.blob_id]):
            raise no_blob(request.blob_id)
        offset, size = 0, 1
        while offset < size:
            with self._pool.claim(actor.tenant) as claim:
                await claim.need(4 * PIECE_BYTES, "more readers")
                part = await self._journal.blob(
                    stored.ref.key, request.blob_id, offset, PIECE_BYTES
                )
            if part is None:
                raise no_blob(request.blob_id)
            offset, size = offset + PIECE_BYTES, part[1]
            if size:
                yield pb.ReadBlobResponse(data=part[0])

    async def _whole_event(self, actor: Actor, key: int, seq: int) -> bytes:
        for event in await self._journal.at(key, [seq]):
            return (await sliced(seen_by, actor, event)).SerializeToString()
        raise no_blob(f"{views.WHOLE_EVENT_PREFIX}{seq}")

    async def _whole_reply(self, actor: Actor, request: pb.ReadBlobRequest) -> bytes:
        actor.require("reading a held reply", "review")
        wait_id = request.blob_id.removeprefix(_HELD_PREFIX)
        return (await self._held(actor, request.session_id, wait_id)).reply.SerializeToString()

    async def get_held_reply(
        self, actor: Actor, request: pb.GetHeldReplyRequest
    ) -> pb.GetHeldReplyResponse:
        response = await self._held(actor, request.session_id, request.wait_id)
        if await sliced(clip, response):
            response.whole_blob_id = _HELD_PREFIX + request.wait_id
        return response

    async def _held(self, actor: Actor, session_id: str, wait_id: str) -> pb.GetHeldReplyResponse:
        _, state = await self._store.read(actor.tenant, session_id)
        if (wait := state.shown_wait(wait_id)) and wait.child_session_id:
            _, state = await self._store.read(actor.tenant, wait.child_session_id)
            wait = state.waits.get(wait.id.rpartition("/")[2])
        if not wait or wait.review.stage != pb.GUARD_STAGE_OUTPUT or state.turn.held is None:
            message = f"no review {quoted(wait_id)} holds a reply"
            raise Fault(Code.FAILED_PRECONDITION, "WAIT_NOT_PENDING", message)
        response = pb.GetHeldReplyResponse(reply=state.turn.held)
        response.reply.ClearField("provider_state")
        return response

    async def list_anchors(
        self, actor: Actor, request: pb.ListAnchorsRequest
    ) -> pb.ListAnchorsResponse:
        after, size = position(request.page_token), page_size(request.page_size)
        stored = await self._store.directory.get(actor.tenant, request.session_id)
        found = await anchors(self._journal, stored.ref.key, after, size + 1)
        token = str(found[size - 1].seq) if len(found) > size else ""
        return pb.ListAnchorsResponse(anchors=found[:size], next_page_token=token)

    async def list_loops(self, actor: Actor, request: pb.ListLoopsRequest) -> pb.ListLoopsResponse:
        after, size = position(request.page_token), page_size(request.page_size)
        stored, state = await self._store.read(actor.tenant, request.session_id)
        ends = await self._journal.landmarks(stored.ref.key, "loop_finished", after, size)
        known = {number: views.loop_view(loop) for number, loop in state.loops.items()}
        known |= {end.loop_finished.loop: end.loop_finished.final for end in ends}
        numbers = itertools.takewhile(known.__contains__, range(after + 1, after + size + 1))
        for loop in (loops := [known[number] for number in numbers]):
            clip(loop)
        loops = fitting(loops)
        return pb.ListLoopsResponse(loops=loops, next_page_token=_token(loops, state.loop_count))

    async def list_memories(
        self, actor: Actor, request: pb.ListMemoriesRequest
    ) -> pb.ListMemoriesResponse:
        after, size = position(request.page_token), page_size(request.page_size)
        found = await self._store.memories.page(actor.tenant, request.scope, after, size + 1)
        page = fitting(memory for _, memory in found[:size])
        token = str(found[len(page) - 1][0]) if len(found) > len(page) else ""
        return pb.ListMemoriesResponse(memories=page, next_page_token=token)


def _token(page: list[pb.Turn] | list[pb.Loop], count: int) -> str:
    return str(page[-1].number) if page and page[-1].number < count else ""


async def turns_between(
    actor: Actor, journal: Journal, key: int, after: int, limit: int, active_turn: int
) -> list[pb.Turn]:
    if not (queued := await journal.landmarks(key, "turn_queued", after, limit)):
        return []
    ends = await journal.landmarks(key, "turn_finished", after, limit, last := queued[-1].turn)
    read = ends[-1].turn if ends else last
    if read < last and await journal.landmarks(key, "turn_finished", read, 1, last):
        # The page of ends was full, so the ends of later turns were not read.
        queued = [event for event in queued if event.turn <= read]
    finished = {event.turn: event for event in ends}
    turns = (views.turn_view(seen_by(actor, e), finished.get(e.turn), active_turn) for e in queued)
    return await sliced(fitting, turns)


async def anchors(journal: Journal, key: int, after: int, limit: int) -> list[pb.Anchor]:
    found: list[pb.Anchor] = []
    for kind in ("anchor_set", "context_reset"):
        cursor, wanted = after, limit
        while wanted and (events := await journal.landmarks(key, kind, cursor, wanted)):
            found += (
                pb.Anchor(label=getattr(e, kind).label, seq=e.seq, time=e.time) for e in events
            )
            cursor, wanted = events[-1].seq, wanted - len(events)
    return sorted(found, key=lambda anchor: anchor.seq)[:limit]
