"""The rows of format 1 get their checksums, pieces and counts, also if that is cut short."""

import contextlib
import random
import sqlite3

import pytest

from sojourn import v1 as pb
from sojourn_server.config import load
from sojourn_server.core.units import blob_id_of, millis
from sojourn_server.errors import StartupError
from sojourn_server.store import Damaged, Store, StoreError, conversion
from sojourn_server.store.rows import KINDS
from sojourn_server.store.sqlite import Sqlite
from tests.compatibility.test_fixtures import unzipped
from tests.compatibility.write_fixture import FIXTURES
from tests.ledger.support import PRICES, total, totals
from tests.operations.support import flaws, sql
from tests.store.support import count, miscounted, opened
from tests.store.test_damage import first_leaf, zero_page

DATA = random.Random(1).randbytes(700_000)
BLOB = blob_id_of(DATA)


def format_1(folder):
    (path := folder / "sojourn.db").write_bytes(unzipped(FIXTURES / "format-1/store.sqlite.gz"))
    return path


async def open_despite_crashes(store, database, monkeypatch):
    """Each start dies in the transaction after the one in which the last died."""
    monkeypatch.setattr(conversion, "_BATCH_ROWS", 100)
    transact = database.transact
    for starts in range(1, 100):
        left = iter(range(starts))

        async def dying(self, writes, left=left):
            if next(left, None) is None:
                raise StoreError("the power failed")
            await transact(self, writes)

        with monkeypatch.context() as patch:
            patch.setattr(database, "transact", dying)
            try:
                opened_store = await Store.open(load({}, store=str(store)))
            except StartupError:
                assert await flaws(store) == []
                continue
        assert starts > 2
        return opened_store
    raise AssertionError("the conversion never ends")


async def assert_converted(store):
    for table in ("events", "memories"):
        assert (
            await count(store, f"{table} WHERE checksum IS NULL") == 0 < await count(store, table)
        )
    assert await count(store, "sessions WHERE agent IS NULL") == 0
    assert await count(store, "sessions WHERE created_ms IS NULL OR activity_ms IS NULL") == 0
    assert await count(store, "failures") > 0
    assert await miscounted(store) == {}
    assert await store.meter.used("default") > 0


async def test_verify_reads_format_1_as_it_is(tmp_path):
    before = (path := format_1(tmp_path)).read_bytes()
    assert await flaws(path) == []
    assert path.read_bytes() == before


async def test_a_conversion_that_is_cut_short_goes_on(tmp_path, monkeypatch):
    store = await open_despite_crashes(path := format_1(tmp_path), Sqlite, monkeypatch)
    await assert_converted(store)
    await store.close()
    assert await flaws(path) == []


async def test_a_large_blob_is_cut_into_pieces_unless_it_is_damaged(tmp_path):
    path, wrong = format_1(tmp_path), "0" * 64
    for blob_id in (BLOB, wrong):
        sql(path, f"INSERT INTO blobs VALUES ('default', '{blob_id}', x'{DATA.hex()}')")
        sql(path, f"INSERT INTO blob_refs VALUES (1, 'default', '{blob_id}', 1)")
    async with opened(tmp_path) as store:
        assert await count(store, "blob_pieces") == 11
        assert await store.journal.blob(1, BLOB) == (DATA, len(DATA))
        with pytest.raises(Damaged):
            await store.journal.blob(1, wrong)


async def test_a_clock_that_went_back_is_no_flaw_of_a_converted_row(tmp_path):
    path = format_1(tmp_path)
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        last = "SELECT rowid, body FROM events WHERE kind = ? ORDER BY session, seq DESC"
        rowid, body = db.execute(last, [KINDS["turn_finished"]]).fetchone()
        (event := pb.Event.FromString(body)).time.seconds -= 60
        db.execute("UPDATE events SET body = ? WHERE rowid = ?", [event.SerializeToString(), rowid])
    async with opened(tmp_path) as store:
        assert await count(store, f"sessions WHERE activity_ms = {millis(event.time)}") == 1
    assert await flaws(path) == []


async def test_a_zeroed_page_does_not_stop_the_conversion(tmp_path):
    zero_page(path := format_1(tmp_path), first_leaf(path, "events"))
    hit = {flaw.place for flaw in await flaws(path) if flaw.place.startswith("session ")}
    async with opened(tmp_path) as store:
        assert await count(store, "conversion") == 0
    assert {flaw.place for flaw in await flaws(path) if flaw.place.startswith("session ")} == hit


async def test_a_total_that_reaches_back_before_the_ledger_is_not_given_as_whole(serve, tmp_path):
    client, _ = await serve(store=str(format_1(tmp_path)), prices=PRICES, recover=False)
    await client.run("hi", "new", owner="ann")
    whole = await total(client)
    assert whole.HasField("unrecorded_until") and not whole.HasField("cost")
    for by in ("tenant", "day", "model"):
        assert all(row.HasField("unrecorded_until") for row in (await totals(client, by)).values())
    assert (await totals(client, "owner"))["ann"].cost
    assert (await total(client, start_time=whole.unrecorded_until)).cost
    assert (await total(client, tenant="newcomer")).HasField("cost")
