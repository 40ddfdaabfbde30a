"""The rows by which sessions are found: verified, mended and erased. Damage is named."""

import pytest

from tests.access.test_finding import pages
from tests.operations.support import flaws, rows, running, sql


@pytest.mark.parametrize(
    ("harm", "problem"),
    [
        ("UPDATE sessions SET created_ms = NULL", "wrong created_ms"),
        ("UPDATE sessions SET activity_ms = 1", "wrong activity_ms"),
        ("UPDATE failures SET reason = 1", "failures"),
        ("DELETE FROM failures", "failures"),
        ("INSERT INTO failures VALUES (7, 1, 'default', 0, 0)", "no session's key"),
    ],
)
async def test_verify_finds_and_mends_a_wrong_row(model, tmp_path, harm, problem):
    async with running(model, store := tmp_path / "db") as client:
        await client.run("fail")
        await client.ForkSession(session_id="s", new_session_id="fork")
        await client.run("fail", "fork")
    assert await flaws(store) == []
    before = rows(store, "sessions", "failures")
    sql(store, harm)
    found = await flaws(store, rebuild=True)
    assert found and all(problem in flaw.problem for flaw in found)
    assert rows(store, "sessions", "failures") == before


async def test_failures_go_with_their_session(model, tmp_path):
    async with running(model, store := tmp_path / "db") as client:
        for name in ("deleted", "erased"):
            await client.run("fail", name, owner=name)
        assert len(rows(store, "failures")["failures"]) == 2
        await client.DeleteSession(session_id="deleted")
        await client.Erase(owner="erased")
    assert rows(store, "failures") == {"failures": set()}


@pytest.mark.parametrize(
    "harm",
    [
        "UPDATE events SET body = x'ff' WHERE seq = 2 AND session = {key}",
        "DELETE FROM events WHERE session = {key}",
        "DELETE FROM blob_refs WHERE session = {key}",
    ],
)
async def test_a_search_names_a_damaged_session_and_goes_on(model, tmp_path, harm):
    message = {"text": "read", "attachments": [{"name": "notes.txt", "data": b"a needle"}]}
    async with running(model, store := tmp_path / "db") as client:
        for name in ("old", "damaged", "new"):
            await client.RunTurn(session_id=name, agent={}, input=message)
    sql(store, harm.format(key="(SELECT key FROM sessions WHERE id = 'damaged')"))
    async with running(model, store) as client:
        (page,) = await pages(client, "needle")
    assert [match.session.id for match in page.matches] == ["new", "old"]
    assert page.damaged_session_ids == ["damaged"]
