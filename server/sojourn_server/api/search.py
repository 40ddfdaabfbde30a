"""Finds text in one session's journal.

It reads the journal itself, newest first. With no index, a turn pays nothing for it, a deletion
leaves nothing behind, and text in any script is found by any part of a word.
"""

import contextlib
from collections.abc import Sequence

import msgspec

from sojourn import v1 as pb
from sojourn_server.api.paging import page_size, position
from sojourn_server.api.queries import Terms, parse_query, snippet_of
from sojourn_server.clock import Pace
from sojourn_server.core import schemas
from sojourn_server.core.authority import Actor
from sojourn_server.core.calls.state import reply_of
from sojourn_server.core.context.messages import LARGE_RESULT, message_of, role_of, text_of
from sojourn_server.core.context.state import is_rewound
from sojourn_server.core.conversation.view import seen_by
from sojourn_server.core.state import State
from sojourn_server.effects.history import History
from sojourn_server.slices import sliced
from sojourn_server.store import Store
from sojourn_server.store.journal import LAST, Journal

_SUMMARIES = ("context_compacted", "context_reset")
KINDS_BY_ROLE = {
    "user": ("turn_queued", "turn_steered"),
    "assistant": ("assistant_message",),
    "tool": ("tool_finished",),
    "summary": _SUMMARIES,
}
KINDS = tuple(kind for kinds in KINDS_BY_ROLE.values() for kind in kinds)
_BY_STEMS = "~"
"""Begins the page token of a search that has found only other forms of its words."""


class Search:
    def __init__(self, store: Store) -> None:
        self._store = store

    async def search_session(
        self, actor: Actor, request: pb.SearchSessionRequest
    ) -> pb.SearchSessionResponse:
        if (response := await self._search(actor, request)).hits:
            stored, state = await self._store.read(actor.tenant, request.session_id)
            await mark_rewound(self._store.journal, stored.ref.key, state, response.hits)
        return response

    async def _search(
        self, actor: Actor, request: pb.SearchSessionRequest
    ) -> pb.SearchSessionResponse:
        exact, stems = parse_query(request.query)
        token, size = request.page_token, page_size(request.page_size)
        before = position(token.removeprefix(_BY_STEMS), LAST)
        key = (await self._store.directory.get(actor.tenant, request.session_id)).ref.key
        if not token.startswith(_BY_STEMS):
            response = await self._page(actor, key, exact, before, size)
            if response.hits or token:
                return response
        if not stems:
            return pb.SearchSessionResponse()
        response = await self._page(actor, key, stems, before, size)
        if response.next_page_token:
            response.next_page_token = _BY_STEMS + response.next_page_token
        return response

    async def _page(
        self, actor: Actor, key: int, terms: Terms, before: int, size: int
    ) -> pb.SearchSessionResponse:
        response, pace = pb.SearchSessionResponse(), Pace()
        while events := await self._store.journal.page_back(key, before, KINDS):
            for event in (seen_by(actor, event) for event in events):
                await pace.breathe()
                text = await searched_text(self._store.journal, key, event)
                if (snippet := await snippet_of(text, terms, pace)) is None:
                    continue
                if len(response.hits) == size:
                    response.next_page_token = str(response.hits[-1].seq)
                    return response
                response.hits.append(hit_of(event, snippet))
            before = events[-1].seq
        return response


async def mark_rewound(
    journal: Journal, key: int, state: State, hits: Sequence[pb.SearchHit]
) -> None:
    for hit in hits if state.rewound else ():
        hit.rewound = is_rewound(state.rewound, await _turn_of(journal, key, hit))


async def _turn_of(journal: Journal, key: int, hit: pb.SearchHit) -> int:
    """A background call's result has no turn, and goes with the one that made the call."""
    if hit.turn or hit.role != "tool":
        return hit.turn
    ends = await journal.at(key, [hit.seq])
    asked = [reply_of(end.tool_finished.result.call_id) for end in ends]
    return next((reply.turn for reply in await journal.at(key, asked)), 0)


async def searched_text(journal: Journal, key: int, event: pb.Event) -> str:
    # The turn that brings a background call's outcome only repeats that call's result.
    if (message := message_of(event)) is None or event.turn_queued.call_id:
        return ""
    if not isinstance(message, pb.AssistantMessage) and message.attachments:
        return await _with_files(journal, key, message)
    if calls := event.assistant_message.tool_calls:
        await sliced(_unescape, calls)
    kind = event.WhichOneof("kind") or ""
    return str(getattr(event, kind).summary) if kind in _SUMMARIES else text_of(message)


async def _with_files(journal: Journal, key: int, message: pb.Input | pb.ToolResult) -> str:
    last = message.attachments[-1]
    if isinstance(message, pb.ToolResult) and last.media_type == LARGE_RESULT:
        blob = await journal.blob(key, last.blob_id)
        message.content = blob[0].decode(errors="replace") if blob else message.content
    return await History(journal, key).words(message)


def _unescape(calls: Sequence[pb.ToolCall]) -> None:
    """Writes the arguments again, so that escapes match what they stand for."""
    for call in calls:
        with contextlib.suppress(ValueError):
            if not schemas.has_too_many_values(text := call.arguments_json):
                call.arguments_json = msgspec.json.encode(schemas.parse(text)).decode()


def hit_of(event: pb.Event, snippet: str) -> pb.SearchHit:
    message = message_of(event)
    assert message is not None
    return pb.SearchHit(
        seq=event.seq,
        turn=event.turn,
        role="summary" if event.WhichOneof("kind") in _SUMMARIES else role_of(message),
        snippet=snippet,
        time=event.time,
    )
