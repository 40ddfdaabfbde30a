"""A command step's call: its arguments, and the command line that they make.

The call holds values only. The program and its options come from the config as it runs.
"""

import shlex
from collections.abc import Mapping
from typing import Any

from sojourn import v1 as pb
from sojourn_server.config.commands import INSTANCE, WHOLE_INPUT, instance_name, with_instance
from sojourn_server.config.workflows import Step as Section
from sojourn_server.core import schemas
from sojourn_server.core.workflows import placeholders
from sojourn_server.core.workflows.placeholders import ABSENT
from sojourn_server.text import quoted


def arguments_of(section: Section, inputs_json: str, workflow_input: Any) -> str:
    """What the command names of the workflow's input is one more input, under its own key."""
    paths = section.implied_inputs.items()
    implied = {name: placeholders.part_of(workflow_input, path) for name, path in paths}
    arguments = schemas.parse(inputs_json) | implied
    return schemas.as_json({key: value for key, value in arguments.items() if value is not ABSENT})


def among(section: Section, arguments: Mapping[str, Any]) -> placeholders.Lookup:
    def look_up(field: str) -> Any:
        source, *path = field.split(".")
        if source == "input":
            return placeholders.part_of(arguments, path or [WHOLE_INPUT])
        # An instance that is older than the config can lack one of these, which is then absent.
        is_known = not path or path[0] in section.input_names
        return placeholders.part_of(arguments, path) if is_known else placeholders.UNKNOWN

    return look_up


def line(section: Section | None, arguments_json: str, tenant: str, session_id: str) -> str:
    """What would run, as a shell would spell it. It raises Unfit."""
    if not (section and section.command):
        return ""
    look_up, name = among(section, schemas.parse(arguments_json)), instance_name(tenant, session_id)
    command = shlex.join(placeholders.fill_command(with_instance(section.command, name), look_up))
    folder = placeholders.fill_folder(section.cwd.replace(INSTANCE, name), look_up)
    return f"cd {shlex.quote(folder)} && {command}" if folder else command


def problem_with_edit(section: Section | None, call: pb.ToolCall, edit_json: str) -> str | None:
    """A command has no schema, so an edit must keep the call's keys and fit its placeholders."""
    if not (section and section.command):
        return None
    names, given = schemas.parse(call.arguments_json).keys(), schemas.parse(edit_json).keys()
    if names != given:
        return f"it must have exactly the call's keys: {', '.join(map(quoted, names)) or 'none'}"
    try:
        line(section, edit_json, "", "")
    except placeholders.Unfit as error:
        return str(error)
    return None
