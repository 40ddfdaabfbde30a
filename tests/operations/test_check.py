"""`sojourn check`."""

import json
import sys

import trustme

from sojourn_server.cli import trials
from sojourn_server.config import load
from sojourn_server.testing import Reply, ScriptedServer
from tests.cli.support import REFUND
from tests.harness import ServerProcess
from tests.operations.support import SECRET
from tests.workers.support import with_workers, working

MCP = f"""
    [mcp.files]
    command = {json.dumps([sys.executable, "-m", "tests.tools.sdk_server"])}
    cwd = {json.dumps(__file__.rsplit("/", 3)[0])}
"""
ACCESS = """
    [tokens.backend]
    token_env = "CHECK_TOKEN"
    [tls]
    certificate = "server.pem"
    key = "server.pem"
"""


def verdicts(out):
    lines = (line.split(maxsplit=1) for line in out.splitlines())
    return {rest.partition(": ")[0]: (word, rest.partition(": ")[2]) for word, rest in lines}


def test_a_sound_config_passes_line_by_line_and_no_store_is_made(cli):
    cli.configure(REFUND.replace('["refund"]', '["refund", "files"]') + MCP + ACCESS)
    cli.env["CHECK_TOKEN"] = SECRET
    pem = trustme.CA().issue_cert("localhost").private_key_and_cert_chain_pem
    pem.write_to_path(cli.folder / "server.pem")

    out, _ = cli("check")
    found = verdicts(out)
    subjects = "config, store, listen, tokens, tls, code, mcp files, model scripted:model"
    assert ", ".join(found) == subjects
    assert found["mcp files"] == ("ok", "tools: 8")
    assert len(cli.model.requests) == 1
    assert SECRET not in out
    assert not list(cli.folder.glob("sojourn.db*"))


def test_a_pattern_that_matches_nothing_and_a_bad_skill_fail(cli):
    (cli.folder / "bad").mkdir()
    (cli.folder / "bad/SKILL.md").write_text("No front matter")
    cli.configure(f'skills = ["bad"]\n{MCP}\nexclude = ["files_die", "hnag"]')

    found = verdicts(cli("check", status=1)[0])
    problem = "exclude has 'hnag', which matches no tool (the nearest is 'hang')"
    assert found["mcp files"] == ("FAILED", f"tools: 7; {problem}")
    assert found["skills of default"][0] == "FAILED"
    assert "SKILL.md is left out: it must begin with" in found["skills of default"][1]


def test_every_failure_is_named_in_one_run(cli):
    broken = """
        tools = ["files"]
        [mcp.files]
        command = ["./absent"]
        [jwt]
        issuer = "them"
        audience = "us"
        jwks = "absent.json"
    """
    cli.configure(broken + ACCESS)
    cli.model.add(Reply(status=401, error="bad\x1b[2J\nkey"))

    out, _ = cli("check", "--store", "nowhere/sojourn.db", status=1)
    failed = {name: why for name, (word, why) in verdicts(out).items() if word == "FAILED"}
    assert ", ".join(failed) == "store, tokens, jwt, tls, mcp files, model scripted:model"
    assert "CHECK_TOKEN is not set" in failed["tokens"]
    assert "\x1b" not in out


def test_a_bad_import_and_an_open_port_fail_beside_a_running_server(cli):
    with ServerProcess(cli.folder, cli.config):
        cli.configure(REFUND.replace("cli_shop", "absent"))
        cli.env["SOJOURN_LISTEN"] = "0.0.0.0:0"
        found = verdicts(cli("check", status=1)[0])

    assert found["store"][0] == "ok"
    assert "no tokens are configured" in found["listen"][1]
    assert "cannot import 'absent:refund'" in found["code"][1]


def test_a_config_that_does_not_load_is_the_one_line(cli):
    cli.configure("modle = 1")
    (line,) = cli("check", status=1)[0].splitlines()
    assert line.startswith("FAILED  config: ") and "unknown key `modle`" in line


async def test_workers_are_shown_as_last_offered_and_a_name_that_is_now_taken_fails(tmp_path):
    def pay(amount: int) -> str:
        return "Paid."

    async def tried(**more):
        results = trials.check(load(with_workers() | more, store=store, model="demo:demo"))
        return {result.subject: result[1:] async for result in results}["workers shop"]

    store = str(tmp_path / "db")
    assert await tried() == (True, "no worker has connected yet, and turns will wait for one")
    server = ScriptedServer([], store=store, **with_workers())
    async with server, working(server.address, pay):
        assert await tried() == (True, "tools: 1, as last offered")
    passed, detail = await tried(tools={"pay": {"python": pay}})
    assert not passed and "'pay' has the name of another tool" in detail
