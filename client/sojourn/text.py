"""Makes text from other people's code fit for protobuf, a journal and a log."""

import base64
import html
import json
import os
import re
import traceback
import urllib.parse
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

NOT_WHOLE = "[The tool ran, but"
"""Begins a result that lacks some or all of what the tool returned."""

MIN_SECRET_LENGTH = 6  # Anything shorter also occurs in ordinary text.
HIDDEN = "[secret]"

_MAX_DESCRIPTION_CHARS = 2000
_MAX_SCANNED_CHARS = 20_000
_MAX_CAUSES = 5
_SECRET_WORD = (
    r"(?:pass(?:word|wd|phrase)|secret|credentials?|authorization|cookie|signature"
    r"|(?:api|access|account|private|secret|subscription)[_-]?key"
    r"|(?<!page)(?<!page_)(?<!next)(?<!next_)token)"
)
_SECRET_NAME = re.compile(rf"(?:{_SECRET_WORD}|(?<![a-z])pass)$", re.IGNORECASE)
_KEY = re.compile(r"(?=.*\d)[\w+/=-]{16,}")
_QUOTED = r"""b?(?:"[^"\n]*"|'[^'\n]*'|\{[^}\n]*\})"""
# Each pattern finds a place where credentials stand, and its first group is the text before it.
_IN_ADDRESSES = (
    # A password in a URL may hold any character, so it reaches to the last @.
    r"(://[^\s:/]{0,256}:)(?!\d{1,5}[/?#])\S{1,2000}(?=@)",
    r"(://)[^\s:/@]{16,2000}(?=@)",
    r"(\b\w{1,64}:)(?!//)[^\s@]{1,256}(?=@(?:tcp\(|unix\(|[\w.-]{1,256}[:/]\w))",
)
_PASSWORDS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (*_IN_ADDRESSES, rf"((?:password|\bpwd|api[_-]?key)=)(?:{_QUOTED}|[^\s&;]+)")
]
_PLACES = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        *_IN_ADDRESSES,
        r"(\b(?:bearer|basic) )(?-i:(?![A-Z]?[a-z]+\b))[\w.~+/=-]{8,}",
        r"([?&](?:key|sig|auth|code)=)[^\s&'\"]+",
        rf"((?:{_SECRET_WORD}|\bpwd|\bpass)(?:=|['\"]\s?:\s?| = ))(?:{_QUOTED}|[^\s&;]+)",
        r"((?:authorization|cookie): )[^\n]+",
        # After a bare colon, a plain word is prose, as in "invalid token: expired".
        rf"({_SECRET_WORD}: )(?!(?-i:[A-Z]?[a-z]+)(?:[\s.,]|$))\S+",
        r"(--(?:password|token|api-key|secret)['\"]?,? ['\"]?)[^\s'\"]+",
        r"()\b(?-i:eyJ[\w-]{8,}\.[\w.-]+|(?:sk|rk|gh[opsu]|xox[abp])[-_][\w-]{16,})",
    )
]


def valid(text: str) -> str:
    """Joins surrogate pairs and replaces lone halves, which UTF-8 cannot hold."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def names_a_secret(name: str) -> bool:
    return _SECRET_NAME.search(name) is not None


def secrets_in(named: Mapping[str, Any]) -> list[str]:
    """The values that their names mark as secret. A mere "key" must also look like one."""
    return [
        value
        for name, value in named.items()
        if isinstance(value, str)
        and len(value) >= MIN_SECRET_LENGTH
        and (names_a_secret(name) or (name.lower().endswith("key") and _KEY.fullmatch(value)))
    ]


def spellings(secrets: Iterable[str]) -> list[str]:
    """The secrets, and each as a URL, JSON, Python, HTML or base64 would write it."""
    found: set[str] = set()
    for secret in filter(None, map(str.strip, secrets)):
        found.add(secret)
        if len(secret) >= MIN_SECRET_LENGTH:
            found.update(_escaped(secret), _in_base64(secret.encode()))
        # Of "Bearer TOKEN", a service quotes only the token.
        if _KEY.match(last_word := secret.split()[-1]):
            found.add(last_word)
    return list(found)


def _escaped(secret: str) -> Iterator[str]:
    in_url, in_json = urllib.parse.quote(secret, safe=""), json.dumps(secret)[1:-1]
    yield from (in_url, urllib.parse.quote(secret), urllib.parse.quote_plus(secret))
    yield re.sub("%..", lambda escape: escape[0].lower(), in_url)
    yield from (in_json, in_json.replace("/", "\\/"), json.dumps(in_json)[1:-1])
    yield (unicode := json.dumps(secret, ensure_ascii=False)[1:-1])
    yield re.sub("[<>&]", lambda sign: f"\\u{ord(sign[0]):04x}", unicode)
    yield html.escape(secret)
    # An error may quote another's words, and so escape them again.
    for written in _in_python(secret):
        yield from (written, *_in_python(written), json.dumps(written)[1:-1])


def _in_python(secret: str) -> set[str]:
    """As in a `str` or in `bytes`. An apostrophe is escaped only beside the other kind of quote."""
    return {
        written[1 + len(before) : -1]
        for before in ("", '"')
        for text in [before + secret]
        for written in (repr(text), ascii(text), repr(text.encode())[1:])
    }


def _in_base64(data: bytes) -> Iterator[str]:
    """Within a longer text, such as "user:password", it can begin at any of three offsets."""
    for encode in (base64.b64encode, base64.urlsafe_b64encode):
        yield encode(data).decode()
        for offset, start in enumerate((0, 2, 3)):
            yield encode(bytes(offset) + data).decode()[start : (offset + len(data)) * 4 // 3]


def without_values(text: str, secrets: Iterable[str]) -> str:
    """A short secret, such as a PIN, is hidden only where it is a whole word."""
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        if len(secret) >= MIN_SECRET_LENGTH:
            text = text.replace(secret, HIDDEN)
        elif secret in text:
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", HIDDEN, text)
    return text


def without_credentials(text: str, secrets: Iterable[str] = ()) -> str:
    """Hides these secrets, those of the environment, and whatever stands where credentials do."""
    text = shorten(without_values(text, [*secrets, *secrets_in(os.environ)]), _MAX_SCANNED_CHARS)
    for place in _PLACES:
        text = place.sub(rf"\1{HIDDEN}", text)
    return valid(text)


def without_passwords(text: str) -> str:
    """Hides those in URLs and connection strings. A signed link is left fit for use."""
    head, rest = text[:_MAX_SCANNED_CHARS], text[_MAX_SCANNED_CHARS:]
    for place in _PASSWORDS:
        head = place.sub(rf"\1{HIDDEN}", head)
    return head + rest


def ungroup(error: BaseException) -> BaseException:
    """The first exception in a group, whose own message says nothing."""
    return ungroup(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def describe(error: BaseException, secrets: Iterable[str] = ()) -> str:
    """A bounded account of an exception from someone else's code, without credentials."""
    error = ungroup(error)
    try:
        message = without_credentials(_message(error, _MAX_CAUSES), secrets)
    except Exception:  # Its __str__ is their code too.
        message = ""
    return shorten(f"{type(error).__name__}: {message}".removesuffix(": "), _MAX_DESCRIPTION_CHARS)


def _message(error: BaseException, causes: int) -> str:
    """Where it has no message, its attributes and its cause may say what went wrong."""
    if (message := str(error)).strip():
        return message
    details = [
        f"{name}={json.dumps(value, ensure_ascii=False, skipkeys=True, default=_kind)}"
        for name, value in vars(error).items()
        if not name.startswith("_") and isinstance(value, str | int | float | list | tuple | dict)
    ]
    cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    if cause and causes and (why := _message(cause := ungroup(cause), causes - 1)):
        details.append(f"caused by {type(cause).__name__}: {why}")
    return ", ".join(details)


def _kind(value: object) -> str:
    return f"a {type(value).__name__}"


def traceback_of(error: BaseException, secrets: Iterable[str] = ()) -> str:
    """An exception's traceback for a log, without credentials."""
    known = list(secrets)
    pieces = traceback.format_exception(error)
    return "".join(without_credentials(piece, known) for piece in pieces).rstrip()
