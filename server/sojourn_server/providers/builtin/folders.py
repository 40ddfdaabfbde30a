"""The folder in which a command runs, or from which evidence is taken."""

import os
from pathlib import Path

from sojourn_server.config import Config
from sojourn_server.config.commands import INSTANCE, fields_in, fixed_part, instance_name, varies
from sojourn_server.core.workflows import placeholders
from sojourn_server.hooks import Assignment, Context
from sojourn_server.providers.builtin import own_folders
from sojourn_server.providers.builtin.configured import folder
from sojourn_server.providers.results import ProviderRefused, Trouble


def fixed_folder(config: Config, template: str, key: str = "cwd") -> Path:
    """A folder that has a placeholder may be made later."""
    return folder(config, key, "" if varies(template) else template)


def filled_folder(
    config: Config, template: str, look_up: placeholders.Lookup, context: Context
) -> Path:
    named = template.replace(INSTANCE, instance_name(context.tenant, context.session_id))
    path = config.path(placeholders.fill_folder(named, look_up))
    if any(fields_in(named)):
        _check_below(config.path(fixed_part(named)), path, template)
    check_in_own_folder(path, template, context)
    return path


def check_in_own_folder(path: Path, template: str, context: Context) -> None:
    """What an instance has cloned or made can hold a link to the server's files, or another's."""
    if INSTANCE in template:
        name = instance_name(context.tenant, context.session_id)
        _check_below(own_folders.own_part(path, name), path, template)


def _check_below(top: Path, path: Path, template: str) -> None:
    if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(top)):
        raise Trouble(f"a symbolic link leads {template} out of its folder")


def evidence_folder(config: Config, template: str, assignment: Assignment) -> Path:
    look_up = placeholders.among(assignment.input, assignment.inputs)
    try:
        return filled_folder(config, template, look_up, assignment.context)
    except placeholders.Unfit as error:
        raise ProviderRefused(str(error)) from None


def working_folder(
    config: Config, cwd: str, look_up: placeholders.Lookup, context: Context
) -> Path:
    """Fills in `cwd`, and makes the folder if it is the instance's own."""
    path = filled_folder(config, cwd, look_up, context)
    if INSTANCE in cwd:
        try:
            top = config.path(fixed_part(cwd))
            own_folders.make(top, path, context.tenant, context.session_id)
        except OSError as error:
            raise Trouble(f"cannot make the folder {cwd}: {error.strerror}") from None
    return path
