"""A reply's text is stored once, and the end of its turn is still read with it."""

import pytest

from sojourn import v1 as pb
from sojourn_server.core.state import State
from sojourn_server.core.views import listing_of
from sojourn_server.store import Commit, Damaged, SessionRef
from sojourn_server.store.journal import PAGE_BYTES
from tests.store.support import miscounted, opened

REF = SessionRef(1, "default", "s")


@pytest.fixture
async def store(tmp_path):
    async with opened(tmp_path) as store:
        yield store


def turn(number, said, answered=None):
    result = pb.TurnResult(text=said if answered is None else answered)
    return [
        pb.Event(seq=2 * number - 1, turn=number, assistant_message={"text": said}),
        pb.Event(seq=2 * number, turn=number, turn_finished={"result": result}),
    ]


async def append(store, events):
    await store.journal.append(Commit(REF, events, listing=listing_of(State())))
    return events


@pytest.mark.parametrize("size", [1000, 100_000, 1_500_000])
async def test_every_way_of_reading_gives_the_text_that_is_stored_once(store, size):
    reply, end = await append(store, turn(1, "x" * size))
    journal = store.journal

    assert size < await store.meter.used("default") < size + 300
    assert [event async for page in journal.pages(1, 0, 2) for event in page] == [reply, end]
    assert await journal.page(1, 1) == [end]
    assert await journal.at(1, [2]) == [end]
    assert await journal.landmarks(1, "turn_finished", 0, 9) == [end]
    assert await journal.of_kind(1, "turn_finished", 0, 2, 9) == [end]
    assert (await journal.page_back(1, 3, ["turn_finished", "assistant_message"]))[0] == end
    assert await miscounted(store) == {}


@pytest.mark.parametrize("answered", ["", "another"])
async def test_an_end_with_other_text_keeps_its_own(store, answered):
    events = await append(store, turn(1, "said", answered))
    assert await store.journal.page(1, 0) == events


async def test_the_text_counts_towards_the_size_of_a_page(store):
    for number in range(1, 7):
        await append(store, turn(number, "x" * (PAGE_BYTES // 4)))
    assert len(await store.journal.landmarks(1, "turn_finished", 0, 9)) == 4


async def test_an_end_stays_as_it_was_when_only_its_reply_is_replaced(store):
    _, end = await append(store, turn(1, "said"))
    replaced, _ = turn(1, "replaced")
    await store.revisions.write_ahead(REF, {1: replaced}, [])
    assert await store.journal.page(1, 0) == [replaced, end]
    assert await miscounted(store) == {}


@pytest.mark.parametrize("damage", ["UPDATE events SET checksum = 0", "DELETE FROM events"])
async def test_an_end_is_not_read_without_its_reply(store, damage):
    await append(store, turn(1, "said"))
    await store.database.transact([(f"{damage} WHERE seq = 1", [()])])
    with pytest.raises(Damaged):
        await store.journal.at(1, [2])
