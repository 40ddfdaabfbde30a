"""Calls to MCP servers over both transports and both eras of the protocol, and their failures."""

import asyncio
import contextlib
import json
import logging
import os
import signal

import httpx
import pytest

from sojourn_server.tools.mcp import connection
from tests.harness import until
from tests.tools.support import (
    FAILED,
    RAW_SERVER,
    SDK_SERVER,
    SUCCEEDED,
    UNKNOWN,
    HttpServer,
    call,
    connected,
    is_gone,
)

both_eras = pytest.mark.parametrize("protocol", ["auto", "legacy"])


def http_server():
    return HttpServer(lambda port: [*SDK_SERVER, str(port)])


@contextlib.asynccontextmanager
async def reachable(transport):
    if transport == "stdio":
        yield {"command": SDK_SERVER}
    else:
        async with http_server() as server:
            yield {"url": server.url}


async def about(tool):
    result = await call(tool)
    assert result.outcome == SUCCEEDED, result.content
    return json.loads(result.content)


def logged(log, word):
    return until(lambda: log.exists() and word in log.read_text())


@both_eras
@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_a_server_from_list_to_cancel(transport, protocol, tmp_path):
    async with reachable(transport) as where, connected(s={**where, "protocol": protocol}) as box:
        tools = box.tools
        assert " ".join(tools) == "s_about s_big s_die s_echo s_fail s_grow s_hang s_refuse"
        assert [name for name, tool in tools.items() if not tool.review] == ["s_echo"]
        assert (await about(tools["s_about"]))["meta"]["sojourn/idempotencyKey"] == "key-1"

        sent = [{"n": 2**70 + n, "none": None, "text": "\u2028\0é"} for n in range(50)]
        echoes = await asyncio.gather(*(call(tools["s_echo"], **each) for each in sent))
        assert [json.loads(echo.content) for echo in echoes] == sent
        assert (await call(tools["s_big"], size=3_000_000)).content == "x" * 3_000_000

        assert (await call(tools["s_fail"])).outcome == FAILED
        for code in (-32602, -32603):
            refused = await call(tools["s_refuse"], code=code)
            assert refused.content == f"MCP error {code}: no such order"
            assert refused.outcome == FAILED

        hanging = asyncio.create_task(call(tools["s_hang"], log=str(tmp_path / "log")))
        await logged(tmp_path / "log", "began")
        hanging.cancel()
        await logged(tmp_path / "log", "cancelled")
        assert hanging.cancelled()

        assert box.tools is tools
        await call(tools["s_grow"])
        async with asyncio.timeout(30):  # Sooner than the routine reading of the list.
            await until(lambda: "s_added" in box.tools)
        assert "s_added" not in tools


async def test_a_child_that_dies_in_a_call_is_started_again_and_the_call_is_not_resent(tmp_path):
    async with connected(s={"command": SDK_SERVER}) as box:
        tools = box.tools
        lost = await call(tools["s_die"], log=str(tmp_path / "log"))
        assert lost.outcome == UNKNOWN
        assert "may or may not have taken effect" in lost.content
        assert not box.unlisted()
        assert (await call(tools["s_echo"])).outcome == SUCCEEDED
        assert box.tools is tools
    assert (tmp_path / "log").read_text() == "began\n"


async def test_a_child_that_dies_while_idle_costs_no_call(caplog):
    async with connected(s={"command": RAW_SERVER}) as box:
        first = (await about(box.tools["s_t"]))["pid"]
        os.kill(first, signal.SIGKILL)
        await until(lambda: "mcp.s is unavailable" in caplog.text)
        assert (await about(box.tools["s_t"]))["pid"] != first


async def test_a_call_that_times_out_is_unknown_and_a_stuck_child_is_replaced():
    async with connected(s={"command": RAW_SERVER, "timeout": 1, "connect_timeout": 2}) as box:
        stuck = (await about(box.tools["s_t"]))["pid"]
        result = await call(box.tools["s_t"], block=60)
        assert result.outcome == UNKNOWN
        assert "timed out after 1 s" in result.content
        await until(lambda: is_gone(stuck))
        assert (await about(box.tools["s_t"]))["pid"] != stuck


@both_eras
async def test_an_http_server_that_dies_and_returns(protocol, tmp_path):
    async with (
        http_server() as server,
        connected(s={"url": server.url, "protocol": protocol}) as box,
    ):
        lost = await call(box.tools["s_die"], log=str(tmp_path / "log"))
        assert lost.outcome == UNKNOWN
        server.kill()
        unsent = await call(box.tools["s_echo"])
        assert unsent.outcome == FAILED
        assert "was not run" in unsent.content
        await server.start()
        assert (await call(box.tools["s_echo"])).outcome == SUCCEEDED
    assert (tmp_path / "log").read_text() == "began\n"


async def test_a_session_that_the_server_has_forgotten_is_begun_again():
    async with (
        http_server() as server,
        connected(s={"url": server.url, "protocol": "legacy"}) as box,
    ):
        server.kill()
        await server.start()
        unsent = await call(box.tools["s_echo"])
        assert unsent.outcome == FAILED
        assert "was not run" in unsent.content
        assert (await call(box.tools["s_echo"])).outcome == SUCCEEDED


async def test_a_gateways_status_says_whether_the_tool_may_have_run(tmp_path):
    async with http_server() as server, connected(s={"url": server.url}) as box:
        other = asyncio.create_task(call(box.tools["s_hang"], log=str(tmp_path / "log")))
        for status, outcome in {401: FAILED, 429: FAILED, 500: UNKNOWN, 504: UNKNOWN}.items():
            await logged(tmp_path / "log", "began")
            httpx.get(f"http://127.0.0.1:{server.port}/status/{status}", trust_env=False)
            result = await call(box.tools["s_echo"])
            assert result.outcome == outcome
            assert f"HTTP {status}" in result.content
        assert not other.done()
    assert (await other).outcome == UNKNOWN


async def test_headers_are_sent_and_their_secrets_never_come_back(monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setenv("TOKEN", "token-secret\n")
    monkeypatch.setenv("KEY", "key-secret")
    keys = {"token_env": "TOKEN", "headers": {"X-Team": "a"}, "headers_from": {"X-Key": "KEY"}}
    async with (
        http_server() as server,
        connected(s={"url": f"{server.url}?k=secret", **keys}) as box,
    ):
        headers = (await about(box.tools["s_about"]))["headers"]
        (file,) = (await call(box.tools["s_about"], as_file=True)).attachments
        assert file.name.endswith("about.json") and b"Bearer [secret]" in file.data
        server.kill()
        assert "secret" not in (await call(box.tools["s_echo"])).content
    assert headers["authorization"] == "Bearer [secret]"
    assert (headers["x-team"], headers["x-key"]) == ("a", "[secret]")
    assert "secret" not in caplog.text


async def test_a_child_gets_its_own_folder_and_variables_only(monkeypatch, tmp_path):
    monkeypatch.setenv("OURS", "key-secret")
    keys = {"cwd": str(tmp_path), "env": {"MODE": "test"}, "env_from": {"KEY": "OURS"}}
    async with connected(s={"command": RAW_SERVER, **keys}) as box:
        child = await about(box.tools["s_t"])
    assert child["cwd"] == str(tmp_path.resolve())
    assert (child["env"]["MODE"], child["env"]["KEY"]) == ("test", "[secret]")
    assert "OURS" not in child["env"]


async def test_a_server_that_is_down_at_first_joins_later(monkeypatch, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setenv("OURS", "key-secret")
    late = {"command": RAW_SERVER, "env": {"NEEDS": str(tmp_path / "up")}}
    async with connected(
        late=late | {"env_from": {"KEY": "OURS"}}, s={"command": RAW_SERVER}
    ) as box:
        assert list(box.tools) == ["s_t"]
        assert list(box.unlisted()) == ["late"]
        assert r"cannot log in with \x1b[31m[secret]" in box.unlisted()["late"]
        (tmp_path / "up").touch()
        await until(lambda: not box.unlisted())
        assert list(box.tools) == ["late_t", "s_t"]
    assert "key-secret" not in caplog.text
    assert all(record.getMessage().isprintable() for record in caplog.records)


@pytest.mark.parametrize(
    ("section", "cause"),
    [
        ({"command": ["no-such-program"]}, "there is no program 'no-such-program'"),
        ({"command": ["sh", "-c", "cat >/dev/null"], "connect_timeout": 0.2}, "no answer in 0.2 s"),
        ({"command": RAW_SERVER, "env": {"ENDLESS": "1"}}, "runs past 5000 tools or 1000 pages"),
    ],
)
async def test_the_cause_of_a_missing_server_is_named(section, cause):
    async with connected(s=section) as box:
        assert cause in box.unlisted()["s"]


async def test_start_waits_only_so_long_and_close_ends_a_child_that_never_answered(
    monkeypatch, tmp_path
):
    monkeypatch.setattr("sojourn_server.tools.mcp.connection.WAIT_SECONDS", 0.1)
    silent = {"command": ["sh", "-c", "echo $$ >pid; cat >/dev/null"], "cwd": str(tmp_path)}
    async with connected(s=silent) as box:
        assert "has not answered yet" in box.unlisted()["s"]
        await logged(tmp_path / "pid", "\n")
    assert is_gone(int((tmp_path / "pid").read_text()))


async def test_close_ends_a_child_that_ignores_end_of_input_and_sigterm():
    async with connected(s={"command": RAW_SERVER, "env": {"STUBBORN": "1"}}) as box:
        pid = (await about(box.tools["s_t"]))["pid"]
    assert is_gone(pid)
    late = await call(box.tools["s_t"])
    assert late.outcome == FAILED
    assert "shutting down" in late.content


async def test_a_bug_in_connecting_is_logged_with_its_traceback_and_no_secret(monkeypatch, caplog):
    async def buggy(client):
        raise KeyError(os.environ["OUR_KEY"])

    monkeypatch.setenv("OUR_KEY", "a-long-secret-value")
    monkeypatch.setattr(connection, "read_listing", buggy)
    async with connected(raw={"command": SDK_SERVER, "env_from": {"KEY": "OUR_KEY"}}):
        assert "in buggy" in caplog.text and "a-long-secret-value" not in caplog.text
