"""The rows that are derived for listings and feedback: verified, mended, expired and erased."""

import pytest

from sojourn import v1 as pb
from tests.harness import command
from tests.operations.support import flaws, ids, rows, running, sql
from tests.operations.test_retention import next_ms, retentions  # noqa: F401

TABLES = "cards", "feedback"


async def remark(client):
    await client.submit(command(annotate={"values": {"title": "A zebra's stripes"}}))
    await client.submit(command(feedback={"turn": 1, "rating": pb.RATING_BAD, "comment": "Okapi"}))


@pytest.mark.parametrize(
    ("harm", "problem"),
    [
        ("UPDATE sessions SET agent = 'other'", "wrong agent"),
        ("UPDATE sessions SET agent = NULL", "wrong agent"),
        ("UPDATE sessions SET activity_ms = 1", "wrong activity_ms"),
        ("DELETE FROM cards", "card"),
        ("UPDATE cards SET body = x'ff'", "card"),
        ("UPDATE feedback SET rating = 1", "feedback"),
        ("DELETE FROM feedback", "feedback"),
        ("INSERT INTO cards VALUES (7, x'', 0)", "no session's key"),
    ],
)
async def test_verify_finds_and_mends_a_wrong_row(model, tmp_path, harm, problem):
    async with running(model, store := tmp_path / "db") as client:
        await client.run("hello", owner="ann")
        await remark(client)
        await client.ForkSession(session_id="s", new_session_id="fork")
        await client.run("hello", "given")
        await client.submit(command(set_owner={"owner": "ann"}), "given")
    assert await flaws(store) == []
    before = rows(store, "sessions", *TABLES)
    sql(store, harm)
    found = await flaws(store, rebuild=True)
    assert found and all(problem in flaw.problem for flaw in found)
    assert rows(store, "sessions", *TABLES) == before


async def test_a_damaged_card_gives_way_to_the_journal(model, tmp_path):
    async with running(model, store := tmp_path / "db") as client:
        await client.run("hello", owner="ann")
        await remark(client)
    async with running(model, store) as client:
        before = await client.ListSessions(owner="ann")
    sql(store, "UPDATE cards SET body = x'ff'")
    async with running(model, store) as client:
        assert await client.ListSessions(owner="ann") == before


async def test_remarks_do_not_put_off_expiry_and_go_with_the_session(model, tmp_path, retentions):  # noqa: F811
    async with running(model, store := tmp_path / "db", retention="30d") as client:
        await client.run("hello", owner="ann")
        cut_off = await next_ms()
        await remark(client)
        assert await retentions[0].expire(cut_off) == 1
        assert await ids(client) == set()
    assert not any(rows(store, *TABLES).values())
    assert b"zebra" not in store.read_bytes() and b"Okapi" not in store.read_bytes()
