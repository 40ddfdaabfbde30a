"""Fills `{input.KEY}` and `{inputs.NAME}` into tasks, questions and commands.

Each text is read once, so braces in a value are never taken for a placeholder.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import msgspec

from sojourn_server.config.bindings import stays_inside
from sojourn_server.config.commands import PLACEHOLDER, WHOLE, fields_in, reaches_a_shell
from sojourn_server.text import quoted

ABSENT = object()
"""Stands for a key that a value lacks."""
UNKNOWN = object()
"""Stands for a name that is none of the step's inputs."""
Lookup = Callable[[str], Any]
"""Gives the value of a placeholder, from what stands between its braces."""

# Linux refuses to start a program with a longer one.
_MAX_ARGUMENT_BYTES = 128 * 1024 - 1
# Compilers, pytest and many others read more arguments from the file that follows an @.
_OPTION_MARKS = ("-", "+", "@")
_UPWARDS = re.compile(r"(?<![^/=:,@])\.\.(?![^/:,])")
_PATH = re.compile(r"(?:--\w[\w-]*=)?\./")
_ASSIGNMENT = re.compile(rf"[\w.-]+={PLACEHOLDER.pattern}")
_NAMES = re.compile(r"[\w.-]+")
_PLAIN = re.compile(r"[\w./+-]+")


class Unfit(ValueError):
    """A value cannot go where its placeholder stands."""


def part_of(value: Any, path: Iterable[str]) -> Any:
    for key in path:
        if isinstance(value, list) and key.isdecimal() and len(key) < 19 and int(key) < len(value):
            value = value[int(key)]
        else:
            value = value.get(key, ABSENT) if isinstance(value, Mapping) else ABSENT
    return value


def among(workflow_input: Any, inputs: Mapping[str, Any]) -> Lookup:
    def look_up(field: str) -> Any:
        source, *path = field.split(".")
        if source == "inputs" and path and path[0] not in inputs:
            return UNKNOWN
        return part_of(inputs if source == "inputs" else workflow_input, path)

    return look_up


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def check_text(template: str, look_up: Lookup) -> None:
    """Code such as `{input.trim()}` names no value, and so cannot lack one."""
    for match in PLACEHOLDER.finditer(template):
        if _NAMES.fullmatch(match[1]) and look_up(match[1]) is ABSENT:
            raise Unfit(f"{match[0]} is absent")


def fill_text(template: str, look_up: Lookup) -> str:
    def filling(match: re.Match[str]) -> str:
        value = look_up(match[1])
        return match[0] if value is ABSENT or value is UNKNOWN else as_text(value)

    return PLACEHOLDER.sub(filling, template)


def _fill(argument: str, look_up: Lookup, write: Callable[[re.Match[str], str], str]) -> str:
    """A program would act on whatever it is given, so a value that is missing stops it."""
    filled, end = "", 0
    for match in fields_in(argument):
        if (value := look_up(match[1])) is UNKNOWN:
            continue
        if value is ABSENT or value is None:
            raise Unfit(f"{match[0]} is {'null' if value is None else 'absent'}")
        if "\0" in (text := as_text(value)):
            raise Unfit(f"{match[0]} holds a NUL character")
        filled, end = filled + argument[end : match.start()] + write(match, text), match.end()
    return filled + argument[end:]


def fill_command(command: Sequence[str], look_up: Lookup) -> list[str]:
    """Each argument stays one, and only the template can make it an option."""
    filled = [command[0]]
    for place, template in enumerate(command[1:], 1):
        if WHOLE.fullmatch(template):
            argument = _fill(template, look_up, lambda _, text: text)
        elif _PATH.match(template) and not reaches_a_shell(command[:place]):
            argument = fill_folder(template, look_up)
        else:
            argument = _fill_path(template, look_up, _plain)
        # An earlier "--" is no help: it may end the options of a program that only runs another.
        if argument.startswith(_OPTION_MARKS) and argument[0] != template[0]:
            raise Unfit(
                f"{template} would be taken for an option, since it begins with {argument[0]}: "
                'write "./" or "--name=" before it in the command, or read it from stdin'
            )
        if len(argument.encode()) > _MAX_ARGUMENT_BYTES:
            raise Unfit(f"{quoted(template)} would be longer than 128 KiB: read it from the inputs")
        filled.append(argument)
    return filled


def _plain(match: re.Match[str], text: str) -> str:
    """Even a word can be code, as `NAME=VALUE` is to make, so a part of one has no syntax."""
    if text and not _PLAIN.fullmatch(text):
        raise Unfit(
            f"{match[0]} is joined to other text, so it can hold only letters, digits and _ . / + -"
            '. As an argument of its own, or in a path that begins with "./", it can be any text'
        )
    return text


def fill_folder(template: str, look_up: Lookup) -> str:
    return _fill_path(template, look_up, lambda _, text: text)


def _fill_path(template: str, look_up: Lookup, write: Callable[[re.Match[str], str], str]) -> str:
    """No value leads out of the folder that is written before it."""

    def part(match: re.Match[str], text: str) -> str:
        if not (text or _ASSIGNMENT.fullmatch(template)):
            raise Unfit(f"{match[0]} is empty, so {template} would name something else")
        is_home = text.startswith("~") and not template[: match.start()].endswith("/")
        if is_home or not stays_inside(text):
            raise Unfit(
                f"{match[0]} is joined to other text, which may be a path that must stay inside "
                "its folder. So it cannot begin with / or ~, or lead up by .."
            )
        return write(match, text)

    filled = _fill(template, look_up, part)
    # Dots can also meet across the edge of a value.
    if len(_UPWARDS.findall(filled)) > len(_UPWARDS.findall(template)):
        raise Unfit(f"{template} must be a path that stays inside its folder")
    return filled
