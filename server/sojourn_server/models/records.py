"""Takes down what shapes each request, so that its dialect can write it again at any later time."""

import zlib
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import msgspec

from sojourn import v1 as pb
from sojourn_server.caches import CACHE_BYTES
from sojourn_server.config.providers import Provider
from sojourn_server.core.sent import PIECE_BYTES, Sent
from sojourn_server.core.units import blob_id_of, utf8
from sojourn_server.models.content import Json
from sojourn_server.models.dialect import Dialect
from sojourn_server.models.writing import Body, views_of, with_long_texts, written
from sojourn_server.slices import PIECE_SIZE, paced, sliced
from sojourn_server.text import valid

DIALECT_KEYS = ("api", "vendor", "max_tokens_field", "stream_options", "schema_with_tools")
"""The keys of a provider that its dialect reads, besides the host and `extra_body`."""
_ENTRY_BYTES = 2048
# A setup is kept as it was given, and as its blobs.
_COPIES = 2
_ENDS = 64


class Settings(msgspec.Struct, omit_defaults=True):
    """The stored form of what shapes a request, besides its instructions, tools and messages."""

    model: str
    provider: Json
    host: str
    profile: bytes
    output_schema_json: str = ""
    extra: Json = {}
    hosted_tools: list[Any] = []
    remedies: list[str] = []


class _Setup(NamedTuple):
    given: tuple[object, ...]
    setup: pb.RequestSetup
    blobs: dict[str, bytes]
    has_credentials: bool
    size: int


def checksum(body: Body) -> int:
    crc = 0
    for piece in views_of(body) if len(body) > PIECE_SIZE else (body,):
        crc = zlib.crc32(piece, crc)
    return crc


class Scribe:
    """Makes the records of one provider. It encodes and hashes a setup once, and then compares."""

    def __init__(self, provider: Provider, scrub: Callable[[str, Iterable[str]], str]) -> None:
        self._provider = provider
        self._scrub = scrub
        self._setups: OrderedDict[Hashable, _Setup] = OrderedDict()
        self._size = 0

    async def take_down(self, request: Dialect, body: Body) -> Sent:
        prompt = request.prompt
        instructions = prompt.instructions[: prompt.provided_from]
        # The key only finds a candidate, and reads no more than the ends of a text.
        key = (
            (request.model, request.remedies, prompt.profile.SerializeToString()),
            (id(prompt.settings), prompt.hosted_tools, len(prompt.output_schema_json)),
            (len(instructions), instructions[:_ENDS], instructions[-_ENDS:]),
            tuple([tool.name for tool in prompt.tools]),
        )
        given = prompt.settings, instructions, prompt.tools, prompt.output_schema_json
        if (known := self._setups.get(key)) and known.given == given:
            self._setups.move_to_end(key)
        else:
            self._keep(key, known := await sliced(self._setup, request, instructions, given))
        if len(body) > PIECE_SIZE:
            return await sliced(_sent, request, body, known)
        return _sent(request, body, known)

    def _keep(self, key: Hashable, setup: _Setup) -> None:
        if replaced := self._setups.pop(key, None):
            self._size -= replaced.size
        self._setups[key] = setup
        self._size += setup.size
        while self._size > CACHE_BYTES and len(self._setups) > 1:
            self._size -= self._setups.popitem(last=False)[1].size

    def _setup(self, request: Dialect, instructions: str, given: tuple[object, ...]) -> _Setup:
        prompt, blobs = request.prompt, dict[str, bytes]()
        extra, hosted_tools = request.masked_options(self._scrub)
        settings = Settings(
            request.model,
            {name: getattr(self._provider, name) for name in DIALECT_KEYS},
            urlsplit(self._provider.base_url).hostname or "",
            prompt.profile.SerializeToString(deterministic=True),
            prompt.output_schema_json,
            extra,
            hosted_tools,
            sorted(remedy.name for remedy in request.remedies),
        )
        tools = [[t.name, t.description, t.parameters_json] for t in paced(prompt.tools)]
        # A turn's own text begins a blob, or each new one would store all before it again.
        cut = instructions.rfind(f"\n\n{own}") if (own := prompt.extra_instructions) else -1
        texts = (instructions[:cut], instructions[cut:]) if cut > 0 else (instructions,)
        setup = pb.RequestSetup(
            instructions=[piece for text in texts for piece in _pieces(utf8(valid(text)), blobs)],
            tools=_pieces(written(with_long_texts(tools)), blobs) if tools else (),
            settings=_pieces(msgspec.json.encode(settings), blobs),
        )
        size = _ENTRY_BYTES + _COPIES * sum(map(len, blobs.values()))
        has_credentials = (extra, hosted_tools) != (request.extra, request.hosted_tools)
        return _Setup(given, setup, blobs, has_credentials, size)


def _sent(request: Dialect, body: Body, known: _Setup) -> Sent:
    prompt, agent, blobs = request.prompt, request.prompt.settings, dict[str, bytes]()
    record = pb.SentRequest(files_left_out=prompt.files_left_out)
    guarded = bool(agent and agent.output_guards)
    if prompt.provided_from is not None:
        if agent and agent.record_context:
            provided = utf8(prompt.instructions[prompt.provided_from :])
            record.provided.extend(_pieces(provided, blobs))
        else:
            record.gaps.append(pb.REQUEST_GAP_CONTEXT)
    if known.has_credentials:
        record.gaps.append(pb.REQUEST_GAP_CREDENTIALS)
    if not prompt.agent:
        (entry,) = prompt.entries
        assert isinstance(entry.message, pb.Input), "only a conversation has other messages"
        record.message.extend(_pieces(utf8(entry.message.text), blobs))
    if request.unfinished:
        if guarded:
            record.gaps.append(pb.REQUEST_GAP_UNGUARDED)
        else:
            record.unfinished.extend(_pieces(msgspec.json.encode(request.unfinished), blobs))
    if not record.gaps:
        record.size, record.checksum = len(body), checksum(body)
    (setup := pb.RequestSetup()).CopyFrom(known.setup)
    setup.cache_key, setup.guarded = prompt.cache_key, guarded
    return Sent(record, setup, known.blobs, blobs)


def _pieces(data: Body, blobs: dict[str, bytes]) -> Sequence[pb.Attachment]:
    pieces = []
    for start in paced(range(0, len(data), PIECE_BYTES)):
        piece = bytes(data[start : start + PIECE_BYTES])
        blobs[blob_id := blob_id_of(piece)] = piece
        pieces.append(pb.Attachment(blob_id=blob_id))
    return pieces
