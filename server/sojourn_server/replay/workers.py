"""The definitions of workers' tools, which are in neither the config nor a recording."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

import sojourn
from sojourn import v1 as pb
from sojourn_server.config import imported
from sojourn_server.replay.errors import ReplayError


class _Definition(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    description: str = ""
    parameters: dict[str, Any] | None = None


def definitions(section: str, sources: Iterable[Any], folder: str) -> list[pb.ToolDefinition]:
    """Each source is a function, its "module:name", or a JSON file. No function is called."""
    found: list[pb.ToolDefinition] = []
    for source in [sources] if isinstance(sources, str | Path) else sources:
        is_file = isinstance(source, Path) or (isinstance(source, str) and source.endswith(".json"))
        found += _in_file(Path(source)) if is_file else [_of_function(section, source, folder)]
    return found


def _of_function(section: str, source: Any, folder: str) -> pb.ToolDefinition:
    tool = imported(source, folder, f"workers.{section}")
    name = source.replace(":", ".").rpartition(".")[2] if isinstance(source, str) else None
    try:
        known = tool if isinstance(tool, sojourn.Tool) else sojourn.Tool(tool, name=name)
    except sojourn.SojournError as error:
        raise ReplayError(f"workers.{section}: {error.message}") from None
    return pb.ToolDefinition(
        name=known.name,
        description=known.definition.description,
        parameters_json=known.parameters_json,
    )


def _in_file(path: Path) -> list[pb.ToolDefinition]:
    try:
        listed = msgspec.json.decode(path.read_text("utf-8-sig"), type=list[_Definition])
    except OSError as error:
        raise ReplayError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise ReplayError(f"{path} is no JSON list of tools: {error}") from None
    return [
        pb.ToolDefinition(
            name=each.name,
            description=each.description,
            parameters_json=msgspec.json.encode(each.parameters).decode()
            if each.parameters
            else "",
        )
        for each in listed
    ]
