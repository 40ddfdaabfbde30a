"""The string formats of a typed answer, where Pydantic reads them otherwise than JSON Schema does.

The SDK loads an answer with Pydantic, so these accept what it accepts and refuse what it refuses.
The validator's own checks serve for every other format.
"""

import base64
import ipaddress
import json
import re
from collections.abc import Callable
from datetime import date, time
from functools import partial
from urllib.parse import urlsplit

# The offset is optional, because a naive datetime has the same format as an aware one.
_TIME = re.compile(r"(\d\d:\d\d(?::\d\d(?:[.,]\d+)?)?)(?:[Zz]|[+-](?:[01]\d|2[0-3]):?[0-5]\d)?")
_DURATION = re.compile(
    r"[+-]?P(?=.)(?:#Y)?(?:#M)?(?:#W)?(?:#D)?(?:T(?=.)(?:#H)?(?:#M)?(?:#S)?)?".replace(
        "#", r"[0-9]{1,12}(?:[.,][0-9]{1,12})?"
    )
)
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"
_LABEL = r"[^\W_]+(?:-+[^\W_]+)*"
_EMAIL = re.compile(rf"{_ATOM}(?:\.{_ATOM})*@(?:{_LABEL}\.)+{_LABEL}(?<!\d)")
_LONGEST_EMAIL = 254
_WITH_HOST = ("http", "https", "ws", "wss", "ftp")


def _date(text: str) -> object:
    return re.fullmatch(r"\d{4}-\d\d-\d\d", text) and date.fromisoformat(text)


def _time(text: str) -> object:
    return (found := _TIME.fullmatch(text)) and time.fromisoformat(found[1]).hour == int(text[:2])


def _date_time(text: str) -> object:
    return _date(text[:10]) and (len(text) == 10 or (text[10] in "Tt _" and _time(text[11:])))


def _email(text: str) -> object:
    return len(text) <= _LONGEST_EMAIL and _EMAIL.fullmatch(text)


def _name_email(text: str) -> object:
    return _email(text[:-1].rpartition("<")[2] if text.endswith(">") else text)


def _uuid(version: int | None, text: str) -> object:
    digits = text.removeprefix("urn:uuid:")
    shaped = re.fullmatch(r"(?i)[0-9a-f]{32}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", digits)
    if not shaped or version is None:
        return shaped
    digits = digits.replace("-", "")
    return digits[12] == str(version) and digits[16] in "89abAB"


def _uri(text: str) -> object:
    url = urlsplit(text)
    if url.scheme in _WITH_HOST and not url.hostname:
        return False
    # Reading the port raises where it is no number.
    return url.scheme and " " not in url.netloc and url.port != -1


def _passes(read: Callable[[str], object], text: str) -> bool:
    try:
        return bool(read(text))
    except (ValueError, RecursionError):
        return False


_READERS: dict[str, Callable[[str], object]] = {
    "date": _date,
    "time": _time,
    "date-time": _date_time,
    "duration": _DURATION.fullmatch,
    "email": _email,
    "name-email": _name_email,
    "uri": _uri,
    "uuid": partial(_uuid, None),
    **{f"uuid{version}": partial(_uuid, version) for version in range(1, 9)},
    "ipvanyaddress": ipaddress.ip_address,
    "ipvanyinterface": ipaddress.ip_interface,
    "ipvanynetwork": ipaddress.ip_network,
    "ipv4interface": ipaddress.IPv4Interface,
    "ipv6interface": ipaddress.IPv6Interface,
    "ipv4network": ipaddress.IPv4Network,
    "ipv6network": ipaddress.IPv6Network,
    "base64": lambda text: [base64.b64decode(text)],
    "base64url": lambda text: [base64.urlsafe_b64decode(text)],
    "json-string": lambda text: [json.loads(text)],
}
FORMATS: dict[str, Callable[[str], bool]] = {
    name: partial(_passes, read) for name, read in _READERS.items()
}
