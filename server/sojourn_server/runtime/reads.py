"""Reads from the store alone. None of them wakes a session."""

import itertools

from sojourn import v1 as pb
from sojourn_server.core import checks, views
from sojourn_server.core.state import State
from sojourn_server.errors import Code, Fault
from sojourn_server.runtime.faults import no_blob
from sojourn_server.runtime.host import Host
from sojourn_server.runtime.loading import load_state
from sojourn_server.runtime.paging import fitting, page_size, position
from sojourn_server.store import Stored
from sojourn_server.store.journal import LAST, PAGE_BYTES, Journal


async def state_of(host: Host, tenant: str, session_id: str) -> tuple[Stored, State]:
    stored = await host.find(tenant, session_id)
    return stored, await load_state(host.store.journal, stored)


async def view_of(host: Host, stored: Stored) -> pb.Session:
    live = host.in_memory(stored.ref)
    state = live.committed if live else None
    if state is None or state.last_seq < stored.last_seq:
        state = await load_state(host.store.journal, stored)
    return views.session_view(stored.ref.id, state, hibernated=not (live or stored.leased))


async def view_unless_deleted(host: Host, stored: Stored) -> pb.Session | None:
    try:
        return await view_of(host, stored)
    except Fault as fault:
        if fault.code != Code.NOT_FOUND:
            raise
        return None


async def list_sessions(
    host: Host, tenant: str, request: pb.ListSessionsRequest
) -> pb.ListSessionsResponse:
    checks.check_metadata(request.metadata)
    size = page_size(request.page_size)
    checks.check_name("parent_session_id", request.parent_session_id, required=False)
    before = position(request.page_token, LAST)
    found = await host.store.directory.newest(tenant, request, before, size + 1)
    response, filled = pb.ListSessionsResponse(), 0
    for index, stored in enumerate(found):
        if index == size or filled >= PAGE_BYTES:
            response.next_page_token = str(found[index - 1].ref.key)
            break
        if view := await view_unless_deleted(host, stored):
            response.sessions.append(view)
            filled += view.ByteSize()
    return response


async def turns_between(
    journal: Journal, key: int, after: int, limit: int, active_turn: int
) -> list[pb.Turn]:
    queued = await journal.landmarks(key, "turn_queued", after, limit)
    finished: dict[int, pb.Event] = {}
    if queued:
        ends = await journal.landmarks(key, "turn_finished", after, limit, queued[-1].turn)
        finished = {event.turn: event for event in ends}
        if sum(event.ByteSize() for event in ends) >= PAGE_BYTES:  # later ends were not read
            queued = [event for event in queued if event.turn <= ends[-1].turn]
    return fitting(
        views.turn_view(event, finished.get(event.turn), active_turn) for event in queued
    )


async def list_turns(host: Host, tenant: str, request: pb.ListTurnsRequest) -> pb.ListTurnsResponse:
    after, size = position(request.page_token), page_size(request.page_size)
    stored, state = await state_of(host, tenant, request.session_id)
    active = state.active.number if state.active else 0
    size = max(0, min(size, state.turn_count - after))
    turns = await turns_between(host.store.journal, stored.ref.key, after, size, active)
    more = turns and turns[-1].number < state.turn_count
    return pb.ListTurnsResponse(turns=turns, next_page_token=str(turns[-1].number) if more else "")


async def list_events(
    host: Host, tenant: str, request: pb.ListEventsRequest
) -> pb.ListEventsResponse:
    stored = await host.find(tenant, request.session_id)
    checks.check_cursor("after_seq", request.after_seq, stored.last_seq)
    response, size = pb.ListEventsResponse(last_seq=stored.last_seq), page_size(request.page_size)
    journal = host.store.journal
    for event in await journal.page(stored.ref.key, request.after_seq, stored.last_seq, size):
        views.publish(event, response.events.add())
    return response


async def read_blob(host: Host, tenant: str, request: pb.ReadBlobRequest) -> bytes:
    checks.check_name("blob_id", request.blob_id)
    key, journal = (await host.find(tenant, request.session_id)).ref.key, host.store.journal
    seq = request.blob_id.removeprefix(views.WHOLE_EVENT_PREFIX)
    if seq != request.blob_id and seq.isdecimal() and len(seq) < 19:
        for event in await journal.at(key, [int(seq)]):
            views.withhold(event)
            return event.SerializeToString()
    elif blob := await journal.blob(key, request.blob_id):
        return blob[0]
    raise no_blob(request.blob_id)


async def held_reply(
    host: Host, tenant: str, request: pb.GetHeldReplyRequest
) -> pb.AssistantMessage:
    _, state = await state_of(host, tenant, request.session_id)
    if any(wait.id == request.wait_id and wait.child_session_id for wait in state.all_waits):
        *_, child_id, own_id = request.wait_id.split("/")
        return await held_reply(
            host, tenant, pb.GetHeldReplyRequest(session_id=child_id, wait_id=own_id)
        )
    wait = state.waits.get(request.wait_id)
    if not wait or wait.review.stage != pb.GUARD_STAGE_OUTPUT or state.turn.held is None:
        message = f"no review {checks.quoted(request.wait_id)} holds a reply"
        raise Fault(Code.FAILED_PRECONDITION, "WAIT_NOT_PENDING", message)
    reply = state.turn.held
    reply.ClearField("provider_state")
    views.clip(reply)
    return reply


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


async def list_anchors(
    host: Host, tenant: str, request: pb.ListAnchorsRequest
) -> pb.ListAnchorsResponse:
    after, size = position(request.page_token), page_size(request.page_size)
    stored = await host.find(tenant, request.session_id)
    found = await anchors(host.store.journal, stored.ref.key, after, size + 1)
    token = str(found[size - 1].seq) if len(found) > size else ""
    return pb.ListAnchorsResponse(anchors=found[:size], next_page_token=token)


async def list_loops(host: Host, tenant: str, request: pb.ListLoopsRequest) -> pb.ListLoopsResponse:
    after, size = position(request.page_token), page_size(request.page_size)
    stored, state = await state_of(host, tenant, request.session_id)
    ends = await host.store.journal.landmarks(stored.ref.key, "loop_finished", after, size)
    known = {number: views.loop_view(loop) for number, loop in state.loops.items()}
    known |= {end.loop_finished.loop: end.loop_finished.final for end in ends}
    numbers = itertools.takewhile(known.__contains__, range(after + 1, after + size + 1))
    loops = [known[number] for number in numbers]
    for loop in loops:
        views.clip(loop)
    loops = fitting(loops)
    more = loops and loops[-1].number < state.loop_count
    return pb.ListLoopsResponse(loops=loops, next_page_token=str(loops[-1].number) if more else "")


async def list_memories(
    host: Host, tenant: str, request: pb.ListMemoriesRequest
) -> pb.ListMemoriesResponse:
    size = page_size(request.page_size)
    found = await host.store.memories.page(
        tenant, request.scope, position(request.page_token), size + 1
    )
    page = fitting(memory for _, memory in found[:size])
    token = str(found[len(page) - 1][0]) if len(found) > len(page) else ""
    return pb.ListMemoriesResponse(memories=page, next_page_token=token)
