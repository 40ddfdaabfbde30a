"""All that the commands print. Text from models, tools and users cannot drive the terminal."""

import io
import json
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

from sojourn_server.text import exact as exact
from sojourn_server.text import shorten

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_RAW_IN_JSON = re.compile("[\x7f-\x9f]")

# Commands print here, because `sys.stdout` is left to the tools that run in this process.
stdout: TextIO = sys.stdout


def open_streams() -> None:
    """Makes stdout UTF-8. A stream that the caller closed becomes the null device."""
    global stdout
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open(mode))  # noqa: SIM115
    stdout = sys.stdout
    if isinstance(stdout, io.TextIOWrapper):
        stdout.reconfigure(encoding="utf-8", errors="replace")


def printable(text: str) -> str:
    """Spells out control characters other than line feeds and tabs, and drops carriage returns."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r", ""))


def exact_lines(text: str) -> str:
    """Applies `exact` to each line, and adds a bar so that none can pose as the command's own."""
    return "\n  │ ".join(map(exact, text.split("\n")))


def brief(text: str, width: int = 100) -> str:
    return shorten(exact(" ".join(text[: 10 * width].split())), width)


def write(text: str) -> None:
    stdout.write(printable(text))
    stdout.flush()


def say(text: str) -> None:
    write(f"{text}\n")


def write_body(data: bytes) -> None:
    """A file or a pipe gets these very bytes, and only a terminal is protected from them."""
    if stdout.isatty() or not isinstance(stdout, io.TextIOWrapper):
        say(data.decode(errors="replace"))
    else:
        stdout.buffer.write(data)
        stdout.buffer.flush()


def write_aside(text: str) -> None:
    """Writes to stderr, so that the user sees the text and a pipe does not."""
    print(printable(text), end="", file=sys.stderr, flush=True)


def note(text: str) -> None:
    write_aside(f"{text}\n")


def say_json(value: Any, *, indent: int | None = 2) -> None:
    """Prints a value as JSON. The schema's messages, at any depth, take protobuf's JSON form."""
    text = json.dumps(value, ensure_ascii=False, indent=indent, default=_as_dict)
    say(_RAW_IN_JSON.sub(lambda found: f"\\u{ord(found[0]):04x}", text))


def _as_dict(message: Any) -> Any:
    from google.protobuf import json_format

    return json_format.MessageToDict(message, preserving_proto_field_name=True)


def say_table(header: str, rows: Iterable[Sequence[object]], *, empty: str) -> None:
    cells = [[exact(str(cell)) for cell in row] for row in rows]
    if not cells:
        note(empty)
        return
    cells.insert(0, header.split())
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    say("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells))


def say_facts(facts: Mapping[str, object]) -> None:
    """Prints one name and value to a line, and leaves out the values that are empty."""
    say("\n".join(f"{name:<14}{exact(str(value))}" for name, value in facts.items() if value))
