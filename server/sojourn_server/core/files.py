"""The one reading of a file: what a model gets from its bytes.

The bytes decide what a file is, since its name and its stated type are often wrong or missing.
"""

import codecs
import encodings
import json
import re
from collections.abc import Iterable, Iterator
from encodings.aliases import aliases
from typing import NamedTuple

from sojourn import v1 as pb
from sojourn_server.core.units import utf8_size
from sojourn_server.slices import in_pieces, paced, pause
from sojourn_server.text import quoted, shorten

PDF = "application/pdf"
PLAIN_TEXT = "text/plain"
MEDIA_TYPE = re.compile(r" *([\w.+-]{1,100}/[\w.+-]{1,100}) *(;[ -~\t]{0,1000})?", re.ASCII)
MAX_NAME_CHARS = 255
MAX_TEXT_BYTES = 32 * 2**20
SIGNATURE_BYTES = 1024
"""This much of its start tells which kind of media a file is."""
EXCERPT_BYTES = 32 * 1024
"""How much of a text that is too large to show whole is shown at a time."""

_CHARSET = re.compile(r""";\s*charset\s*=\s*["']?([\w.:-]{1,40})""", re.IGNORECASE)
SIGNATURES = {
    "image/png": re.compile(rb"\x89PNG"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8"),
    "image/webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
    PDF: re.compile(rb"(\xef\xbb\xbf)?\s{0,1000}%PDF-\d"),
}
_PDF_HEADER = re.compile(rb"(\xef\xbb\xbf)?\s{0,1000}%PDF-\d[.\d]{0,4} {0,9}[\r\n%]")
_NOT_SHOWN = "is not PNG, JPEG, GIF, WebP or PDF, nor text in UTF-8 or a stated charset"
# UTF-32 comes first, because its little-endian mark begins with that of UTF-16.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "UTF-32",
    codecs.BOM_UTF32_BE: "UTF-32",
    codecs.BOM_UTF16_LE: "UTF-16",
    codecs.BOM_UTF16_BE: "UTF-16",
    codecs.BOM_UTF8: "UTF-8",
}
# Python also has codecs that are no charsets, and some of those take quadratic time. Where programs
# write one charset's name on files of its superset, the name stands for the superset.
_CODECS = {name: name for name in {*aliases.values(), "cp874", "koi8_u"} - {"utf_7"}} | {
    "ascii": "utf_8",
    "utf_8_sig": "utf_8",
    "latin_1": "cp1252",
    "iso8859_9": "cp1254",
    "iso_8859_8_i": "iso8859_8",
    "gb2312": "gb18030",
    "gbk": "gb18030",
    "big5": "cp950",
    "shift_jis": "cp932",
    "windows_31j": "cp932",
    "euc_kr": "cp949",
    "tis_620": "cp874",
    "windows_874": "cp874",
}
# These would end a line, turn the text around or hide words in it.
_UNFIT_IN_NAME = re.compile(
    "[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ufeff\U000e0000-\U000e007f]+"
)


class Unreadable(Exception):
    """Says why some bytes are not text, in words that can follow the file's name."""


class Reading(NamedTuple):
    """A file is media, which is an image or a PDF, or it is text, or it has a problem."""

    name: str
    type: str
    size: int
    media: bytes = b""
    text: str = ""
    problem: str = ""
    binary: bool = False
    """Whether it was never meant as text, so that the model need only be told of it."""

    @property
    def words(self) -> str:
        """All that the model is told in text. The name is a JSON string, so it cannot end early."""
        name = f" {json.dumps(self.name, ensure_ascii=False)}" if self.name else ""
        label = f"Attached file{name} ({self.type or 'unknown type'}, {self.size} bytes)"
        if self.problem:
            return f"[{label}, which cannot be shown to you: it {self.problem}]"
        if self.media:
            return f"[{label}]" if name else ""
        return f"[{label}]\n{self.text}"


def read(file: pb.Attachment) -> Reading:
    """Reads a file that holds its `data`. It never raises, whatever a journal has stored."""
    data, stated = file.data, type_of(file)
    pause()
    reading = Reading(plain_name(file.name), stated, file.size or len(data))
    if not data:
        # The bytes of a stored file are left on disk where no model could read them.
        return reading._replace(problem=_NOT_SHOWN if file.blob_id else "is empty")
    signed = next((kind for kind, start in SIGNATURES.items() if start.match(data)), "")
    # A PDF may be all ASCII, and a text may begin with the letters of any signature.
    if stated in SIGNATURES or (_PDF_HEADER.match(data) and not stated.startswith("text/")):
        return reading._replace(type=signed or stated, media=data)
    try:
        return reading._replace(type=stated or PLAIN_TEXT, text=decode(data, _charset(file)))
    except Unreadable as error:
        if signed:
            return reading._replace(type=signed, media=data)
        if _is_binary(file, data, stated):
            return reading._replace(problem=_NOT_SHOWN, binary=True)
        return reading._replace(problem=str(error))


def may_be_text(start: bytes) -> bool:
    """Whether a file that begins with these bytes can be text in no stated charset."""
    if start.startswith(tuple(_BYTE_ORDER_MARKS)):
        return True
    try:
        return "\0" not in codecs.getincrementaldecoder("utf_8")().decode(start)
    except UnicodeDecodeError:
        return False


def text_in_media(data: bytes) -> str:
    """A file that goes to the model as an image or a PDF may be text all the same."""
    try:
        return decode(data)
    except Unreadable:
        return ""


def _is_binary(file: pb.Attachment, data: bytes, stated: str) -> bool:
    kind = stated.partition("/")[0]
    if kind == "text" or _charset(file) or data.startswith(tuple(_BYTE_ORDER_MARKS)):
        return False
    return kind in ("audio", "font", "image", "video") or b"\0" in data


def read_together(attachments: Iterable[pb.Attachment]) -> Iterator[Reading]:
    """Reads the files of one message or result, whose text can be thrice their size in UTF-8."""
    room = MAX_TEXT_BYTES
    for reading in map(read, attachments):
        if (size := utf8_size(reading.text)) > room:
            yield reading._replace(text="", problem="would bring the files' text past 32 MiB")
        else:
            room -= size
            yield reading


def decode(data: bytes, charset: str | None = None) -> str:
    """Gives text with LF line endings. A byte order mark overrides the stated charset."""
    marked = (name for mark, name in _BYTE_ORDER_MARKS.items() if data.startswith(mark))
    charset = next(marked, charset or "UTF-8")
    name = encodings.normalize_encoding(charset.lower()).removeprefix("x_")
    texts, held, given = [], "", 0
    try:
        decoder = codecs.getincrementaldecoder(_text_codec(aliases.get(name, name), data))()
        for piece in in_pieces(data):
            given += len(piece)
            # A CR at the end of a piece waits for the LF that may begin the next.
            text = held + decoder.decode(piece, final=given == len(data))
            held = "\r" if text.endswith("\r") else ""
            texts.append(text.removesuffix(held).replace("\r\n", "\n"))
    except LookupError:
        raise Unreadable(f"has the unknown charset {quoted(charset)}") from None
    except UnicodeDecodeError as error:
        place = given - len(error.object) + error.start + 1
        raise Unreadable(f"is not {charset} text: see byte {place}") from None
    except UnicodeError:
        raise Unreadable(f"is not {charset} text") from None
    if any("\0" in text for text in paced(texts)):
        raise Unreadable(f"is not {charset} text: it holds a NUL")
    texts[:1] = [text.removeprefix("\ufeff") for text in texts[:1]]
    return "".join([*texts, held])


def _text_codec(name: str, data: bytes) -> str:
    """Raises LookupError for a name that is no charset."""
    b" ".decode(codec := _CODECS[name], errors="ignore")
    # Python's decoders for pieces refuse these without a byte order mark.
    unmarked = codec in ("utf_16", "utf_32") and not data.startswith(tuple(_BYTE_ORDER_MARKS))
    return f"{codec}_le" if unmarked else codec


def type_of(file: pb.Attachment) -> str:
    """The stated media type in lower case and without parameters, if it is well formed."""
    stated = MEDIA_TYPE.fullmatch(file.media_type.partition(";")[0])
    return stated[1].lower() if stated else ""


def _charset(file: pb.Attachment) -> str | None:
    stated = MEDIA_TYPE.fullmatch(file.media_type) and _CHARSET.search(file.media_type)
    return stated[1] if stated else None


def plain_name(name: str) -> str:
    """The last part of a path, as one line of bounded length."""
    last = name.rpartition("/")[2].rpartition("\\")[2]
    return _UNFIT_IN_NAME.sub(" ", shorten(last, MAX_NAME_CHARS)).strip()


def excerpt(blob_id: str, data: bytes, offset: int, size: int) -> str:
    """The start of `data`, which lies at `offset` in a blob of UTF-8, and how to read on."""
    text = data[: EXCERPT_BYTES - 512].decode(errors="ignore")
    end = offset + len(text.encode())
    if offset + EXCERPT_BYTES - 512 >= size:
        return text
    return f'{text}\n[Shown to byte {end} of {size}. For more: read_result("{blob_id}", {end})]'
