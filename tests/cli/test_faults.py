"""A bug in the core, as users of the command line and the SDK meet it."""

import pytest

import sojourn
from sojourn_server.core.turn import progress
from tests.cli.support import Terminal
from tests.faults.support import logged, plant


@pytest.fixture(autouse=True)
def _first_turns_meet_a_bug(monkeypatch):
    plant(monkeypatch, progress, "advance_turn", lambda draft: draft.state.turn.number == 1, 100)


def test_the_sdk_raises_and_the_next_call_works(client, caplog):
    session = client.session()
    with pytest.raises(sojourn.TurnFailedError, match="see its log") as raised:
        session.call("one")
    assert raised.value.reason == "INTERNAL" and logged(caplog) == 1
    assert session.call("two").text.endswith("two")


def test_run_fails_in_words_and_the_session_goes_on(cli, client):
    assert "see its log" in cli.refused("run", "one")
    (state,) = client.list_sessions()
    assert cli("run", "--session", state.id, "two")[0].endswith("two\n")


def test_the_chat_says_so_and_goes_on(cli, server, model):
    model.add("Here I am.\n")
    with Terminal(cli) as terminal:
        terminal.type("one\r")
        terminal.expect("see its log")
        terminal.type("two\r")
        terminal.expect("Here I am.")
        terminal.quit()
