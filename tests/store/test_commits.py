"""Commits: grouped for speed, and yet each whole, ordered and on its own."""

import asyncio

import pytest

from sojourn import v1 as pb
from sojourn_server.store import Commit, Conflict, SessionRef
from tests.store.support import opened


@pytest.fixture
async def journal(tmp_path):
    async with opened(tmp_path) as store:
        yield store.journal


def commit(key, *seqs, **fields):
    events = [pb.Event(seq=seq, turn_started={}) for seq in seqs]
    return Commit(SessionRef(key, "default", str(key)), events, **fields)


async def seqs(journal, key):
    return [event.seq for event in await journal.at(key, [1, 2, 3])]


async def test_commits_that_wait_together_share_one_transaction(journal, tmp_path):
    log = tmp_path / "sojourn.db-wal"
    before = log.stat().st_size
    await asyncio.gather(*(journal.append(commit(key, 1, 2, 3)) for key in range(1, 101)))

    # Each transaction of its own would have logged at least one page.
    assert log.stat().st_size - before < 20 * 4096
    assert [await seqs(journal, key) for key in range(1, 101)] == [[1, 2, 3]] * 100


async def test_a_second_writers_commit_fails_whole_and_fails_no_other(journal):
    await journal.append(commit(2, 2))
    group = [commit(1, 1), commit(2, 1, 2, 3, blobs={"b": (1, b"data")}), commit(3, 1)]
    first, second, third = await asyncio.gather(*map(journal.append, group), return_exceptions=True)

    assert (first, type(second), third) == (None, Conflict, None)
    assert [await seqs(journal, key) for key in (1, 2, 3)] == [[1], [2], [1]]
    assert await journal.blob(2, "b") is None


async def test_of_two_writers_in_one_group_the_first_wins(journal):
    group = [commit(1, 1), commit(1, 1, 2)]
    first, second = await asyncio.gather(*map(journal.append, group), return_exceptions=True)
    assert (first, type(second)) == (None, Conflict)
    assert await seqs(journal, 1) == [1]


async def test_a_waiter_that_gives_up_takes_nothing_from_its_group(journal):
    abandoned, awaited = journal.append(commit(1, 1)), journal.append(commit(2, 1))
    abandoned.cancel()
    await awaited
    assert [await seqs(journal, key) for key in (1, 2)] == [[1], [1]]
