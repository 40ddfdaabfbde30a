"""A PostgreSQL store of format 1 is migrated. Collected only where SOJOURN_TEST_POSTGRES is set."""

import contextlib
import sqlite3

from sojourn_server.store import schema
from sojourn_server.store.maintenance.postgres import without_servers
from sojourn_server.store.postgres import Postgres
from tests import postgres
from tests.compatibility.reading import read_store, within
from tests.compatibility.test_conversion import assert_converted, format_1, open_despite_crashes
from tests.compatibility.test_fixtures import assert_takes_a_message, expected_of
from tests.compatibility.write_fixture import FIXTURES, serving
from tests.operations.support import flaws

VERSION = "SELECT version FROM sojourn"
TABLES = "SELECT name FROM sqlite_master WHERE type = 'table'"


async def load_format_1(url, file, monkeypatch):
    with (
        monkeypatch.context() as first_release,
        contextlib.closing(sqlite3.connect(file)) as source,
    ):
        first_release.setattr(schema, "MIGRATIONS", schema.MIGRATIONS[:1])
        source.execute("UPDATE notices SET position = 0")
        async with without_servers(url) as target:
            for (table,) in source.execute(TABLES).fetchall():
                rows = source.execute(f"SELECT * FROM {table}").fetchall()
                await target.copy_records_to_table(table, records=rows)


async def test_a_store_of_format_1_is_migrated_and_goes_on(tmp_path, monkeypatch):
    expected = expected_of(FIXTURES / "format-1")["store"]
    with postgres.schema() as url:
        await load_format_1(url, format_1(tmp_path), monkeypatch)
        assert await flaws(url) == []
        assert postgres.sql(url, VERSION) == [(1,)]

        store = await open_despite_crashes(url, Postgres, monkeypatch)
        await assert_converted(store)
        await store.close()

        async with serving(url) as (client, _):
            assert postgres.sql(url, VERSION) == [(len(schema.MIGRATIONS),)]
            assert within(await read_store(client), expected) == expected
            for session_id in expected["listing"]:
                await assert_takes_a_message(client, session_id)
        assert await flaws(url) == []
