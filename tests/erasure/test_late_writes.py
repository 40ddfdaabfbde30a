"""A model call that is recorded after an erasure brings back neither the owner nor the session."""

import pytest

from sojourn_server.testing import Gate, Reply
from tests.erasure.support import MARK, running, stored
from tests.harness import send, until
from tests.ledger.support import total, totals

ERASURES = {"owner": {"owner": MARK}, "label": {"label": {"key": "user", "value": MARK}}}


@pytest.mark.parametrize("order", ["erased", "deleted and then erased"])
@pytest.mark.parametrize("by", ERASURES)
async def test_a_shared_probe_that_outlives_its_session_names_nobody(tmp_path, by, order):
    gate, answered = Gate(), []

    def script(request):
        if b"POISON" in request.raw:
            return Reply(status=400, error="no")
        # The probe of the tools goes on with more requests once its first has been refused.
        answered.append(request)
        if "keep" in request.tools:
            return Reply(status=400, error="no", hold=gate)
        return Reply("OK", usage=(10, 1))

    async with running(tmp_path, script) as client:
        await client.CreateSession(session_id=f"of-{MARK}", owner=MARK, metadata={"user": MARK})
        await client.submit(send("POISON"), f"of-{MARK}")
        await until(lambda: any("keep" in request.tools for request in answered))
        if order == "erased":
            await client.Erase(**ERASURES[by])
        else:
            await client.DeleteSession(session_id=f"of-{MARK}")
        before = (await total(client)).calls
        gate.open()
        await until(lambda: total(client), lambda row: row.calls > before)
        if order != "erased":
            assert [*await totals(client, "owner")] == [MARK]
            await client.Erase(**ERASURES[by])
    assert MARK.encode() not in stored(tmp_path)
