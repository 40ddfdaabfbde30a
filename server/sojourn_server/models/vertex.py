"""How Vertex AI's requests differ from Anthropic's own."""

from urllib.parse import quote

import msgspec

from sojourn_server.models.writing import Body, Long, body_of

_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_VERSION = {"anthropic_version": "vertex-2023-10-16"}


def reshape(body: Body) -> tuple[str, Body]:
    """Moves the model from the body to the path, and returns both."""
    fields = _FIELDS.decode(body.joined())
    # A client can choose the model, and its name must not lead to another of the project's APIs.
    model = quote(str(msgspec.json.decode(fields.pop("model"))), safe="@")
    path = f"/publishers/anthropic/models/{model}:streamRawPredict"
    return path, body_of(_VERSION | {name: Long(value) for name, value in fields.items()})
