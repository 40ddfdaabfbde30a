"""The option --attach."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

import click

import sojourn
from sojourn import v1 as pb

MAX_INPUT_BYTES = 32 * 1024 * 1024
_WITH_CHARSET = re.compile(r"(.+?)\s*;\s*charset=([\w.:-]{1,40})", re.IGNORECASE | re.DOTALL)
_FILE = click.Path(exists=True, dir_okay=False)


def _read(context: click.Context, option: click.Parameter, given: str) -> pb.Attachment | str:
    stated = _WITH_CHARSET.fullmatch(given)
    if not stated or Path(given).exists():
        _FILE.convert(given, option, context)
        return given
    _FILE.convert(stated[1], option, context)
    with (path := Path(stated[1])).open("rb") as stream:
        data = stream.read(MAX_INPUT_BYTES + 1)
    if len(data) > MAX_INPUT_BYTES:
        raise click.ClickException(
            f"{path} is larger than 32 MiB, the most that a request can hold"
        )
    name = click.format_filename(path.name)
    return pb.Attachment(name=name, media_type=f"text/plain; charset={stated[2]}", data=data)


attach_option = click.option(
    "--attach",
    "attachments",
    metavar="FILE",
    multiple=True,
    callback=lambda context, option, given: [_read(context, option, each) for each in given],
    help="An image, a PDF or a text file. For text that is not UTF-8, write "
    "'FILE;charset=NAME'. Can be repeated.",
)


@contextlib.contextmanager
def advising_on_charsets() -> Iterator[None]:
    try:
        yield
    except sojourn.InvalidArgumentError as error:
        if error.reason != "UNREADABLE_FILE":
            raise
        advice = "Here, state it as in --attach 'FILE;charset=windows-1252'"
        raise click.ClickException(f"{error.message}. {advice}") from None
