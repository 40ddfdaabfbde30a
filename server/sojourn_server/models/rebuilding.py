"""Has a dialect write a past request again, from its record."""

from collections.abc import Iterable, Mapping, Sequence

import msgspec

from sojourn import v1 as pb
from sojourn_server.config.providers import Provider
from sojourn_server.core.context.prompt import Entry, Prompt, without_earlier_files
from sojourn_server.core.redaction.content import REDACTED
from sojourn_server.models import vertex
from sojourn_server.models.content import Json
from sojourn_server.models.dialect import Remedy
from sojourn_server.models.records import DIALECT_KEYS, Settings, measure
from sojourn_server.models.remote import DIALECTS
from sojourn_server.models.writing import Body
from sojourn_server.slices import paced

NOT_RECORDED = "[What context providers added here was not recorded.]"
_TOOLS = msgspec.json.Decoder(list[tuple[str, str, str]])
_UNFINISHED = msgspec.json.Decoder(list[Json])


class Rebuilding:
    """`record` has its setup, and `blobs` holds every piece that it names."""

    def __init__(self, record: pb.SentRequest, blobs: Mapping[str, bytes]) -> None:
        self._record = record
        self._blobs = blobs
        self._settings = msgspec.json.decode(self._joined(record.setup.settings), type=Settings)
        self._profile = pb.Profile.FromString(self._settings.profile)
        self.model = self._settings.model
        self.first_model = self._profile.model
        """It differs from `model` where a fallback was asked."""

    def _joined(self, pieces: Iterable[pb.Attachment]) -> bytes:
        return b"".join([self._blobs[piece.blob_id] for piece in pieces])

    def body(self, conversation: Sequence[Entry] | None) -> Body:
        """Without a conversation, the request has the one message of its record."""
        settings, provider = self._settings, self._provider()
        remedies = frozenset(each for each in Remedy if each.name in settings.remedies)
        request = DIALECTS[provider.api](provider, self._prompt(conversation), self.model, remedies)
        request.extra = dict(settings.options)
        request.hosted_tools = request.extra.pop("tools", [])
        body = request.body(_UNFINISHED.decode(self._joined(self._record.unfinished) or b"[]"))
        return vertex.reshape(body)[1] if provider.vendor == "vertex" else body

    def gaps(self, body: Body) -> list[pb.RequestGap.ValueType]:
        record, gaps = self._record, {*self._record.gaps}
        if not record.number:
            gaps.add(pb.REQUEST_GAP_UNCONFIRMED)
        if gaps or measure(body) == (record.size, record.checksum):
            return sorted(gaps)
        return [pb.REQUEST_GAP_ENCODER]

    def _provider(self) -> Provider:
        keys = self._settings.provider
        url = "https://a.googleapis.com" if self._settings.is_at_google else "https://a.invalid"
        section = {name: keys[name] for name in DIALECT_KEYS if name in keys}
        return msgspec.convert(section | {"base_url": url}, Provider)

    def _prompt(self, conversation: Sequence[Entry] | None) -> Prompt:
        record, setup = self._record, self._record.setup
        instructions = self._joined([*setup.instructions, *record.provided]).decode()
        if pb.REQUEST_GAP_CONTEXT in record.gaps:
            instructions = "\n\n".join(filter(None, (instructions, NOT_RECORDED)))
        if conversation is None:
            conversation = [Entry(pb.Input(text=self._joined(record.message).decode() or REDACTED))]
        listed = _TOOLS.decode(self._joined(setup.tools) or b"[]")
        tools = [
            pb.ToolDefinition(name=name, description=description, parameters_json=schema)
            for name, description, schema in paced(listed)
        ]
        schema = self._settings.output_schema_json
        prompt = Prompt(self._profile, instructions, conversation, tools, schema, setup.cache_key)
        return (record.files_left_out and without_earlier_files(prompt)) or prompt
