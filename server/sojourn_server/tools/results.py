"""The results of tools on the server. The adapter has the limits, which bind every kind."""

from sojourn import v1 as pb
from sojourn.adapter.results import BINARY as BINARY
from sojourn.adapter.results import MAX_ATTACHMENTS as MAX_ATTACHMENTS
from sojourn.adapter.results import Omission as Omission
from sojourn.adapter.results import Part as Part
from sojourn.adapter.results import result as result
from sojourn.adapter.values import IMAGE_TYPES as IMAGE_TYPES
from sojourn.adapter.values import MAX_RESULT_BYTES as MAX_RESULT_BYTES
from sojourn.adapter.values import Image as Image
from sojourn.adapter.values import as_json as as_json
from sojourn_server.text import shorten, valid


def failed(cause: str) -> pb.ToolResult:
    return result([cause], pb.TOOL_OUTCOME_FAILED)


def unknown(cause: str) -> pb.ToolResult:
    advice = "It may or may not have taken effect: check before you repeat it."
    return result([f"The call {cause}. {advice}"], pb.TOOL_OUTCOME_UNKNOWN)


def attachment(data: bytes, media_type: str | None, name: str = "") -> pb.Attachment:
    media_type = shorten(valid(media_type or BINARY), 255).lower()
    return pb.Attachment(data=data, media_type=media_type, name=valid(name))
