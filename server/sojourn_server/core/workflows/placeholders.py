"""Fills `{input.KEY}` and `{inputs.NAME}` into tasks, questions and commands.

Each text is read once, so braces in a value are never taken for a placeholder.
"""

import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import msgspec

from sojourn_server.config.bindings import PLACEHOLDER, stays_inside
from sojourn_server.text import quoted

ABSENT = object()
"""Stands for a key that a value lacks."""
UNKNOWN = object()
"""Stands for a name that is none of the step's inputs."""
Lookup = Callable[[str], Any]
"""Gives the value of a placeholder, from what stands between its braces."""

# Linux refuses to start a program with a longer one.
_MAX_ARGUMENT_BYTES = 128 * 1024 - 1
_SHELL = re.compile(r"(.*/)?(ba|da|a|k|z)?sh")
_SCRIPT_FOLLOWS = re.compile(r"-[a-zA-Z]*c[a-zA-Z]*")
_QUOTING = re.compile(r"""\\.|'[^']*(?:'|\Z)|"(?:\\.|[^"\\])*(?:"|\Z)""", re.DOTALL)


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


def fill_text(template: str, look_up: Lookup) -> str:
    def filling(match: re.Match[str]) -> str:
        value = look_up(match[1])
        return match[0] if value is ABSENT or value is UNKNOWN else as_text(value)

    return PLACEHOLDER.sub(filling, template)


def fields_in(argument: str) -> Iterator[re.Match[str]]:
    """A shell's own `${input}` is no placeholder."""
    for match in PLACEHOLDER.finditer(argument):
        if "." in match[1] or not argument.endswith("$", 0, match.start()):
            yield match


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
    """Each argument stays one, and no value becomes an option or a shell's code."""
    filled, script = [command[0]], _place_of_script(command)
    for place, argument in enumerate(command[1:], 1):
        if place == script:
            filled.append(_fill_script(argument, look_up))
        else:
            filled.append(_fill(argument, look_up, lambda _, text: text))
            if filled[-1] != argument and "--" not in command[1:place]:
                _check_no_option(argument, filled[-1])
        if len(filled[-1].encode()) > _MAX_ARGUMENT_BYTES:
            raise Unfit(f"{quoted(argument)} would be longer than 128 KiB: read it from the inputs")
    return filled


def _check_no_option(template: str, filled: str) -> None:
    if filled.startswith("-") and PLACEHOLDER.match(template.lstrip("-")):
        advice = 'put "--" before it in the command, or join it to an option with "="'
        raise Unfit(f"{template} would be taken for an option, since it begins with -: {advice}")


def _place_of_script(command: Sequence[str]) -> int | None:
    """Finds the SCRIPT of `sh -c SCRIPT`, also behind a program such as `env` or `timeout`."""
    shell = next((n for n, each in enumerate(command) if _SHELL.fullmatch(each)), len(command))
    flags = (n for n in range(shell + 1, len(command)) if _SCRIPT_FOLLOWS.fullmatch(command[n]))
    after = range(next(flags, len(command)) + 1, len(command))
    return next((n for n in after if not command[n].startswith("-")), None)


def _fill_script(script: str, look_up: Lookup) -> str:
    """The script gets each value in a variable, whose content a shell does not read as code."""
    assignments: list[str] = []

    def reference(match: re.Match[str], text: str) -> str:
        before = script[: match.start()]
        if re.search(r"""(^|[\s;|&(])["'-]*\Z""", before) and " -- " not in before:
            dashes = "-" if before.endswith("-") else ""
            _check_no_option(dashes + match[0], dashes + text)
        name = f"sojourn_value_{len(assignments)}"
        assignments.append(f"{name}={shlex.quote(text)}; ")
        around = (m[0][0] for m in _QUOTING.finditer(script) if m.start() < match.start() < m.end())
        return {"'": f"'\"${{{name}}}\"'", '"': f"${{{name}}}"}.get(
            next(around, ""), f'"${{{name}}}"'
        )

    body = _fill(script, look_up, reference)
    return "".join(assignments) + body


def fill_folder(template: str, look_up: Lookup) -> str:
    """No value leads out of the folder that is written before it."""

    def part(match: re.Match[str], text: str) -> str:
        if not text or text.startswith("~") or not stays_inside(text):
            raise Unfit(f"{match[0]} must be a path that stays inside its folder")
        return text

    if (filled := _fill(template, look_up, part)) != template and ".." in filled.split("/"):
        raise Unfit(f"{template} must be a path that stays inside its folder")
    return filled
