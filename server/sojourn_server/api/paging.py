"""Pages of listings: their size, and the tokens between them."""

from collections.abc import Iterable
from typing import TypeVar

from google.protobuf.message import Message

from sojourn_server.errors import invalid
from sojourn_server.slices import paced
from sojourn_server.store.journal import LAST, PAGE_BYTES

DEFAULT_PAGE = 100
LARGEST_PAGE = 1000
PIECE_BYTES = 256 * 1024
_M = TypeVar("_M", bound=Message)


def page_size(asked: int) -> int:
    return min(asked or DEFAULT_PAGE, LARGEST_PAGE)


def position(token: str, default: int = 0, field: str = "page_token") -> int:
    """Every page token is the position of the last item given."""
    if not token:
        return default
    if not (token.isascii() and token.isdigit() and len(token) <= 19 and int(token) <= LAST):
        raise invalid(field, "is not one that this server gave out")
    return int(token)


def fitting(items: Iterable[_M]) -> list[_M]:
    """The leading items that fit in one response."""
    page, size = [], 0
    for item in paced(items):
        page.append(item)
        if (size := size + item.ByteSize()) >= PAGE_BYTES:
            break
    return page


def pieces(data: bytes) -> Iterable[bytes]:
    return (data[start : start + PIECE_BYTES] for start in range(0, len(data), PIECE_BYTES))
