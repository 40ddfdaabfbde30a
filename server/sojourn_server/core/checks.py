"""Checks of what clients send. Each raises a Fault that names the field."""

from collections.abc import Collection, Mapping, Sequence

from google.protobuf.duration_pb2 import Duration
from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp

from sojourn import v1 as pb
from sojourn_server.config import Agent, Config, provider_of
from sojourn_server.config.fields import RESERVED_NAMES, TOOL_NAME
from sojourn_server.core import files, parts, schemas
from sojourn_server.core.policy import Policy
from sojourn_server.core.restrictions import allows_provider
from sojourn_server.core.state import State
from sojourn_server.errors import Code, Fault, invalid
from sojourn_server.slices import paced, pause
from sojourn_server.text import quoted

MAX_NAME_CHARS = 256
MAX_REASON_BYTES = 4096
MAX_SETTINGS_BYTES = 512 * 1024
MAX_ATTACHMENTS = 100
MAX_LABELS = 64
MAX_LABEL_BYTES = 1024
MAX_CLIENT_TOOLS = 256
MAX_SECONDS = 100 * 365 * 86400


def not_allowed(message: str) -> Fault:
    return Fault(Code.PERMISSION_DENIED, "NOT_ALLOWED", message)


def check_name(field: str, name: str, *, required: bool = True) -> None:
    if required and not name:
        raise invalid(field, "is required")
    if len(name) > MAX_NAME_CHARS or not name.isprintable():
        raise invalid(field, f"must be at most {MAX_NAME_CHARS} printable characters")


def check_reason(field: str, text: str) -> None:
    if len(text.encode()) > MAX_REASON_BYTES:
        raise invalid(field, "is longer than 4 KiB")


def check_metadata(metadata: Mapping[str, str]) -> None:
    if len(metadata) > MAX_LABELS:
        raise invalid("metadata", f"has more than {MAX_LABELS} labels")
    for key, value in metadata.items():
        check_name("a metadata key", key)
        if len(value.encode()) > MAX_LABEL_BYTES or "\0" in value:
            raise invalid(f"metadata {key!r}", f"must be at most {MAX_LABEL_BYTES} bytes, no NUL")


def check_input(field: str, message: pb.Input) -> None:
    if message.call_id:
        raise invalid(f"{field}.call_id", "is the server's to set")
    pause()
    if message.attachments:
        check_attachments(f"{field}.attachments", message.attachments)
    elif not (text := message.text) or text.isspace():
        raise Fault(Code.INVALID_ARGUMENT, "EMPTY_INPUT", f"{field} is empty: send text or a file")


def check_attachments(field: str, attachments: Sequence[pb.Attachment]) -> None:
    if len(attachments) > MAX_ATTACHMENTS:
        raise invalid(field, f"has more than {MAX_ATTACHMENTS} entries")
    for attachment in attachments:
        needs_type = attachment.media_type or not attachment.name
        if needs_type and not files.MEDIA_TYPE.fullmatch(attachment.media_type):
            raise invalid(field, 'each need a media_type such as "image/png", or only a name')
        if not attachment.WhichOneof("content"):
            raise invalid(field, "each need data or a blob_id")


def check_readable(readings: Sequence[files.Reading]) -> None:
    for number, reading in enumerate(readings, 1):
        if reading.problem and not reading.binary:
            message = (
                f"the attachment {quoted(reading.name) if reading.name else number} "
                f"{reading.problem}. A model reads PNG, JPEG, GIF, WebP, PDF, and text that is in "
                'UTF-8 or states its charset, as in "text/csv; charset=windows-1252"'
            )
            raise Fault(Code.INVALID_ARGUMENT, "UNREADABLE_FILE", message)


def check_profile(field: str, profile: pb.Profile, agent: Agent) -> None:
    if profile.model:
        check_name(f"{field}.model", profile.model)
        if not all(profile.model.partition(":")):
            raise invalid(f"{field}.model", "must be written as PROVIDER:MODEL")
        if provider_of(profile.model) not in agent.allowed_providers:
            raise not_allowed(
                f"this agent cannot use {quoted(profile.model)}: its providers are "
                f"{', '.join(sorted(agent.allowed_providers))}. "
                "Add others to its `providers` in the server's config"
            )
    if not 0 <= profile.temperature <= 2:
        raise invalid(f"{field}.temperature", "must be from 0 to 2")
    if not 0 <= profile.top_p <= 1:
        raise invalid(f"{field}.top_p", "must be from 0 to 1")
    if profile.HasField("max_output_tokens") and not profile.max_output_tokens:
        raise invalid(f"{field}.max_output_tokens", "must be at least 1")
    check_name(f"{field}.tool_choice", profile.tool_choice, required=False)
    check_name(f"{field}.reasoning_effort", profile.reasoning_effort, required=False)


def check_options(field: str, options: pb.TurnOptions, policy: Policy, agent_name: str) -> None:
    if not (size := options.ByteSize()):
        return
    if size > MAX_SETTINGS_BYTES:
        raise invalid(field, "is larger than 512 KiB")
    check_profile(f"{field}.profile", options.profile, configured_agent(policy, agent_name))
    schemas.check_schema(f"{field}.output_schema_json", options.output_schema_json)
    schemas.check_json(f"{field}.context_json", options.context_json)
    for skill in paced(options.skills):
        if skill not in policy.extras_of(agent_name).skills:
            raise invalid(f"{field}.skills", f"names {quoted(skill)}, which this agent lacks")


def check_client_tools(field: str, tools: Sequence[pb.ClientTool], taken: set[str]) -> None:
    if len(tools) > MAX_CLIENT_TOOLS or sum(t.ByteSize() for t in tools) > MAX_SETTINGS_BYTES:
        raise invalid(field, f"holds more than {MAX_CLIENT_TOOLS} tools or 512 KiB")
    taken = taken | RESERVED_NAMES
    for tool in tools:
        place = f"{field} {quoted(tool.name)}"
        if not TOOL_NAME.fullmatch(tool.name):
            raise invalid(place, f"needs a name that matches {TOOL_NAME.pattern}")
        if tool.name in taken:
            raise invalid(place, "has the name of another tool")
        taken.add(tool.name)
        schemas.check_schema(f"{place} parameters_json", tool.parameters_json)
        if schemas.parse(tool.parameters_json or "{}").get("type", "object") != "object":
            raise invalid(f"{place} parameters_json", "must describe an object")
        if tool.timeout.nanos < 0 or not 0 <= tool.timeout.seconds <= MAX_SECONDS:
            raise invalid(f"{place} timeout", "must be positive, and at most 100 years")


def configured_agent(policy: Policy, name: str) -> Agent:
    if (agent := policy.config.agents.get(name)) is None:
        message = f"there is no agent {quoted(name)} in the server's config"
        message += choices(policy.config, policy.config.agents)
        if name == "default":
            message += ": name the agent that you want"
        raise Fault(Code.NOT_FOUND, "AGENT_NOT_FOUND", message)
    return agent


def choices(config: Config, names: Collection[str]) -> str:
    """Ends an error with the names that would do, unless some caller may not know them all."""
    partial = config.jwt or any(token.agents is not None for token in config.tokens.values())
    return "" if partial or not names else f", only {', '.join(sorted(names))}"


def usable_models(policy: Policy, state: State, chosen: str) -> tuple[str, tuple[str, ...]]:
    """The model to ask, and its fallbacks."""
    if not (models := policy.models(state, chosen)):
        name = state.agent.name
        raise not_allowed(f"the agent {name!r} has no model among this session's `providers`")
    return models[0], tuple(models[1:])


def check_provider_kept(restrictions: pb.Restrictions, model: str) -> None:
    if model and not allows_provider(restrictions, provider_of(model)):
        raise not_allowed(f"{quoted(model)} is not among this session's `providers`")


def check_configured(policy: Policy, state: State) -> None:
    if missing := policy.missing(state):
        message = f"{missing} is not in the server's config"
        raise Fault(Code.FAILED_PRECONDITION, "PROVIDER_MISSING", message)


def check_idle(state: State, what: str) -> None:
    if state.active or state.queue or state.compaction_effect:
        message = f"cannot {what} while the session is busy: wait for the turn, or cancel it"
        raise Fault(Code.FAILED_PRECONDITION, "SESSION_BUSY", message)


def check_times(request: Message, path: str = "") -> None:
    """Protobuf lets any number into `nanos`, but most code that reads such a value raises."""
    for kind in (Duration, Timestamp):
        for field, value in parts.find(request, kind, path):
            if not 0 <= value.nanos < 1_000_000_000:  # type: ignore[attr-defined]
                raise invalid(field, "must be positive, with nanos from 0 to 999999999")


def check_cursor(field: str, seq: int, last_seq: int) -> None:
    if seq > last_seq:
        message = f"{field} is {seq}, but the journal ends at {last_seq}"
        raise Fault(Code.OUT_OF_RANGE, "CURSOR_PAST_END", message)
