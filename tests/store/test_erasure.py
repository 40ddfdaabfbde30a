"""A deleted session's bytes leave the files, wherever SQLite has put them."""

import asyncio
import contextlib
import random
import re
import sqlite3

from sojourn import v1 as pb
from sojourn_server.store import Commit, SessionRef
from tests.conversation.support import on_disk, running
from tests.harness import until
from tests.store.support import opened


async def forgotten(folder):
    async def erased():
        return b"forget-me" not in on_disk(folder)

    await until(erased)


async def test_rows_that_sqlite_has_moved_leave_no_copy_once_a_delete_returns(tmp_path):
    chance, kept = random.Random(2), set()

    def message(ref, seq):
        def text():
            return f"<secret {ref.key}>" * chance.randrange(1, 30)

        event = pb.Event(seq=seq, turn_queued={"input": {"text": text()}})
        return Commit(ref, [event], labels={str(seq): text()}, snapshot=text().encode())

    async with opened(tmp_path) as store:
        # Later rounds visit only the pages that were written since, in more than one log.
        for start in (1, 101, 201):
            refs = [SessionRef(key, "default", str(key)) for key in range(start, start + 100)]
            for seq in range(1, 21):
                await asyncio.gather(*(store.journal.append(message(ref, seq)) for ref in refs))
            kept |= set(refs)
            for ref in chance.sample(sorted(kept), 60):
                await store.directory.erase(ref)
                assert await store.sweeper.sweep(ref.key)
                kept.remove(ref)
                assert f"<secret {ref.key}>".encode() not in on_disk(tmp_path)
        assert await store.database.fetch("PRAGMA integrity_check") == [("ok",)]
        assert [len(await store.journal.page(ref.key, 0)) for ref in kept] == [20] * len(kept)

    found = {int(key) for key in re.findall(rb"<secret (\d+)>", on_disk(tmp_path))}
    assert found == {ref.key for ref in kept}


async def test_a_delete_during_a_backup_is_finished_once_that_has_ended(tmp_path):
    async with running(None, tmp_path) as client:
        await client.run("forget-me")
        with contextlib.closing(sqlite3.connect(tmp_path / "sojourn.db")) as backup:
            backup.execute("BEGIN")
            backup.execute("SELECT count(*) FROM events")
            await client.DeleteSession(session_id="s")
        await forgotten(tmp_path)


async def test_a_delete_that_a_crash_cut_short_is_finished_at_the_next_start(tmp_path):
    async with running(None, tmp_path) as client:
        await client.run("forget-me")
    async with opened(tmp_path) as store:
        stored, _ = await store.directory.find("default", "s")
        await store.directory.erase(stored.ref)
    assert b"forget-me" in on_disk(tmp_path)

    async with running(None, tmp_path):
        await forgotten(tmp_path)
