"""Finds text in one session's journal.

It reads the journal itself, newest first. With no index, a turn pays nothing for it, a deletion
leaves nothing behind, and text in any script is found by any part of a word.
"""

import contextlib
import re
from collections.abc import Sequence

import msgspec

from sojourn import v1 as pb
from sojourn_server.api.paging import page_size, position
from sojourn_server.clock import Pace
from sojourn_server.core import matching, schemas
from sojourn_server.core.authority import Actor
from sojourn_server.core.calls.state import reply_of
from sojourn_server.core.context.messages import LARGE_RESULT, message_of, role_of, text_of
from sojourn_server.core.context.state import is_rewound
from sojourn_server.core.conversation.view import seen_by
from sojourn_server.effects.history import History
from sojourn_server.errors import invalid
from sojourn_server.slices import sliced
from sojourn_server.store import Store
from sojourn_server.store.journal import LAST

MAX_QUERY_CHARS = 1000
_SUMMARIES = ("context_compacted", "context_reset")
_KINDS = ("turn_queued", "turn_steered", "assistant_message", "tool_finished", *_SUMMARIES)
_TERM = re.compile(r'"([^"]+)"|([^\s"]+)')
# Japanese writes its endings and particles in hiragana.
_NOT_HIRAGANA = re.compile("[^\u3040-\u309f]+")
_BY_STEMS = "~"
"""Begins the page token of a search that has found only other forms of its words."""
_BEFORE, _AFTER = 80, 160
# A long text is matched in overlapping pieces, so that other work can run between them.
_PIECE_CHARS, _OVERLAP_CHARS = 8000, 3 * MAX_QUERY_CHARS

Terms = Sequence[re.Pattern[str]]


class Search:
    def __init__(self, store: Store) -> None:
        self._store = store

    async def search_session(
        self, actor: Actor, request: pb.SearchSessionRequest
    ) -> pb.SearchSessionResponse:
        if (response := await self._search(actor, request)).hits:
            stored, state = await self._store.read(actor.tenant, request.session_id)
            for hit in response.hits if state.rewound else ():
                hit.rewound = is_rewound(state.rewound, await self._turn_of(stored.ref.key, hit))
        return response

    async def _turn_of(self, key: int, hit: pb.SearchHit) -> int:
        """A background call's result has no turn, and goes with the one that made the call."""
        if hit.turn or hit.role != "tool":
            return hit.turn
        ends = await self._store.journal.at(key, [hit.seq])
        asked = [reply_of(end.tool_finished.result.call_id) for end in ends]
        return next((reply.turn for reply in await self._store.journal.at(key, asked)), 0)

    async def _search(
        self, actor: Actor, request: pb.SearchSessionRequest
    ) -> pb.SearchSessionResponse:
        query = matching.loose(request.query) if len(request.query) <= MAX_QUERY_CHARS else ""
        if not (given := _TERM.findall(query)):
            raise invalid("query", f"needs a word, and at most {MAX_QUERY_CHARS} characters")
        token, size = request.page_token, page_size(request.page_size)
        before = position(token.removeprefix(_BY_STEMS), LAST)
        key = (await self._store.directory.get(actor.tenant, request.session_id)).ref.key
        exact = [_literal(phrase or word) for phrase, word in given]
        if not token.startswith(_BY_STEMS):
            response = await self._page(actor, key, exact, before, size)
            if response.hits or token:
                return response
        stems = [term for phrase, word in given for term in _other_forms(phrase, word)]
        if stems == exact:
            return pb.SearchSessionResponse()
        response = await self._page(actor, key, stems, before, size)
        if response.next_page_token:
            response.next_page_token = _BY_STEMS + response.next_page_token
        return response

    async def _page(
        self, actor: Actor, key: int, terms: Terms, before: int, size: int
    ) -> pb.SearchSessionResponse:
        response, pace = pb.SearchSessionResponse(), Pace()
        while events := await self._store.journal.page_back(key, before, _KINDS):
            for event in (seen_by(actor, event) for event in events):
                await pace.breathe()
                if (snippet := await _snippet(await self._text(key, event), terms, pace)) is None:
                    continue
                if len(response.hits) == size:
                    response.next_page_token = str(response.hits[-1].seq)
                    return response
                response.hits.append(_hit(event, snippet))
            before = events[-1].seq
        return response

    async def _text(self, key: int, event: pb.Event) -> str:
        # The turn that brings a background call's outcome only repeats that call's result.
        if (message := message_of(event)) is None or event.turn_queued.call_id:
            return ""
        if not isinstance(message, pb.AssistantMessage) and message.attachments:
            return await self._with_files(key, message)
        if calls := event.assistant_message.tool_calls:
            await sliced(_unescape, calls)
        kind = event.WhichOneof("kind") or ""
        return str(getattr(event, kind).summary) if kind in _SUMMARIES else text_of(message)

    async def _with_files(self, key: int, message: pb.Input | pb.ToolResult) -> str:
        journal, last = self._store.journal, message.attachments[-1]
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


def _literal(text: str) -> re.Pattern[str]:
    return re.compile(re.escape(text))


def _other_forms(phrase: str, word: str) -> Terms:
    """A quoted phrase has no other form, and nor has a word with digits or signs in it."""
    # An apostrophe parts a word from its ending or its article, as in "Ankara'da" and "l'avion".
    word = max(word.split("'"), key=len) or word
    if phrase or matching.words(word) != [word]:
        return [_literal(phrase or word)]
    if matching.is_unspaced(word):
        return [_literal(part) for part in _NOT_HIRAGANA.findall(word) or [word]]
    if (stem := matching.stem(word)) == word or matching.may_begin_inside(stem):
        return [_literal(stem)]
    # The test for a word's start comes last, so that `re` can scan for the letters.
    return [re.compile(rf"{re.escape(stem)}(?<!\w{re.escape(stem)})")]


async def _snippet(text: str, terms: Terms, pace: Pace) -> str | None:
    """Gives the text around the first term, if the text holds every term."""
    missing, first = terms[1:], None
    for start in range(0, len(text), _PIECE_CHARS):
        await pace.breathe()
        matchable = matching.loose(text[start : start + _PIECE_CHARS + _OVERLAP_CHARS])
        if first is None and (found := terms[0].search(matchable)):
            first = start, found.start()
        if first is None and start + _PIECE_CHARS >= len(text):
            return None
        missing = [term for term in missing if not term.search(matchable)]
        if first and not missing:
            start, at = first
            at = start + _unfolded(text[start : start + _PIECE_CHARS + _OVERLAP_CHARS], at)
            return text[max(0, at - _BEFORE) : at + _AFTER]
    return None


def _hit(event: pb.Event, snippet: str) -> pb.SearchHit:
    message = message_of(event)
    assert message is not None
    return pb.SearchHit(
        seq=event.seq,
        turn=event.turn,
        role="summary" if event.WhichOneof("kind") in _SUMMARIES else role_of(message),
        snippet=snippet,
        time=event.time,
    )


def _unfolded(text: str, at: int) -> int:
    """Says about where a position of the loose text lies in the text itself."""
    start, size = 0, 1 << len(text).bit_length()
    while size := size // 2:
        length = len(matching.loose(f"|{text[start : start + size]}|")) - 2
        if length <= at and start + size < len(text):
            start, at = start + size, at - length
    return start
