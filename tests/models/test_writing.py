"""A body that is put together from kept pieces has the bytes and the checksum of a plain one."""

import json
import random
import zlib

import pytest

from sojourn_server.models.writing import Encoded, Long, Run, body_of, escaped, items_of
from sojourn_server.slices import PIECE_SIZE


@pytest.mark.parametrize("length", [10, PIECE_SIZE, 3 * PIECE_SIZE])
def test_a_body_is_the_same_however_it_is_read(length):
    text = ('é"\n\0' * length)[:length]
    shared = Encoded(escaped(text))
    for model in "aab":
        value = {"model": model, "system": Run(b'"', shared, b'!"'), "input": Long(text)}
        whole = bytes(body := body_of(value))
        assert json.loads(whole) == {"model": model, "system": f"{text}!", "input": text}
        assert whole == body.joined() == b"".join(map(b"".join, body.stretches()))
        assert (len(body), body.checksum()) == (len(whole), zlib.crc32(whole))


def test_a_checksum_goes_on_from_an_earlier_one_only_where_that_still_holds():
    chance, items, earlier = random.Random(1), [0], None
    for _ in range(300):
        if chance.random() < 0.2:
            items[chance.randrange(len(items))] += 1
        items += [0] * chance.randrange(3)
        pieces = [piece for item in items for piece in (b",", *items_of([item]))]
        earlier = Encoded(pieces[1:], earlier)
        body = body_of({"model": chance.choice("aaab"), "input": [earlier]})
        if chance.random() < 0.8:
            assert body.checksum() == zlib.crc32(bytes(body))
