"""A redaction also reaches what a rewind has copied."""

import pytest

import sojourn
from sojourn_server.testing import Call, ScriptedServer
from tests.erasure.support import MARK

CONFIG = {"tools": {"fetch": {"python": lambda: MARK}}, "agents": {"default": {"tools": ["fetch"]}}}


def positions(session, kind):
    return [event.seq for event in session.events() if event.HasField(kind)]


def is_gone(session):
    return not any(MARK.encode() in event.SerializeToString() for event in session.events())


@pytest.mark.parametrize("which", [0, 1, 2])
def test_a_message_goes_from_each_of_its_regenerations(which):
    with ScriptedServer(lambda _: "Noted.") as server, sojourn.Client(server.address) as client:
        (session := client.session()).call(MARK)
        session.regenerate()
        session.regenerate()
        session.redact(positions(session, "turn_queued")[which])
        assert is_gone(session)
        with pytest.raises(sojourn.FailedPreconditionError, match="no message"):
            session.regenerate()


def test_a_result_goes_from_every_notice_and_its_call_is_still_told():
    script = [Call("fetch"), *["Noted."] * 4]
    with ScriptedServer(script, CONFIG) as server, sojourn.Client(server.address) as client:
        (session := client.session()).call("Go.")
        session.regenerate()
        session.regenerate()
        session.redact(positions(session, "tool_finished")[0])
        session.regenerate()
        assert is_gone(session)
        told = server.model.requests[-1].messages[0].text
    assert "- fetch" in told
    assert MARK not in told
