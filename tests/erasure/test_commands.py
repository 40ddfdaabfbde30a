"""The terminal and the SDK."""

import contextlib

import pytest

import sojourn
from sojourn_server.testing import ScriptedModel, ScriptedServer
from tests.cli.support import Cli, Terminal
from tests.erasure.support import MARK


@pytest.fixture
def server():
    with ScriptedServer(lambda request: f"You said {request.text}") as scripted:
        with sojourn.Client(scripted.address) as client:
            client.session("hers", owner="ada", metadata={"team": "red"}).call(f"It is {MARK}")
            client.session("his", owner="bob", metadata={"team": "blue"}).call("Hello")
        yield scripted


@pytest.fixture
def cli(tmp_path, server):
    with ScriptedModel() as unused:
        (cli := Cli(tmp_path, unused)).env["SOJOURN_SERVER"] = server.address
        yield cli


def test_the_sdk_erases_and_redacts(server):
    with sojourn.Client(server.address) as client:
        (done,) = (session := client.session("hers")).redact(2).redactions
        assert list(done.redacted.quoting_seqs) == [5, 6]
        session.redact(5)
        assert MARK not in session.transcript().markdown()
        for wrong in ({}, {"owner": ""}, {"owner": "ada", "metadata": {"team": "red"}}):
            with pytest.raises(sojourn.SojournError, match="owner"):
                client.erase(**wrong)
        assert client.erase(metadata={"team": "red"}).session_ids == ["hers"]
        assert [each.id for each in client.list_sessions()] == ["his"]


def test_the_command_erases_only_when_it_is_told_to(cli):
    assert "--yes" in cli.refused("erase", "--owner", "ada", status=2)
    assert "--owner" in cli.refused("erase", "--yes", status=2)
    assert "one --owner" in cli.refused("erase", "--owner", "a", "--owner", "b", "--yes", status=2)
    would = cli("erase", "--owner", "ada", "--dry-run")[0]
    assert would == "Would erase 1 session and 0 memories.\n  hers\n"
    assert cli.json("erase", "--metadata", "team=red", "--yes")["session_ids"] == ["hers"]
    assert cli("erase", "--owner", "ada", "--yes")[0] == "Erased 0 sessions and 0 memories.\n"


@pytest.mark.parametrize(("typed", "left"), [("y", ["his"]), ("", ["his", "hers"])])
def test_at_a_terminal_it_asks_first(cli, typed, left):
    with contextlib.ExitStack() as stack:
        stack.push(terminal := Terminal(cli, "--owner", "ada", command=("erase",)))
        terminal.expect("Erase 1 session and 0 memories for good? [y/N]")
        terminal.type(f"{typed}\n")
        terminal.expect("Erased 1 session" if typed else "Aborted")
    assert [session["id"] for session in cli.json("sessions", "list")] == left


def test_the_command_says_what_a_redaction_left(cli):
    said = cli("sessions", "redact", "hers", "2")[0]
    assert said == "hers\n  Redacted events: 2\n  Events that repeat some of it: 5, 6\n"
    assert "position 2 was redacted" in cli("sessions", "tail", "hers", "--no-follow")[0]
