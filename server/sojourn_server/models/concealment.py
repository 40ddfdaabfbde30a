"""Keeps text that may be a credential out of a request's record, and puts it back later."""

import functools
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from sojourn.text import HIDDEN
from sojourn_server.config.storable import Place, private_in, with_value
from sojourn_server.models.content import Json

_DIGEST_BYTES = 8
_REMEMBERED_DIGESTS = 1024


class Concealed(NamedTuple):
    options: Json
    places: list[Place]
    digest: bytes = b""
    """It tells whether a config still has the values of those places."""
    key: bytes = b""
    """It comes from the same values and is never stored. A plain checksum would tell of them."""


def conceal(options: Json) -> Concealed:
    if not (private := dict(private_in(options))):
        return Concealed(options, [])
    for place in private:
        options = with_value(options, place, HIDDEN)
    stretched = _stretched(msgspec.json.encode(list(private.items())))
    return Concealed(options, list(private), stretched[:_DIGEST_BYTES], stretched[_DIGEST_BYTES:])


def reveal(
    options: Json, places: Sequence[Place], digest: bytes, present: Json
) -> tuple[Json, bytes] | None:
    """The options with the values of the `present` ones, and their key, if those are the same."""
    wanted = set(places)
    found = {place: value for place, value in private_in(present) if place in wanted}
    if len(found) != len(places):
        return None
    private = [(place, found[place]) for place in places]
    if (stretched := _stretched(msgspec.json.encode(private)))[:_DIGEST_BYTES] != digest:
        return None
    for place, value in private:
        options = with_value(options, place, value)
    return options, stretched[_DIGEST_BYTES:]


@functools.lru_cache(_REMEMBERED_DIGESTS)
def _stretched(private: bytes) -> bytes:
    """A value may be a password, so each guess at it is made to cost some milliseconds."""
    return hashlib.scrypt(private, salt=b"sojourn request options", n=2**12, r=8, p=1, dklen=40)
