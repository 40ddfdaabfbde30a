import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import trustme

from sojourn_server.testing import Gate, Reply
from tests.cli.support import Terminal, finish
from tests.harness import ServerProcess

TOKENS = """
    [tokens.acme]
    token_env = "ACME_TOKEN"
    tenant = "acme"
    [tls]
    certificate = "elsewhere.pem"
    key = "elsewhere.key"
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
    (cli.folder / "cli_shop.py").unlink()  # Reading loads no tool.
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


def test_an_erasure_does_not_guess_between_tenants(cli):
    cli.configure("".join(f'[tokens.{n}]\ntoken_env = "T{n}"\ntenant = "{n}"\n' for n in "AB"))
    cli("run", "Hi.", "--owner", "ada", "--tenant", "B")
    assert "--tenant" in cli.refused("erase", "--owner", "ada", "--yes", status=2)
    erased = [cli.json("erase", "--owner", "ada", "--yes", "--tenant", name) for name in "AB"]
    assert [len(each.get("session_ids", [])) for each in erased] == [0, 1]


def test_an_unreachable_server_gives_one_line(cli):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        (line,) = cli.refused("sessions", "list", "--server", address).splitlines()
    assert f"cannot reach a Sojourn server at {address}" in line


def test_mutual_tls_connects_and_a_failed_handshake_makes_no_log_noise(cli):
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    pems = {
        "ca": authority.cert_pem,
        "certificate": issued.cert_chain_pems[0],
        "key": issued.private_key_pem,
    }
    for name, pem in pems.items():
        pem.write_to_path(cli.folder / name)
    ca, certificate, key = (pem.bytes() for pem in pems.values())
    listing = {"ListSessions": grpc.unary_unary_rpc_method_handler(lambda *_: b"")}
    service = grpc.method_handlers_generic_handler("sojourn.v1.SessionService", listing)
    server = grpc.server(ThreadPoolExecutor(1), [service])
    credentials = grpc.ssl_server_credentials([(key, certificate)], ca, require_client_auth=True)
    cli.env["SOJOURN_SERVER"] = f"127.0.0.1:{server.add_secure_port('127.0.0.1:0', credentials)}"
    server.start()
    try:
        assert cli.json("sessions", *(f"--tls-{name}={name}" for name in pems)) == []
        assert len(cli.refused("sessions", "--tls").splitlines()) == 1
    finally:
        server.stop(None).wait()


def test_a_bad_config_is_named(cli):
    cli.configure("colour = 1")
    for command in (["serve"], ["run", "Hi."]):
        assert "unknown key `colour`" in cli.refused(*command)
