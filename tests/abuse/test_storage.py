"""No tenant can fill the store or keep its writer. These run on both databases."""

import asyncio
import random

import grpc
import pytest

from sojourn import v1 as pb
from sojourn_server.config import load
from sojourn_server.core.units import blob_id_of
from sojourn_server.store import Commit, Damaged, SessionRef, StoreError
from sojourn_server.store.blobs import PIECE_BYTES
from sojourn_server.store.slices import SLICE_BYTES
from sojourn_server.store.writer import Lane, Writer
from sojourn_server.testing import ScriptedModel
from tests.compatibility.reading import joined
from tests.conversation.support import failure
from tests.harness import command, reason, refusal, send, until
from tests.loops.support import start_loop
from tests.operations.support import approve, populate, respond, running
from tests.store.support import count, miscounted, opened

QUOTA = {"tenant_defaults": {"max_stored_bytes": 1_000_000}}
REFUSED = ("RESOURCE_EXHAUSTED", "STORAGE_QUOTA")
DATA = random.Random(1).randbytes(5 * SLICE_BYTES + 123)
BLOB = blob_id_of(DATA)
ONE, TWO = SessionRef(1, "default", "one"), SessionRef(2, "default", "two")


@pytest.fixture
def model():
    with ScriptedModel(respond) as scripted:
        yield scripted


@pytest.fixture
async def store(tmp_path):
    async with opened(tmp_path) as opened_store:
        yield opened_store


def commit(ref, seq=1, text="", **fields):
    return Commit(ref, [pb.Event(seq=seq, turn_queued={"input": {"text": text}})], **fields)


def with_file(client, session_id, data):
    files = [{"media_type": "application/zip", "data": data}]
    return client.RunTurn(
        session_id=session_id, agent={}, input={"text": "hi", "attachments": files}
    )


def watch_sizes(store, monkeypatch):
    """Gives a list that gets the bytes of each transaction and of each read."""
    sizes, transact, fetch = [], store.database.transact, store.database.fetch

    def note(rows):
        sizes.append(sum(len(value) for row in rows for value in row if isinstance(value, bytes)))
        return rows

    async def transacting(writes, **options):
        note([row for _, rows in writes for row in rows])
        await transact(writes, **options)

    async def fetching(*query):
        return note(await fetch(*query))

    monkeypatch.setattr(store.database, "transact", transacting)
    monkeypatch.setattr(store.database, "fetch", fetching)
    return sizes


async def test_over_its_quota_a_tenant_adds_nothing_and_ends_what_it_likes(model, tmp_path):
    async with running(model, tmp_path / "sojourn.db") as client:
        for session_id in ("approved", "cancelled"):
            await client.run("pay", session_id)
        export = await joined(client.ExportSession(session_id="approved"))
        await with_file(client, "large", DATA)

    async with running(model, tmp_path / "sojourn.db", **QUOTA) as client:
        for refused in (
            lambda: client.run("hello", "new"),
            lambda: client.CreateSession(session_id="new"),
            lambda: client.ForkSession(session_id="approved"),
            lambda: client.stub.ImportSession(
                [pb.ImportSessionRequest(session_id="i", data=export)]
            ),
        ):
            error = await refusal(refused())
            assert (error.code().name, reason(error)) == REFUSED
            assert "max_stored_bytes of 1,000,000" in error.details()
        stream = await client.attach("large")
        for each in (send("hi"), command(anchor={"label": "a"}), command(reset={})):
            assert failure(await stream.submit(each)) == REFUSED

        await client.submit(command(cancel={}), "cancelled")
        assert await joined(client.ReadBlob(session_id="large", blob_id=BLOB)) == DATA
        await client.DeleteSession(session_id="large")
        assert (await approve(client, "approved")).last_result.text
        assert (await client.run("hello", "new")).turn.result.text


async def test_a_message_that_does_not_fit_in_the_quota_is_refused(model, tmp_path):
    async with running(model, tmp_path / "sojourn.db", **QUOTA) as client:
        await with_file(client, "first", DATA[:600_000])
        error = await refusal(with_file(client, "second", DATA[1:600_000]))
        assert (error.code().name, reason(error)) == REFUSED
        assert (await client.run("hello", "second")).turn.result.text


async def test_a_loop_waits_at_the_quota_and_goes_on_once_there_is_room(model, tmp_path):
    async with running(model, tmp_path / "sojourn.db", **QUOTA) as client:
        await client.CreateSession(session_id="s")
        await with_file(client, "large", DATA[:995_000])
        await client.submit(start_loop(every={"nanos": 100_000_000}))
        parked = await client.until(lambda s: s.waits)
        assert parked.waits[0].outage.failure.reason == "STORAGE_QUOTA"
        await client.DeleteSession(session_id="large")
        await client.submit(command(retry={}))
        await client.until(lambda s: s.loops[0].iterations > parked.loops[0].iterations)


async def test_forks_that_come_together_cannot_pass_the_quota_together(model, tmp_path):
    async with running(model, tmp_path / "sojourn.db", **QUOTA) as client:
        await with_file(client, "s", DATA[:300_000])
        forks = [client.ForkSession(session_id="s") for _ in range(20)]
        ends = await asyncio.gather(*forks, return_exceptions=True)
    refusals = [reason(end) for end in ends if isinstance(end, grpc.aio.AioRpcError)]
    assert len(refusals) >= 18
    assert set(refusals) == {"STORAGE_QUOTA"}
    async with opened(tmp_path) as store:
        assert await store.meter.used("default") < 1_000_000
        assert await miscounted(store) == {}


def test_tenants_have_a_quota_by_default_only_where_there_are_several():
    tokens = {name: {"token_env": name.upper(), "tenant": name} for name in "ab"}
    several = load({"tokens": tokens, "tenants": {"b": {"max_stored_bytes": 0}}})
    assert [several.storage_quota(name) for name in "ab"] == [10_000_000_000, 0]
    assert load({}).storage_quota("default") == 0


async def test_every_byte_is_counted_once_and_given_back(model, tmp_path):
    async with running(model, tmp_path / "sojourn.db", hibernate_after=0) as client:
        await populate(client)
        for session_id in ("s", "s", "twin"):
            await with_file(client, session_id, DATA)
        await client.ForkSession(session_id="twin")
    async with opened(tmp_path) as store:
        assert await miscounted(store) == {}
        assert await store.meter.used("default") > 3 * len(DATA)

    async with running(model, tmp_path / "sojourn.db") as client:
        (memory, *_) = (await client.ListMemories()).memories
        await client.DeleteMemories(id=memory.id)
        for session in (await client.ListSessions()).sessions:
            if not session.HasField("parent"):
                await client.DeleteSession(session_id=session.id)
    async with opened(tmp_path) as store:
        assert await store.meter.used("default") == 0
        assert [await count(store, t) for t in ("events", "blobs", "blob_pieces")] == [0, 0, 0]


async def test_a_part_of_a_blob_costs_what_it_returns(store, monkeypatch):
    await store.journal.append(commit(ONE, blobs={BLOB: (1, DATA)}))
    sizes, chance = watch_sizes(store, monkeypatch), random.Random(2)
    edges = [0, 1, PIECE_BYTES - 1, PIECE_BYTES, SLICE_BYTES, len(DATA) - 1, len(DATA), 2**62]
    for offset in [*edges, *chance.sample(range(len(DATA)), 10)]:
        for most in (0, 1, PIECE_BYTES, 700_000):
            sizes.clear()
            part = await store.journal.blob(1, BLOB, offset, most)
            assert part == (DATA[offset : offset + most], len(DATA))
            assert sum(sizes) <= most + 2 * PIECE_BYTES
    assert await store.journal.blob(2, BLOB) is None


async def test_large_blobs_and_events_move_a_slice_at_a_time(store, monkeypatch):
    sizes, text = watch_sizes(store, monkeypatch), "word " * 600_000
    await store.journal.append(commit(ONE, 1, text, blobs={BLOB: (1, DATA)}))
    await store.journal.append(commit(ONE, 2, text))
    await store.directory.stage(TWO)
    await store.directory.copy(1, TWO, 2)
    await store.directory.erase(ONE)
    await store.sweeper.sweep(1)

    assert await store.journal.blob(2, BLOB) == (DATA, len(DATA))
    assert await store.journal.blob_ids(2) == [(BLOB, 1)]
    pages = [page async for page in store.journal.pages(2, 0, 2)]
    assert [[e.turn_queued.input.text == text for e in page] for page in pages] == [[True]] * 2
    assert max(sizes) <= SLICE_BYTES


async def test_a_blob_that_was_cut_short_is_never_seen_and_is_swept(tmp_path, monkeypatch):
    async with opened(tmp_path) as store:
        transact, passed = store.database.transact, []

        async def fail_half_way(writes, **options):
            if len(passed) == 3:
                raise StoreError("the power failed")
            passed.append(await transact(writes, **options))

        monkeypatch.setattr(store.database, "transact", fail_half_way)
        with pytest.raises(StoreError):
            await store.journal.append(commit(ONE, blobs={BLOB: (1, DATA)}))
        assert await count(store, "blob_pieces") > 0
        assert (await store.journal.blob(1, BLOB), await store.journal.page(1, 0)) == (None, [])

    async with opened(tmp_path) as store:
        await store.sweeper.take_up_abandoned()
        sweeping = asyncio.create_task(store.sweeper.keep_sweeping())
        await until(lambda: count(store, "staged"), lambda left: left == 0)
        sweeping.cancel()
        assert await count(store, "blob_pieces") == 0


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE blob_pieces SET checksum = checksum / 2 WHERE number = 9",
        "DELETE FROM blob_pieces WHERE number = 9",
    ],
)
async def test_a_damaged_piece_is_never_served(store, damage):
    await store.journal.append(commit(ONE, blobs={BLOB: (1, DATA)}))
    await store.database.transact([(damage, [()])])
    with pytest.raises(Damaged):
        await store.journal.blob(1, BLOB)
    assert await store.journal.blob(1, BLOB, 0, 100) == (DATA[:100], len(DATA))


async def test_a_commit_waits_for_one_large_write_and_tenants_take_turns(store):
    writer, landed = Writer(store.database), []

    def write(name, *place):
        done = writer.write([("INSERT INTO tombstones VALUES ('t', ?)", [(name,)])], *place)
        done.add_done_callback(lambda _: landed.append(name))
        return done

    first, *_ = (write(f"a{number}", Lane.LARGE, "a") for number in range(10))
    await first
    write("b", Lane.LARGE, "b")
    write("small")
    await writer.flush()
    assert landed[:5] == ["a0", "a1", "small", "b", "a2"]
    assert len(landed) == 12
