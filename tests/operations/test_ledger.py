"""`store verify` holds the ledger's totals by day against its records."""

import pytest

from tests.ledger.test_totals import CALLS, opened, save
from tests.operations.support import flaws, rows, sql

TOTALS = "ledger_days", "ledger_owner_days"


@pytest.fixture
async def store(tmp_path):
    async with opened(path := tmp_path / "sojourn.db") as store:
        await save(store, CALLS)
    return path


@pytest.mark.parametrize("table", TOTALS)
@pytest.mark.parametrize(
    "change",
    [
        "UPDATE {} SET cost_nanos = cost_nanos + 1 WHERE tenant = 'acme'",
        "UPDATE {} SET agent = 'another' WHERE tenant = 'acme' AND agent = 'x'",
        "DELETE FROM {} WHERE tenant = 'acme' AND day = 20001",
    ],
    ids=["sum", "key", "lost"],
)
async def test_wrong_totals_are_found_and_made_again(store, table, change):
    before = rows(store, *TOTALS)
    sql(store, change.format(table))
    (flaw,) = await flaws(store, rebuild=True)
    assert flaw.place == table and "'acme'" in flaw.problem
    assert rows(store, *TOTALS) == before and not await flaws(store)


async def test_lost_records_are_counted(store):
    sql(store, "DELETE FROM ledger WHERE id <= 3")
    assert "lost" in (await flaws(store))[0].problem


async def test_an_erasure_leaves_the_totals_right(store):
    async with opened(store) as opened_store:
        await opened_store.ledger.forget_owner("acme", "Zoë")
    assert not await flaws(store)
