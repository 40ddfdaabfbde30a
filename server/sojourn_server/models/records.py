"""Takes down what shapes each request, so that its dialect can write it again at any later time."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import msgspec

from sojourn import v1 as pb
from sojourn_server.caches import Cache
from sojourn_server.config.credentials import credentials_in, masked
from sojourn_server.config.providers import Provider
from sojourn_server.core.context.prompt import Prompt
from sojourn_server.core.context.standing import COPIES, Instructions, ToolList
from sojourn_server.core.sent import Sent, in_pieces
from sojourn_server.core.units import utf8
from sojourn_server.models.content import Json
from sojourn_server.models.dialect import Dialect, Remedy
from sojourn_server.models.writing import Body, with_long_texts, written
from sojourn_server.slices import PIECE_SIZE, paced, sliced
from sojourn_server.text import valid

DIALECT_KEYS = ("api", "vendor", "max_tokens_field", "stream_options", "schema_with_tools")
"""The keys of a provider that its dialect reads, besides `is_at_google` and `extra_body`."""
_ENDS = 64


class Settings(msgspec.Struct, omit_defaults=True):
    """The stored form of what shapes a request, besides its instructions, tools and messages."""

    model: str
    provider: Json
    profile: bytes
    is_at_google: bool = False
    output_schema_json: str = ""
    options: Json = {}
    """The request fields that the config adds, with hosted tools under `tools`."""
    remedies: list[str] = []


class _Setup(NamedTuple):
    given: tuple[object, ...]
    setup: pb.RequestSetup
    blobs: dict[str, bytes]
    has_credentials: bool
    size: int


def measure(body: Body) -> tuple[int, int]:
    """The size and the checksum that a record keeps."""
    return len(body), body.checksum()


class Scribe:
    """Makes the records of one provider. It encodes and hashes a setup once, and then compares."""

    def __init__(self, provider: Provider) -> None:
        self._provider = provider
        self._setups = Cache[_Setup]()

    async def take_down(self, request: Dialect, body: Body) -> Sent:
        key, given = _identity(request.prompt, request.model, request.remedies)
        if (known := self._known(key, given)) is None:
            known = await sliced(self._setup, request, given)
            self._setups.keep(key, known, known.size)
        if len(body) > PIECE_SIZE:
            return await sliced(_sent, request, body, known)
        return _sent(request, body, known)

    def foresee(self, kind: type[Dialect], prompt: Prompt, remedies: frozenset[Remedy]) -> Sent:
        """The record of a first request whose messages and provided context are yet to come."""
        model = prompt.profile.model
        key, given = _identity(prompt, model, remedies)
        if (known := self._known(key, given)) is None:
            request = kind(self._provider, prompt, model, remedies)
            known = self._setup(request, given)
            self._setups.keep(key, known, known.size)
        planned = _begun(prompt, known, {})
        if prompt.settings and prompt.settings.context:
            planned.record.gaps.append(pb.REQUEST_GAP_CONTEXT)
        return planned

    def _known(self, key: Hashable, given: tuple[object, ...]) -> _Setup | None:
        known = self._setups.get(key)
        return known if known and known.given == given else None

    def _setup(self, request: Dialect, given: tuple[object, ...]) -> _Setup:
        prompt, blobs = request.prompt, dict[str, bytes]()
        extra, hosted_tools = request.extra, request.hosted_tools
        settings = Settings(
            request.model,
            {name: getattr(self._provider, name) for name in DIALECT_KEYS},
            prompt.profile.SerializeToString(deterministic=True),
            self._provider.is_at_google,
            prompt.output_schema_json,
            masked(extra | {"tools": hosted_tools} if hosted_tools else extra),
            sorted(remedy.name for remedy in request.remedies),
        )
        standing, own = _recorded_instructions(prompt)
        tools, tool_blobs = prompt.tool_list.made(_stored_tools)
        start, start_blobs = standing.made(_stored_text)
        blobs |= start_blobs | tool_blobs
        setup = pb.RequestSetup(
            # A turn's own text begins a blob, or each new one would store all before it again.
            instructions=[*start, *in_pieces(utf8(valid(own)), blobs)],
            tools=tools,
            settings=in_pieces(msgspec.json.encode(settings), blobs),
        )
        size = COPIES * sum(map(len, blobs.values()))
        has_credentials = any(credentials_in([extra, hosted_tools]))
        return _Setup(given, setup, blobs, has_credentials, size)


def _stored_text(instructions: Instructions) -> tuple[Sequence[pb.Attachment], dict[str, bytes]]:
    blobs: dict[str, bytes] = {}
    return in_pieces(utf8(valid(instructions.text)), blobs), blobs


def _stored_tools(tools: ToolList) -> tuple[Sequence[pb.Attachment], dict[str, bytes]]:
    blobs: dict[str, bytes] = {}
    listed = [[tool.name, tool.description, tool.parameters_json] for tool in paced(tools)]
    return in_pieces(written(with_long_texts(listed)), blobs) if tools else (), blobs


def _recorded_instructions(prompt: Prompt) -> tuple[Instructions, str]:
    """Those that stand, and the rest up to what context providers gave."""
    standing, rest = prompt.split_instructions()
    if prompt.provided_from is None:
        return standing, rest
    return standing, rest[: prompt.provided_from - len(standing.text)]


def _identity(
    prompt: Prompt, model: str, remedies: frozenset[Remedy]
) -> tuple[Hashable, tuple[object, ...]]:
    """The key only finds a candidate, and reads no more than the ends of a text."""
    (standing, own), tools = _recorded_instructions(prompt), prompt.tool_list
    key = (
        (model, remedies, prompt.profile.SerializeToString()),
        (id(prompt.settings), prompt.hosted_tools, len(prompt.output_schema_json)),
        (standing, len(own), own[:_ENDS], own[-_ENDS:], tools.names),
    )
    return key, (prompt.settings, own, tools, prompt.output_schema_json)


def _begun(prompt: Prompt, known: _Setup, blobs: dict[str, bytes]) -> Sent:
    record = pb.SentRequest(files_left_out=prompt.files_left_out)
    if known.has_credentials:
        record.gaps.append(pb.REQUEST_GAP_CREDENTIALS)
    if not prompt.agent:
        (entry,) = prompt.entries
        assert isinstance(entry.message, pb.Input), "only a conversation has other messages"
        record.message.extend(in_pieces(utf8(entry.message.text), blobs))
    (setup := pb.RequestSetup()).CopyFrom(known.setup)
    setup.cache_key = prompt.cache_key
    setup.guarded = bool(prompt.settings and prompt.settings.output_guards)
    return Sent(record, setup, known.blobs, blobs)


def _sent(request: Dialect, body: Body, known: _Setup) -> Sent:
    prompt, agent, blobs = request.prompt, request.prompt.settings, dict[str, bytes]()
    record = (sent := _begun(prompt, known, blobs)).record
    if prompt.provided_from is not None:
        if agent and agent.record_context:
            provided = utf8(prompt.instructions[prompt.provided_from :])
            record.provided.extend(in_pieces(provided, blobs))
        else:
            record.gaps.append(pb.REQUEST_GAP_CONTEXT)
    if request.unfinished:
        if sent.setup.guarded:
            record.gaps.append(pb.REQUEST_GAP_UNGUARDED)
        else:
            record.unfinished.extend(in_pieces(msgspec.json.encode(request.unfinished), blobs))
    if not record.gaps:
        record.size, record.checksum = measure(body)
    return sent
