"""Where a command may have a placeholder.

No quoting suits every language, so a value is never put inside text that could be one.
"""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath

PLACEHOLDER = re.compile(r"\{(inputs?(?:\.[^.{}]+)*)\}")
INSTANCE = "{instance}"
"""In a `cwd` or a word of a command, this is the name of the instance's own folder."""
WHOLE_INPUT = "input"
"""The argument of a command step's call that holds `{input}`."""
WHOLE = re.compile(rf"(?:--\w[\w-]*=)?{PLACEHOLDER.pattern}")
"""An argument that is one value, or an option and its one value."""

_WORD = re.compile(r"[\w./+=:,@-]*")
_CODE_FOLLOWS = re.compile(r"-[A-Za-z]{0,2}[ce]|-[a-z]*c")


def fields_in(argument: str) -> Iterator[re.Match[str]]:
    """A shell's own `${input}` is no placeholder."""
    for match in PLACEHOLDER.finditer(argument):
        if "." in match[1] or not argument.endswith("$", 0, match.start()):
            yield match


def is_word(argument: str) -> bool:
    """Whether what stands around its placeholders could be no more than a path or an option."""
    return bool(_WORD.fullmatch(PLACEHOLDER.sub("", argument.replace(INSTANCE, ""))))


def instance_name(tenant: str, session_id: str) -> str:
    """A client chooses the id, which can be a path, or the same as another tenant's."""
    digest = hashlib.sha256(f"{tenant}\0{session_id}".encode()).hexdigest()
    return f"{re.sub(r'^-|[^A-Za-z0-9-]', '_', session_id)[:64]}-{digest[:32]}"


def with_instance(command: Sequence[str], name: str) -> list[str]:
    """A script keeps its braces, which may be its own."""
    return [command[0], *(a.replace(INSTANCE, name) if is_word(a) else a for a in command[1:])]


def reaches_a_shell(before: Sequence[str]) -> bool:
    return any(PurePath(each).name == "ssh" for each in before)


def varies(cwd: str) -> bool:
    return INSTANCE in cwd or bool(PLACEHOLDER.search(cwd))


def fixed_part(folder: str) -> str:
    """The folders of a path that come before its first placeholder or `{instance}`."""
    end = next((field.start() for field in fields_in(folder)), len(folder))
    fixed = folder[:end].partition(INSTANCE)[0]
    return fixed[: fixed.rfind("/") + 1]


def check_folder(key: str, folder: str) -> None:
    if "\0" in folder:
        raise ValueError(f"{key} must not hold a NUL character")
    if PLACEHOLDER.search(folder) and ".." in folder.split("/"):
        raise ValueError(f"a {key} with a placeholder must not hold ..")


def check_command(command: Sequence[str], cwd: str, env: Mapping[str, str]) -> None:
    for name, value in env.items():
        if field := next(fields_in(value), None):
            raise ValueError(f"env.{name} takes no placeholder: make {field[0]} an argument")
    if command and not command[0]:
        raise ValueError("command must begin with a program")
    if command and PLACEHOLDER.search(command[0]):
        raise ValueError("command's program cannot be a placeholder: only its arguments can")
    if "\0" in "".join(command):
        raise ValueError("command must not hold a NUL character")
    check_folder("cwd", cwd)
    for place, argument in enumerate(command):
        if field := next(fields_in(argument), None):
            _check_argument(argument, field, command[:place])


def _check_argument(argument: str, field: re.Match[str], before: Sequence[str]) -> None:
    name = field[0]
    if not is_word(argument):
        raise ValueError(
            f"command has {name} inside text that a program could read as code. Make it an "
            f'argument of its own, as in ["sh", "-c", \'cat "$1"\', "sh", "{name}"], or write '
            f'"--name={name}", or a path such as "tests/{name}.py"'
        )
    if argument.startswith("-") and "=" not in argument[: field.start()]:
        raise ValueError(
            f'command has {name} in the name of an option. Write "--name={name}", or "-n", "{name}"'
        )
    # Only a program knows what it does with a whole argument. These are the two usual slips.
    if _CODE_FOLLOWS.fullmatch(before[-1]):
        raise ValueError(
            f"command has {name} after {before[-1]}, where many programs take code. Pass it after "
            f'the code, or use the long option, as in "--name={name}"'
        )
    if WHOLE.fullmatch(argument) and reaches_a_shell(before):
        raise ValueError(
            f"command gives {name} to ssh, which has a shell read it. Read it from stdin, "
            f'or make it part of a path, as in "./{name}"'
        )
