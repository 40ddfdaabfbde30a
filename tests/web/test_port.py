"""The port's life: opening it, TLS, reloads, draining and a crash."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import ssl
import subprocess
import sys

import aiohttp
import pytest
import trustme

from sojourn_server.errors import StartupError
from sojourn_server.testing import Gate, Reply, ScriptedModel, ScriptedServer
from tests.access.support import TWO_TENANTS, with_variables
from tests.harness import PATIENCE, ServerProcess, lasting_port, model_config, send, until
from tests.manual.pages import blocks
from tests.web.support import (
    AUTHORITY,
    FREE_PORT,
    Web,
    head,
    http_address,
    raw,
    refusal,
    status_of,
    updates_until,
    write_pems,
)


def test_a_server_without_the_port_loads_none_of_its_code(tmp_path):
    program = """if True:
        import sys
        from sojourn_server import Server
        with Server({"listen": "127.0.0.1:0"}) as server:
            assert server.http_address is None
            assert not {"aiohttp.web", "sojourn_server.transports.http"} & sys.modules.keys()
    """
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


def test_an_address_that_will_not_do_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        causes = {
            f"127.0.0.1:{taken.getsockname()[1]}": "cannot listen on .*in use",
            "0.0.0.0:0": "reachable from other machines",
            "8080": "http must be HOST:PORT",
            "http://127.0.0.1:8080": "http must be HOST:PORT",
        }
        for address, cause in causes.items():
            with pytest.raises(StartupError, match=cause), ScriptedServer(http=address):
                pass


async def connects(site, trusting=None, signed_by=None):
    context = trusting and ssl.create_default_context(cadata=trusting.cert_pem.bytes().decode())
    if signed_by:
        signed_by.issue_cert("client.invalid").configure_cert(context)
    try:
        await site.web(ssl=context).call("ListSessions")
    except aiohttp.ClientError:
        return False
    return True


async def test_the_port_has_the_same_tls_and_follows_a_reload(start, tmp_path):
    site, renewed = await start(tls=write_pems(tmp_path, AUTHORITY)), trustme.CA()
    assert await connects(site, AUTHORITY, AUTHORITY)
    assert not await connects(site)
    assert not await connects(site, AUTHORITY)
    assert not await connects(site, AUTHORITY, renewed)

    write_pems(tmp_path, renewed)
    await site.server.server.reload()
    assert await connects(site, renewed, renewed)
    assert not await connects(site, renewed, AUTHORITY)
    assert not await connects(site, renewed)


def test_a_client_cannot_resume_its_way_past_a_new_authority(tmp_path):
    """It runs on uvloop, and the test above on asyncio's own loop."""
    context = ssl.create_default_context(cadata=AUTHORITY.cert_pem.bytes().decode())
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    AUTHORITY.issue_cert("client.invalid").configure_cert(context)

    def visit(session=None):
        plain = socket.create_connection(server.http_address.split(":"), PATIENCE)
        with context.wrap_socket(plain, server_hostname="127.0.0.1", session=session) as secure:
            secure.sendall(head("ListSessions"))
            assert secure.recv(4096).startswith(b"HTTP/1.1 200")
            session = secure.session
            secure.unwrap()
            return session

    with ScriptedServer(http=FREE_PORT, tls=write_pems(tmp_path, AUTHORITY)) as server:
        session = visit()
        trustme.CA().cert_pem.write_to_path(tmp_path / "client_ca")
        server.server.reload_blocking()
        with pytest.raises((ssl.SSLError, ConnectionError)):
            visit(session)


async def test_a_handshake_that_ends_after_the_stop_is_not_served(tmp_path):
    context, tls = ssl.create_default_context(), write_pems(tmp_path, AUTHORITY)
    AUTHORITY.configure_trust(context)
    del tls["client_ca"]
    async with contextlib.AsyncExitStack() as stack:
        async with ScriptedServer(http=FREE_PORT, tls=tls) as server:
            reader, writer = await stack.enter_async_context(raw(server.http_address, b""))
            async with Web(server.http_address, ssl=context) as later:
                await later.call("ListSessions")
        with pytest.raises((ConnectionError, asyncio.IncompleteReadError)):
            await writer.start_tls(context, server_hostname="127.0.0.1")
            writer.write(head("ListSessions"))
            await status_of(reader)


async def test_a_reload_ends_a_revoked_tokens_stream_and_keeps_the_address(start):
    site = await start(tokens=TWO_TENANTS)
    async with site.web("acme").stream("WatchSessions") as stream:
        await anext(stream)
        rival = {"rival": {"token_env": "TOKEN_rival", **TWO_TENANTS["rival"]}}
        answer = await site.server.server.reload(tokens=rival, http="127.0.0.1:1")
        assert (await refusal(anext(stream))).reason == "TOKEN_REVOKED"
    # On PostgreSQL the tests give the node an `advertise` that its config lacks.
    assert set(answer.needs_restart) - {"advertise"} == {"http"}
    await site.web("rival").call("ListSessions")


async def test_a_draining_server_says_so_and_lets_a_watcher_see_the_reply(tmp_path):
    gate = Gate()
    with ScriptedModel([Reply([gate, "Done."])]) as model:
        config = f'http = "{FREE_PORT}"\nshutdown_grace = 60\n{model_config(model)}'
        with ServerProcess(tmp_path, config) as server:
            async with Web(http_address(server)) as web:
                assert (await web.http.get("/health")).status == 200
                await web.call("CreateSession", session_id="s")
                await web.call("Submit", session_id="s", command=send("Go."))
                async with web.stream("WatchSession", session_id="s", after_seq=0) as stream:
                    await updates_until(stream, "reply_started")
                    await model.request(0)
                    server.process.send_signal(signal.SIGTERM)
                    await until(lambda: web.http.get("/health"), lambda it: it.status == 503)
                    gate.open()
                    await updates_until(stream, "assistant_message")
                    ended = await refusal(updates_until(stream, "session_created"))
            assert ended.reason == "SHUTTING_DOWN"
            assert server.process.wait() == 0
            assert "Traceback" not in server.log


async def test_a_watcher_goes_on_from_its_cursor_after_a_kill_in_mid_reply(tmp_path):
    with ScriptedModel([Reply(["Cut ", Gate()]), "Whole."]) as model:
        address = f"127.0.0.1:{lasting_port()}"
        with ServerProcess(tmp_path, f'http = "{address}"\n{model_config(model)}') as server:
            async with Web(address) as web:
                await web.call("CreateSession", session_id="s")
                await web.call("Submit", session_id="s", command=send("Go."))
                async with web.stream("WatchSession", session_id="s", after_seq=0) as stream:
                    updates = await updates_until(stream, "reply_started")
                await model.request(0)
            server.kill()
            server.start()
            cursor = {"session_id": "s", "after_seq": max(each.event.seq for each in updates)}
            async with Web(address) as web, web.stream("WatchSession", **cursor) as stream:
                updates += await updates_until(stream, "turn_finished")
    events = [update.event for update in updates if update.HasField("event")]
    assert [event.seq for event in events] == list(range(1, len(events) + 1))
    assert [e.assistant_message.text for e in events if e.HasField("assistant_message")] == [
        "Whole."
    ]


def test_the_manuals_curl_commands_run_a_turn():
    (commands,) = blocks("docs/http.md", "sh")
    with ScriptedServer(["Hi."], http=FREE_PORT) as server:
        commands = commands.replace("127.0.0.1:8080", server.http_address)
        direct = os.environ | {"no_proxy": "*"}
        shown = subprocess.check_output(["sh", "-ec", commands], env=direct, text=True)
    turn, end = json.JSONDecoder().raw_decode(shown)
    assert turn["turn"]["result"]["text"] == "Hi."
    assert json.loads(shown[end:])["events"][-1]["turnFinished"]["result"]["text"] == "Hi."


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="this machine has no IPv6")
async def test_the_wildcard_of_ipv6_takes_ipv4_too(monkeypatch):
    tokens = with_variables(TWO_TENANTS, monkeypatch)
    async with ScriptedServer(http="[::]:0", tokens=tokens) as server:
        port = server.http_address.rpartition(":")[2]
        async with Web(f"127.0.0.1:{port}") as web:
            assert (await web.http.get("/health")).status == 200
