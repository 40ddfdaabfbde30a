"""Turns the arguments that users give into the schema's messages."""

import datetime
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ParamSpec, TypedDict, TypeVar

from google.protobuf import duration_pb2

from sojourn import v1 as pb
from sojourn._errors import invalid
from sojourn.adapter.values import Image, as_text, exact, file_of
from sojourn.durations import Duration, seconds_in

P = ParamSpec("P")
M = TypeVar("M")

Attachments = Sequence[pb.Attachment | Image | str | os.PathLike[str]]

_MAX_FILE_BYTES = 32 * 2**20
JsonSchema = Mapping[str, Any]
Secrets = Mapping[str, str] | None

_SURROGATE = re.compile("[\ud800-\udfff]")


class ProfileOptions(TypedDict, total=False):
    model: str | None
    """The model, written as PROVIDER:MODEL."""
    temperature: float | None
    top_p: float | None
    top_k: int | None
    max_output_tokens: int | None
    tool_choice: str | None
    reasoning_effort: str | None
    checkpoints: pb.Checkpoints | None
    """The points at which a turn pauses by itself."""


class TurnOptions(ProfileOptions, total=False):
    """Settings for one turn. None is the same as leaving one out."""

    extra_instructions: str | None
    allow_tools: Sequence[str] | None
    deny_tools: Sequence[str] | None
    skills: Sequence[str] | None
    context: Any
    """A JSON value for tools, guards and context providers. The model does not see it."""


class AgentOptions(ProfileOptions, total=False):
    """The settings of its agent that a session overrides. None is the same as leaving one out."""

    agent: str | None
    """The agent's name in the server's config."""
    instructions: str | None
    server_tools: Sequence[str] | None
    """The part of the agent's configured tools to keep."""
    providers: Sequence[str] | None
    """The only providers that the session, its children and its forks may use."""
    output: type[Any] | JsonSchema | None
    """A Pydantic model or a JSON Schema that every answer must satisfy."""
    limits: pb.TurnLimits | None
    max_session_tokens: int | None
    max_session_cost: float | None
    """In US dollars."""
    pin: bool | None
    """Whether the session keeps its spec when its agent changes in the config."""


def build(message: Callable[P, M], *args: P.args, **fields: P.kwargs) -> M:
    """Makes a message, or says which field protobuf cannot hold."""
    try:
        return message(*args, **fields)
    except (ValueError, TypeError, SystemError) as error:
        for name, value in fields.items():
            if half := _SURROGATE.search(json.dumps(value, ensure_ascii=False, default=repr)):
                problem = f"holds the lone surrogate U+{ord(half[0]):04X}, which is not valid text"
                raise invalid(f"{name.removesuffix('_json')} {problem}") from None
            try:
                message(*args, **{name: value})  # type: ignore[arg-type]
            except (ValueError, TypeError):
                raise invalid(f"{name} cannot be {value!r:.80}: {error}") from None
        raise


def secret_values(secrets: Secrets) -> dict[str, str]:
    """Checks secrets before `build` could quote one in an error."""
    if secrets is None:
        return {}
    if not isinstance(secrets, Mapping) or not all(isinstance(name, str) for name in secrets):
        raise invalid("secrets must map names to values")
    for name, value in secrets.items():
        if not isinstance(value, str) or _SURROGATE.search(name + value):
            raise invalid(f"the secret {name!r} must be valid text, and is {type(value).__name__}")
    return dict(secrets)


def new_id() -> str:
    return os.urandom(16).hex()


def user_input(text: str, attachments: Attachments = ()) -> pb.Input:
    items = listed("attachments", attachments) or ()
    if isinstance(items, bytes | bytearray | memoryview) or not isinstance(items, Iterable):
        raise invalid(f"attachments must be a list, not {type(items).__name__}")
    files = [_attachment(item) for item in items]
    return build(pb.Input, text=text, attachments=files)


def _attachment(item: object) -> pb.Attachment:
    if file := file_of(item):
        return file
    if not isinstance(item, str | os.PathLike):
        raise invalid(
            f"an attachment must be a path, an Image or a pb.Attachment, not {type(item).__name__}."
            ' For bytes, write pb.Attachment(name="report.pdf", data=...)'
        )
    with (path := Path(os.fsdecode(item))).open("rb") as stream:
        data = stream.read(_MAX_FILE_BYTES + 1)
    if len(data) > _MAX_FILE_BYTES:
        raise invalid(f"{path} is larger than 32 MiB, the most that a request can hold")
    # The server tells the type from the bytes, so that no host's table of types has a say.
    return pb.Attachment(name=os.fsencode(path.name).decode(errors="replace"), data=data)


def turn_options(
    options: TurnOptions, output: type[Any] | JsonSchema | None = None
) -> pb.TurnOptions | None:
    if not options and output is None:
        return None
    check_names(options, TurnOptions.__optional_keys__)
    return build(
        pb.TurnOptions,
        profile=_profile(options),
        extra_instructions=options.get("extra_instructions") or "",
        allow_tools=_tool_names("allow_tools", options.get("allow_tools")),
        deny_tools=listed("deny_tools", options.get("deny_tools")),
        output_schema_json=_schema_json(output),
        context_json=optional_json("context", options.get("context")),
        skills=listed("skills", options.get("skills")),
        checkpoints=options.get("checkpoints"),
    )


def agent_spec(options: AgentOptions) -> pb.AgentSpec:
    check_names(options, AgentOptions.__optional_keys__)
    providers = listed("providers", options.get("providers"))
    return build(
        pb.AgentSpec,
        name=options.get("agent") or "",
        instructions=options.get("instructions"),
        profile=_profile(options),
        tools=_tool_names("server_tools", options.get("server_tools")),
        providers=None if providers is None else build(pb.ProviderNames, names=providers),
        output_schema_json=_schema_json(options.get("output")),
        limits=options.get("limits"),
        max_session_tokens=options.get("max_session_tokens") or 0,
        max_session_cost=options.get("max_session_cost") or 0,
        checkpoints=options.get("checkpoints"),
        pin=options.get("pin"),
    )


def check_names(options: Iterable[str], known: frozenset[str]) -> None:
    for name in options:
        if name not in known:
            raise TypeError(f"there is no option {name!r}, only {', '.join(sorted(known))}")


def _profile(options: Mapping[str, Any]) -> pb.Profile | None:
    names = pb.Profile.DESCRIPTOR.fields_by_name
    fields = {name: options[name] for name in names if options.get(name) is not None}
    return build(pb.Profile, **fields) if fields else None


def _tool_names(option: str, names: Sequence[str] | None) -> pb.ToolNames | None:
    return None if names is None else build(pb.ToolNames, names=listed(option, names))


def listed(option: str, items: Sequence[M] | None) -> Sequence[M] | None:
    """Refuses a single string, which would otherwise be taken for a list of letters."""
    if isinstance(items, str | os.PathLike):
        raise invalid(f"{option} must be a list, such as [{items!r}]")
    return items


def _schema_json(output: Any) -> str | None:
    if output is None:
        return None
    if isinstance(output, Mapping):
        return to_json("output", dict(output))
    if not hasattr(output, "model_json_schema"):
        raise invalid(f"output must be a Pydantic model or a JSON Schema, not {output!r}")
    return to_json("output", output.model_json_schema())


def to_json(name: str, value: Any) -> str:
    try:
        return as_text(exact(value))
    except ValueError as error:
        raise invalid(f"{name} is not JSON: {error}") from None


def optional_json(name: str, value: Any) -> str:
    return "" if value is None else to_json(name, value)


def seconds_of(name: str, span: Duration) -> float:
    try:
        return seconds_in(name, span)
    except ValueError as error:
        raise invalid(str(error)) from None


def time_limit(span: Duration | None) -> float | None:
    """Reads a `timeout`, where None is no limit."""
    return None if span is None else seconds_of("timeout", span)


def duration(name: str, span: Duration | None) -> duration_pb2.Duration | None:
    if span is None:
        return None
    message, seconds = duration_pb2.Duration(), seconds_of(name, span)
    try:
        message.FromTimedelta(datetime.timedelta(seconds=seconds))
    except (OverflowError, ValueError):
        raise invalid(f"{name} is out of range") from None
    return message
