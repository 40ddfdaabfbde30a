"""A limit that is declared once binds a command and an import alike."""

import pytest

from sojourn import v1 as pb
from sojourn_server.core import bounds
from sojourn_server.core.loops.commands import MAX_KEPT_SIGNALS, MAX_LOOPS
from sojourn_server.errors import invalid
from tests.conversation.support import refused
from tests.harness import command, refusal
from tests.history.support import file_of, import_

YEARLY = {
    "input": {"text": "Again"},
    "cron": {"expression": "0 0 1 7 *"},
    "limits": {"unlimited": True},
    "signal_key": "go",
}
START, SIGNAL = {"start_loop": {"spec": YEARLY}}, {"signal": {"key": "go"}}
# Each case has the commands that reach a limit, one that passes it, and the event of that one.
CASES = {
    "a label": (
        [{"anchor": {"label": "x" * 256}}],
        {"anchor": {"label": "x" * 257}},
        {"anchor_set": {"label": "x" * 257}},
    ),
    "loops": ([START] * MAX_LOOPS, START, {"loop_started": {"loop": 65, "spec": YEARLY}}),
    "signals": (
        [START, {"pause_loop": {"loop": 1}}, *[SIGNAL] * MAX_KEPT_SIGNALS],
        SIGNAL,
        {"loop_signalled": {"loop": 1, "signal": {"key": "go"}}},
    ),
}


async def assert_binds_both(client, within, beyond, event):
    await client.CreateSession(session_id="s")
    for each in within:
        await client.submit(command(**each))
    said = (await refusal(client.submit(command(**beyond)))).details()
    events = await client.events()
    await import_(client, file_of(events), "within")
    forged = file_of([*events, pb.Event(**event)])
    assert said in (await refusal(import_(client, forged, "beyond"))).details()
    assert (await refused(client.session("beyond")))[1] == "SESSION_NOT_FOUND"


@pytest.mark.parametrize("case", CASES)
async def test_a_limit_binds_both(serve, case):
    await assert_binds_both((await serve())[0], *CASES[case])


async def test_a_new_limit_needs_only_its_declaration(serve, monkeypatch):
    monkeypatch.setattr(bounds, "BOUNDS", dict(bounds.BOUNDS))

    @bounds.bound
    def session_paused(state, body):
        raise invalid("pause", "is over the limit")

    await assert_binds_both((await serve())[0], [], {"pause": {}}, {"session_paused": {}})
