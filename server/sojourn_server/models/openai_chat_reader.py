"""Reads a reply of Chat Completions, with the quirks of the many servers that copy it."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec

from sojourn import v1 as pb
from sojourn_server.models.content import Json
from sojourn_server.models.endings import Ending, ending_of
from sojourn_server.models.failures import ProviderError
from sojourn_server.models.history import Slot
from sojourn_server.models.output import Output
from sojourn_server.models.reader import Reader, StreamedToolCall, Tokens, convert, decode, usage

# Kimi writes ids such as "functions.NAME:0" itself, and garbles its calls once it sees others.
_OWN_ID = re.compile(r"[\w.-]{1,100}:\d{1,9}", re.ASCII)


class Function(msgspec.Struct, gc=False):
    name: str | None = None
    arguments: Any = None


class Fragment(msgspec.Struct, gc=False):
    index: int | None = None
    id: str | int | None = None
    function: Function | None = None
    extra_content: Json | None = None


class Piece(msgspec.Struct, gc=False):
    text: str | None = None
    thinking: "str | list[Piece] | None" = None


class Delta(msgspec.Struct, gc=False):
    content: str | list[Piece] | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    reasoning_details: list[Json] | None = None
    tool_calls: list[Fragment | None] | None = None
    function_call: Function | None = None
    annotations: Any = None


class Details(msgspec.Struct, gc=False):
    cached_tokens: Tokens = None
    cache_write_tokens: Tokens = None
    audio_tokens: Tokens = None
    reasoning_tokens: Tokens = None


class Usage(msgspec.Struct, gc=False):
    prompt_tokens: Tokens = None
    completion_tokens: Tokens = None
    total_tokens: Tokens = None
    prompt_tokens_details: Details | None = None
    completion_tokens_details: Details | None = None
    # Servers that do not use the details give the same counts under these names.
    prompt_cache_hit_tokens: Tokens = None
    cached_tokens: Tokens = None
    cache_creation_input_tokens: Tokens = None
    reasoning_tokens: Tokens = None


class Choice(msgspec.Struct, gc=False):
    delta: Delta | None = None
    message: Any = None
    finish_reason: str | None = None
    native_finish_reason: Any = None
    usage: Usage | None = None
    error: Any = None


class Groq(msgspec.Struct, gc=False):
    usage: Usage | None = None
    error: Any = None


class Chunk(msgspec.Struct, gc=False):
    choices: list[Choice | None] | None = None
    model: Any = None
    usage: Usage | None = None
    x_groq: Groq | None = None
    citations: Any = None
    search_results: Any = None
    error: Any = None
    message: Any = None  # Some servers put an error's fields at the top level of the chunk.


_CHUNK = msgspec.json.Decoder(Chunk)
_OPENS_ARGUMENTS = re.compile(r"\s*\{|(null)?\Z")
_DETAIL_FIELDS = {"reasoning.text": "text", "reasoning.summary": "summary"}


class ChatReader(Reader):
    def __init__(self, output: Output) -> None:
        super().__init__(output)
        self._by_index: dict[int, StreamedToolCall] = {}
        self._by_id: dict[str, StreamedToolCall] = {}
        # This keeps the reasoning that must be sent back, under the field that it came in.
        self._thoughts: dict[str, list[str]] = {}
        self._details: list[tuple[Json, list[str]]] = []
        self._is_groq = False
        self._had_delta = False
        self._pages: Any = None

    def read(self, data: bytes) -> None:
        chunk = decode(_CHUNK, data)
        if not self.version and type(chunk.model) is str:
            self.version = chunk.model
        if groq := chunk.x_groq:
            self._is_groq = True
            chunk.usage, chunk.error = chunk.usage or groq.usage, chunk.error or groq.error
        if chunk.usage:
            self._count(chunk.usage)
        if chunk.search_results or chunk.citations:
            self._pages = chunk.search_results or chunk.citations
        if chunk.choices and (choice := chunk.choices[0]):
            if choice.delta:
                self._had_delta = True
                self._read_delta(choice.delta)
            elif isinstance(choice.message, dict) and not self._had_delta:
                self._read_message(convert(choice.message, Delta))
            if choice.usage:
                self._count(choice.usage)
            if choice.finish_reason or choice.native_finish_reason:
                self._read_ending(choice)
            if choice.error:
                self.fail(choice.error)
        if chunk.error or (chunk.message and chunk.choices is None):
            self.fail(chunk.error or data)

    def read_whole(self, body: bytes) -> None:
        self.read(body)
        if self._had_delta:
            self.done()

    def done(self) -> None:
        super().done()
        self.stop()

    def message(self, tools: Sequence[pb.ToolDefinition]) -> pb.AssistantMessage:
        # Perplexity repeats its list of pages in every chunk, so only the last one is read.
        for page in self._pages if isinstance(self._pages, list) else ():
            found = page if isinstance(page, dict) else {"url": page}
            self.add_source(found.get("url"), found.get("title"), found.get("snippet"))
        return super().message(tools)

    def needed(self) -> list[Slot]:
        wire: Json = {key: "".join(texts) for key, texts in self._thoughts.items()}
        # DeepSeek wants its field back on every reply. The others serve only a chain of calls.
        if not self.calls:
            wire.pop("thinking", None)
        if not self.calls or self._is_groq or self._details or "reasoning_content" in wire:
            wire.pop("reasoning", None)
        if self._details:
            wire["details"] = [
                item | {_DETAIL_FIELDS[item["type"]]: "".join(texts)} if texts else item
                for item, texts in self._details
            ]
        slots = [Slot("call", id=c.id if _OWN_ID.fullmatch(c.id) else "") for c in self.calls]
        if not wire and not any(call.extra for call in self.calls):
            return slots
        calls = [{"id": call.id, "extra": call.extra or None} for call in self.calls]
        return [Slot("reasoning", wire | {"calls": calls}), *slots]

    def _read_delta(self, delta: Delta) -> None:
        if delta.reasoning_content or delta.reasoning or delta.reasoning_details:
            self._read_reasoning(delta)
        if type(delta.content) is str:
            self.output.text.append(delta.content)
        elif delta.content:
            self._read_pieces(delta.content)
        if delta.refusal:
            self.add_refusal(delta.refusal)
        if delta.tool_calls:
            for fragment in filter(None, delta.tool_calls):
                self._read_call(fragment)
        elif delta.function_call and (delta.function_call.name or self.calls):
            self._read_call(Fragment(index=0, function=delta.function_call))
        if delta.annotations:
            self._read_annotations(delta.annotations)

    def _read_message(self, message: Delta) -> None:
        self._had_delta = True
        for index, call in enumerate(filter(None, message.tool_calls or ())):
            call.index = index
        self._read_delta(message)

    def _read_ending(self, choice: Choice) -> None:
        self.note_ending(choice.finish_reason or "")
        # A gateway passes on any word of any provider here, so only known bad ones count.
        if ending_of(native := str(choice.native_finish_reason or "")) > Ending.UNKNOWN:
            self.note_ending(native)
        if "context_window" in self.reason.lower() and not self.output.length and not self.calls:
            # The input left no room for a reply, which compaction can mend.
            raise ProviderError({"code": "context_window_exceeded", "message": self.reason})
        if self.ending:
            self.stop()

    def _read_annotations(self, annotations: Any) -> None:
        for note in annotations if isinstance(annotations, list) else ():
            if isinstance(note, dict) and isinstance(cited := note.get("url_citation"), dict):
                span = (cited.get("start_index"), cited.get("end_index"))
                start, end = (at if isinstance(at, int) else 0 for at in span)
                self.add_source(
                    cited.get("url"), cited.get("title"), cited.get("content"), start, end
                )

    def _count(self, used: Usage) -> None:
        prompt = used.prompt_tokens_details or Details()
        thought = (used.completion_tokens_details or used).reasoning_tokens or 0
        read, written = used.prompt_tokens or 0, used.completion_tokens or 0
        # Some servers count audio input, or reasoning, only in the total.
        rest = max((used.total_tokens or 0) - read - written, 0) if read else 0
        audio = prompt.audio_tokens or 0
        if not (0 < audio <= rest and (audio > read or rest - audio in (0, thought))):
            audio = 0
        cached = prompt.cached_tokens or used.prompt_cache_hit_tokens or used.cached_tokens
        stored = prompt.cache_write_tokens or used.cache_creation_input_tokens
        counted = usage(read + audio, written + rest - audio, cached, stored, thought)
        self.usage = counted or self.usage

    def _read_pieces(self, pieces: Any) -> None:
        for piece in pieces:
            self.output.text.append(piece.text or "")
            if thinking := piece.thinking:
                if not isinstance(thinking, str):
                    thinking = "".join(inner.text or "" for inner in thinking)
                self.output.reasoning.append(thinking)
                self._thoughts.setdefault("thinking", []).append(thinking)

    def _read_reasoning(self, delta: Delta) -> None:
        if delta.reasoning_content:
            self._thoughts.setdefault("reasoning_content", []).append(delta.reasoning_content)
        elif delta.reasoning:
            self._thoughts.setdefault("reasoning", []).append(delta.reasoning)
        details = "".join([self._read_detail(item) for item in delta.reasoning_details or ()])
        # The same words may come in several fields, so only one of them is shown.
        self.output.reasoning.append(delta.reasoning_content or delta.reasoning or details)

    def _read_detail(self, item: Json) -> str:
        """Joins the fragments of OpenRouter's reasoning_details, and gives their readable text."""
        readable = item.get("text") or item.get("summary")
        readable = readable if isinstance(readable, str) else ""
        if str(item.get("type")) not in _DETAIL_FIELDS:
            self.output.count(len(str(item)))
            self._details.append((item, []))
            return readable
        self.output.count(len(readable) + len(str(item.get("signature") or "")))
        last, texts = self._details[-1] if self._details else ({}, [])
        same = all(last.get(key) == item.get(key) for key in ("type", "index"))
        if texts and same and not last.get("signature"):
            last.update((key, value) for key, value in item.items() if value)
            texts.append(readable)
        else:
            self._details.append((item, [readable]))
        return readable

    def _read_call(self, fragment: Fragment) -> None:
        function = fragment.function or Function()
        name, call_id = function.name, "" if fragment.id is None else str(fragment.id)
        call = self._continued(fragment.index, call_id, function)
        if call is None:
            if not (name or call_id or function.arguments or fragment.extra_content):
                return
            call = self.open_call(name)
        call.name = call.name or name or ""
        if call_id and not call.id:
            self.output.count(len(call_id))
            call.id = call_id
            self._by_id[call_id] = call
        if fragment.index is not None:
            self._by_index[fragment.index] = call
        if fragment.extra_content:
            self.output.count(len(str(fragment.extra_content)))
            call.extra.update(fragment.extra_content)
        self.add_arguments(call, function.arguments)

    def _continued(
        self, index: int | None, call_id: str, function: Function
    ) -> StreamedToolCall | None:
        """Returns the call that a fragment belongs to, or None if it opens one."""
        if index is not None:
            call = self._by_index.get(index)
        else:
            call = self.calls[-1] if self.calls else None
        if call is None:
            return None
        if call_id and call_id != call.id:
            call = self._by_id.get(call_id, call)
        name, piece = function.name, function.arguments
        if name and call.name and name != call.name:
            return call if call_id and call_id == call.id and not call.arguments else None
        # A piece that cannot open an object carries on the arguments, whatever its id.
        if call.arguments and isinstance(piece, str) and not _OPENS_ARGUMENTS.match(piece):
            return call
        if index is None:
            return call if (call_id == call.id if call_id else not name) else None
        return None if name and call_id and call.id not in ("", call_id) else call
