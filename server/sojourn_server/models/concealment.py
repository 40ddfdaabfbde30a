"""Keeps text that may be a credential out of a request's record, and puts it back later."""

import functools
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from sojourn_server.config.storable import Place, private_in, with_value, without_private
from sojourn_server.models.content import Json
from sojourn_server.slices import paced

_DIGEST_BYTES = 8
_REMEMBERED_DIGESTS = 1024
_ROUNDS = 8
_SALT = b"sojourn request options"


class Concealed(NamedTuple):
    options: Json
    places: list[Place]
    digest: bytes = b""
    """It tells whether a config still has the values of those places."""
    key: bytes = b""
    """It keys the request's checksum, which could otherwise confirm a guess. It is never stored."""


def conceal(options: Json) -> Concealed:
    if not (private := dict(private_in(options))):
        return Concealed(options, [])
    stretched = _stretched(msgspec.json.encode(list(private.items())))
    digest, key = stretched[:_DIGEST_BYTES], stretched[_DIGEST_BYTES:]
    return Concealed(without_private(options), list(private), digest, key)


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
    # One round takes about a millisecond, and other work goes on between them.
    for _ in paced(range(_ROUNDS)):
        private = hashlib.scrypt(private, salt=_SALT, n=2**9, r=8, p=1, dklen=40)
    return private
