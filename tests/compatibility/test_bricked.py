"""A session that the first release left unable to work comes back.

That release wrote the files in bricked/. It accepted a loop with `every = {nanos: 1500000000}`,
and raised whenever the loop's turn ended. After a restart a message, "hi", was left in the queue.
"""

from pathlib import Path

import pytest

from sojourn import v1 as pb
from tests.compatibility.test_fixtures import unzipped
from tests.operations.support import flaws

FOLDER = Path(__file__).parent / "bricked"


async def assert_comes_back(client):
    assert (await client.run("Still there?")).turn.result.text.endswith("Still there?")
    turns = (await client.ListTurns(session_id="s")).turns
    assert [turn.input.text for turn in turns[:3]] == ["Hello.", "Check.", "hi"]
    assert turns[2].status == pb.TURN_STATUS_COMPLETED
    await client.until(lambda session: not session.loops and not session.active_turn)


@pytest.mark.parametrize("recover", [True, False])
async def test_its_database_opens_and_it_takes_a_message(serve, tmp_path, recover):
    (store := tmp_path / "sojourn.db").write_bytes(unzipped(FOLDER / "store.sqlite.gz"))
    client, _ = await serve(store=str(store), recover=recover)
    await assert_comes_back(client)
    assert await flaws(store) == []


async def test_its_export_imports_and_takes_a_message(serve):
    client, _ = await serve()
    request = pb.ImportSessionRequest(data=unzipped(FOLDER / "s.sojourn.gz"))
    await client.stub.ImportSession([request])
    await assert_comes_back(client)
