"""A PostgreSQL store of format 1 is migrated. Collected only where SOJOURN_TEST_POSTGRES is set."""

from sojourn_server.config import load
from sojourn_server.store import schema
from sojourn_server.store.maintenance.copy import copy
from tests import postgres
from tests.compatibility.reading import read_store, within
from tests.compatibility.test_fixtures import assert_takes_a_message, expected_of, unzipped
from tests.compatibility.write_fixture import FIXTURES, serving
from tests.operations.support import flaws, no_bar

VERSION = "SELECT version FROM sojourn"


async def test_a_store_of_format_1_is_migrated_and_goes_on(tmp_path, monkeypatch):
    folder = FIXTURES / "format-1"
    (file := tmp_path / "sojourn.db").write_bytes(unzipped(folder / "store.sqlite.gz"))
    expected = expected_of(folder)["store"]
    with postgres.schema() as url:
        with monkeypatch.context() as first_release:
            first_release.setattr(schema, "MIGRATIONS", schema.MIGRATIONS[:1])
            await copy(load({}, store=str(file)), url, no_bar)
        assert postgres.sql(url, VERSION) == [(1,)]

        async with serving(url) as (client, _):
            assert postgres.sql(url, VERSION) == [(len(schema.MIGRATIONS),)]
            assert within(await read_store(client), expected) == expected
            for session_id in expected["listing"]:
                await assert_takes_a_message(client, session_id)
        assert await flaws(url) == []
