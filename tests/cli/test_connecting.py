import socket
import subprocess
import sys

from sojourn_server.testing import Gate, Reply
from tests.cli.support import Terminal, finish
from tests.harness import ServerProcess

TOKENS = """
    [tokens.acme]
    token_env = "ACME_TOKEN"
    tenant = "acme"
"""


def test_help_loads_neither_grpc_nor_the_server():
    command = [sys.executable, "-X", "importtime", "-m", "sojourn_server", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "sessions" in done.stdout
    for heavy in ("grpc", "protobuf", "prompt_toolkit", "asyncio", "msgspec"):
        assert heavy not in done.stderr


def test_reading_an_empty_folder_creates_no_store(cli):
    assert cli.json("sessions") == []
    assert not list(cli.folder.glob("*.db*"))


def test_commands_that_run_together_take_turns_at_the_store(cli):
    runs = [cli.start("run", word) for word in ("one", "two")]
    assert [finish(run)[0] for run in runs] == ["You said: one\n", "You said: two\n"]
    (cli.folder / "shop.py").unlink()  # Reading loads no tool.
    assert len(cli.json("sessions", "list")) == 2


def test_a_bare_command_reaches_whichever_server_holds_the_store(cli):
    with ServerProcess(cli.folder, cli.config):
        session_id = cli.json("run", "Hi.")["session_id"]
    with Terminal(cli, "--session", session_id) as terminal:
        cli("run", "--session", session_id, "From outside.")
        terminal.expect("You said: From outside.")


def test_a_private_server_leaves_the_cut_turns_of_other_sessions_alone(cli, model):
    model.add(Reply(hold=(gate := Gate())))
    with cli.start("run", "--session", "cut", "--agent", "default", "First.") as process:
        gate.reached.wait()
        process.kill()
    before = cli.json("sessions", "show", "cut")
    cli("run", "Second.")
    assert cli.json("sessions", "show", "cut") == before
    out, err = cli("chat", "--session", "cut")
    assert out == "You said: First.\n"
    assert "> First." in err


def test_a_config_with_tokens_works_without_one_and_honours_one_that_is_given(cli):
    cli.configure(TOKENS)
    session_id = cli.json("run", "Hi.")["session_id"]
    cli.env |= {"ACME_TOKEN": "secret", "SOJOURN_TOKEN": "secret"}
    assert "You said: Hi." in cli("sessions", "show", session_id)[0]
    assert "scope admin" in cli.refused("sessions", "list")
    assert "valid token" in cli.refused("sessions", "list", "--token", "wrong")


def test_an_unreachable_server_gives_one_line(cli):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        (line,) = cli.refused("sessions", "list", "--server", address).splitlines()
    assert f"cannot reach a Sojourn server at {address}" in line


def test_tls_to_a_plain_server_fails_without_log_noise(cli, server):
    assert len(cli.refused("sessions", "list", "--tls").splitlines()) == 1


def test_a_bad_config_is_named(cli):
    cli.configure("colour = 1")
    for command in (["serve"], ["run", "Hi."]):
        assert "unknown key `colour`" in cli.refused(*command)
