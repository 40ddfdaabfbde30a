"""Finds text in one session's journal.

It reads the journal itself, newest first. With no index, a turn pays nothing for it, a deletion
leaves nothing behind, and text in any script is found by any part of a word.
"""

import contextlib
import re

import msgspec

from sojourn import v1 as pb
from sojourn_server.api.paging import page_size, position
from sojourn_server.core import schemas, views
from sojourn_server.core.authority import Actor
from sojourn_server.core.context.messages import LARGE_RESULT, message_of, role_of, text_of
from sojourn_server.errors import invalid
from sojourn_server.store import Store
from sojourn_server.store.journal import LAST
from sojourn_server.text import folded

MAX_QUERY_CHARS = 1000
_SUMMARIES = ("context_compacted", "context_reset")
_KINDS = ("turn_queued", "turn_steered", "assistant_message", "tool_finished", *_SUMMARIES)
_TERM = re.compile(r'"([^"]+)"|([^\s"]+)')
_QUOTE = re.compile("[\u201c-\u201e]")
_BEFORE, _AFTER = 80, 160


class Search:
    def __init__(self, store: Store) -> None:
        self._store = store

    async def search_session(
        self, actor: Actor, request: pb.SearchSessionRequest
    ) -> pb.SearchSessionResponse:
        query = folded(request.query) if len(request.query) <= MAX_QUERY_CHARS else ""
        if not (
            terms := [phrase or word for phrase, word in _TERM.findall(_QUOTE.sub('"', query))]
        ):
            raise invalid("query", f"needs a word, and at most {MAX_QUERY_CHARS} characters")
        before, size = position(request.page_token, LAST), page_size(request.page_size)
        key = (await self._store.directory.get(actor.tenant, request.session_id)).ref.key
        response = pb.SearchSessionResponse()
        while events := await self._store.journal.page_back(key, before, _KINDS):
            for event in map(views.withheld, events):
                matchable = folded(text := await self._text(key, event))
                if not all(term in matchable for term in terms):
                    continue
                if len(response.hits) == size:
                    response.next_page_token = str(response.hits[-1].seq)
                    return response
                response.hits.append(_hit(event, text, matchable.index(terms[0])))
            before = events[-1].seq
        return response

    async def _text(self, key: int, event: pb.Event) -> str:
        if (message := message_of(event)) is None:
            return ""
        for file in message.attachments if isinstance(message, pb.ToolResult) else ():
            whole = file.media_type == LARGE_RESULT
            if whole and (blob := await self._store.journal.blob(key, file.blob_id)):
                return blob[0].decode(errors="replace")
        for call in event.assistant_message.tool_calls:
            # The arguments are written again, so that escapes match what they stand for.
            with contextlib.suppress(ValueError):
                arguments = schemas.parse(call.arguments_json)
                call.arguments_json = msgspec.json.encode(arguments).decode()
        kind = event.WhichOneof("kind") or ""
        return str(getattr(event, kind).summary) if kind in _SUMMARIES else text_of(message)


def _hit(event: pb.Event, text: str, at: int) -> pb.SearchHit:
    at = _unfolded(text, at)
    message = message_of(event)
    assert message is not None
    return pb.SearchHit(
        seq=event.seq,
        turn=event.turn,
        role="summary" if event.WhichOneof("kind") in _SUMMARIES else role_of(message),
        snippet=text[max(0, at - _BEFORE) : at + _AFTER],
        time=event.time,
    )


def _unfolded(text: str, at: int) -> int:
    """Says about where a position of the folded text lies in the text itself."""
    start, size = 0, len(text)
    while size := size // 2:
        if (length := len(folded(f"|{text[start : start + size]}|")) - 2) <= at:
            start, at = start + size, at - length
    return start
