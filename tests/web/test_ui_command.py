"""`sojourn ui`, with and without a server that holds the store."""

import contextlib
import signal
import socket

import pytest

from sojourn_server.testing import ScriptedModel
from tests.cli.support import Cli, Reader, finish
from tests.harness import Client, ServerProcess, send, until
from tests.web.support import Web, refusal, updates_until

TOKEN = "a-secret-of-the-config-0123456789"
WITH_TOKEN = '[tokens.desk]\ntoken_env = "DESK_TOKEN"\nscopes = ["chat"]'


@pytest.fixture
def cli(tmp_path):
    with ScriptedModel(lambda request: "Hello.") as model:
        cli = Cli(tmp_path, model)
        cli.env |= {"DESK_TOKEN": TOKEN, "BROWSER": "true"}
        yield cli


@contextlib.contextmanager
def inspector(cli, *args, last_line="\n", how=signal.SIGTERM):
    """Gives the port's address, and the last word that the command prints."""
    process = cli.start("ui", *args)
    try:
        out = Reader(process.stdout.fileno())
        out.expect(last_line)
        while not out.seen.endswith(b"\n"):
            out.expect("\n")
        words = out.seen.decode().split()
        yield words[4].removeprefix("http://").rstrip("/"), words[-1]
    finally:
        process.send_signal(how)
        finish(process)


async def test_with_no_server_it_runs_one_and_opens_a_browser(cli):
    (browser := cli.folder / "browser").write_text('#!/bin/sh\necho "$@" > opened\n')
    browser.chmod(0o700)
    cli.env["BROWSER"] = str(browser)
    with inspector(cli, how=signal.SIGINT) as (address, _):
        opened = cli.folder / "opened"
        url = await until(lambda: opened.exists() and opened.read_text())
        assert url == f"http://{address}/\n" and address.startswith("127.0.0.1:")
        async with Web(address) as web:
            assert "<title>Sojourn" in await (await web.http.get("/")).text()
            assert (await web.run("Hi.")).turn.result.text == "Hello."
            for foreign in {"Origin": "https://other.example"}, {"Host": "other.example"}:
                assert (await web.post("ListSessions", headers=foreign)).status == 403


async def test_a_server_of_its_own_keeps_the_configs_tokens(cli):
    cli.configure(WITH_TOKEN)
    with inspector(cli, last_line="Sign in") as (address, own):
        async with Web(address) as nobody, Web(address, TOKEN) as desk, Web(address, own) as owner:
            assert (await refusal(nobody.run("Hi."))).reason == "UNAUTHENTICATED"
            await desk.run("Hi.")
            assert (await refusal(desk.call("ListSessions"))).reason == "MISSING_SCOPE"
            assert len((await owner.call("ListSessions")).sessions) == 1


async def test_a_server_of_its_own_keeps_the_configs_quotas(cli):
    cli.configure(f"{WITH_TOKEN}\n[tenants.default]\ntokens_per_period = 1")
    with inspector(cli, last_line="Sign in") as (address, _):
        async with Web(address, TOKEN) as desk:
            await desk.run("Hi.")
            assert (await refusal(desk.run("Hi."))).reason == "TOKEN_QUOTA"


async def test_it_shows_a_running_server_that_has_no_http_port_and_lends_no_token(cli):
    cli.configure(WITH_TOKEN)
    with ServerProcess(cli.folder, cli.config, {"DESK_TOKEN": TOKEN}) as server:
        named = ("--server", server.address) if server.stand_ins else ()
        with inspector(cli, "--token", TOKEN, *named) as (address, _):
            async with Web(address) as nobody, Web(address, TOKEN) as desk:
                assert (await refusal(nobody.run("Hi."))).reason == "UNAUTHENTICATED"
                await desk.call("CreateSession", session_id="s")
                async with desk.stream("WatchSession", session_id="s", after_seq=0) as updates:
                    async with Client(server.address, TOKEN) as other:
                        await other.submit(send("Hi."))
                    await updates_until(updates, "turn_finished")
                    server.kill()
                    lost = await refusal(updates_until(updates, "turn_queued"))
                assert lost.code == "unavailable"


def test_what_cannot_work_is_refused_at_once(cli):
    (pem := cli.folder / "client.pem").touch()
    lent = cli.refused("ui", "--tls-certificate", pem, "--tls-key", pem, status=2)
    assert "would admit everyone" in lent
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        assert f"cannot reach {address}" in cli.refused("ui", "--server", address)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in cli.refused("ui", "--port", str(taken.getsockname()[1]))
