"""The folder in which a command step or check runs, and the instance's own."""

import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

from sojourn_server.config import Config
from sojourn_server.config.commands import INSTANCE, fields_in, is_word, varies
from sojourn_server.core.workflows import placeholders
from sojourn_server.hooks import Context
from sojourn_server.providers.builtin.configured import folder
from sojourn_server.providers.results import Trouble


def fixed_folder(config: Config, cwd: str) -> Path:
    """A folder that has a placeholder may be made later."""
    return folder(config, "cwd", "" if varies(cwd) else cwd)


def with_instance(command: Sequence[str], context: Context) -> list[str]:
    """A script keeps its braces, which may be its own."""
    name = _name_of_instance(context)
    return [command[0], *(a.replace(INSTANCE, name) if is_word(a) else a for a in command[1:])]


def working_folder(
    config: Config, cwd: str, look_up: placeholders.Lookup, context: Context
) -> Path:
    """Fills in `cwd`, and makes the folder if it is the instance's own."""
    template = cwd.replace(INSTANCE, _name_of_instance(context))
    path = config.path(placeholders.fill_folder(template, look_up))
    if field := next(fields_in(template), None):
        top = config.path(template[: template.rfind("/", 0, field.start()) + 1])
        if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(top)):
            raise Trouble(f"a symbolic link leads {cwd} out of its folder")
    if INSTANCE in cwd:
        try:
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise Trouble(f"cannot make the folder {cwd}: {error.strerror}") from None
    return path


def _name_of_instance(context: Context) -> str:
    """A client chooses the id, which can be a path, or the same as another tenant's."""
    digest = hashlib.sha256(f"{context.tenant}\0{context.session_id}".encode()).hexdigest()
    return f"{re.sub(r'^-|[^A-Za-z0-9-]', '_', context.session_id)[:64]}-{digest[:32]}"
