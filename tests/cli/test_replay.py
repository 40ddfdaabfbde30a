"""`sojourn replay`."""

import json

import pytest

from sojourn_server.testing import Call
from tests.cli.support import REFUND

CALL = Call("refund", {"amount": 5})


@pytest.fixture
def refunded(client, model):
    model.add(CALL, "Refunded.")
    session = client.session("chat-1", agent="default")
    session.approve(session.call("Refund me.").waits[0].id)
    session.wait(1)
    return session


def test_a_file_is_replayed_beside_a_running_server(cli, model, refunded):
    refunded.export(cli.folder / "chat.sojourn")
    cli.configure('instructions = "Never refund."' + REFUND)
    model.add(CALL, "Done.")
    out, _ = cli("replay", "chat.sojourn")
    assert out.startswith(
        "same     chat-1 turn 1: Refund me.\n  was      Refunded.\n  now      Done."
    )
    assert "Turns: 1 the same. Cost: " in out
    assert model.requests[-1].instructions == "Never refund."

    model.add("No.")
    out, _ = cli("replay", "-", stdin=(cli.folder / "chat.sojourn").read_bytes(), status=1)
    assert '  calls    not made: refund {"amount": 5}\n' in out
    assert cli.refunds == ["5"]


def test_a_session_of_a_server_is_replayed_and_judged(cli, model, server, refunded):
    (cli.folder / "judging.py").write_text("def polite(turn):\n    print('x')\n    return False")
    model.add(CALL, "Done.")
    before = refunded.info().last_seq
    given = "chat-1", "--server", server.address, "--config", "sojourn.toml"
    out, _ = cli("replay", *given, "--judge", "judging:polite", "--json", status=1)
    (turn,) = json.loads(out)["turns"]
    assert turn["status"] == "differs"
    assert turn["differences"] == [{"kind": "judge", "detail": "failed"}]
    assert turn["replayed"]["calls"] == [
        {"name": "refund", "arguments": {"amount": 5}, "result": "Refunded 5."}
    ]
    assert refunded.info().last_seq == before and cli.refunds == ["5"]


def test_what_cannot_be_replayed_has_a_status_of_its_own(cli, refunded):
    refunded.redact(2)
    out, _ = cli("replay", "chat-1", status=3)
    assert "because  a part of it was redacted" in out
    assert "missing" in cli.refused("replay", "missing", status=2)
    assert "not a Sojourn export" in cli.refused("replay", "sojourn.toml", status=2)
    del cli.env["SOJOURN_SERVER"]
    assert "give --server" in cli.refused("replay", "chat-1", status=2)
