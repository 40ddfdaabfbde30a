"""OAuth client credentials, against an authorization server on loopback."""

import asyncio
import logging
import time

import httpx
import pytest

from tests.harness import until
from tests.tools.support import FAILED, OAUTH_SERVER, SUCCEEDED, HttpServer, call, connected

SECRET = "the s3cret/+"


@pytest.fixture
async def server(monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setenv("CLIENT_SECRET", SECRET)
    async with HttpServer(lambda port: [*OAUTH_SERVER, str(port)]) as running:
        yield running
    logged = "".join(record.getMessage() for record in caplog.get_records("call"))
    assert "s3cret" not in logged and "access-token" not in logged


def section(server, **keys):
    issuer = server.url.removesuffix("/mcp")
    oauth = {"issuer": issuer, "client_id": "sojourn", "client_secret_env": "CLIENT_SECRET"}
    return {"url": server.url, "oauth": oauth | {"scopes": ["read", "write"]}, **keys}


def control(server, **changes):
    url = server.url.replace("/mcp", "/control")
    return httpx.post(url, json=changes, trust_env=False).json()


@pytest.mark.parametrize("protocol", ["auto", "legacy"])
async def test_one_token_serves_all_calls_and_a_revoked_one_is_replaced(server, protocol):
    async with connected(s=section(server, protocol=protocol)) as box:
        assert (await call(box.tools["s_whoami"])).content == "Bearer [secret]"
        (grant,) = control(server, valid={})["grants"]
        assert (grant["grant_type"], grant["scope"]) == ("client_credentials", "read write")
        assert grant["resource"] == server.url

        results = await asyncio.gather(*(call(box.tools["s_whoami"]) for _ in range(10)))
        assert [result.content for result in results] == ["Bearer [secret]"] * 10
        state = control(server)
        assert (len(state["grants"]), state["runs"]) == (2, 11)


async def test_an_expired_token_is_renewed(server):
    control(server, lifetime=2)
    async with connected(s=section(server)) as box:
        before = control(server, lifetime=3600)
        await until(lambda: time.time() > before["valid"]["access-token-1"])
        assert (await call(box.tools["s_whoami"])).outcome == SUCCEEDED
        after = control(server)
    assert (len(after["grants"]) > 1, after["runs"]) == (True, 1)


async def test_a_wrong_secret_is_named_as_the_cause_and_never_shown(server):
    control(server, secret="another")
    async with connected(s=section(server)) as box:
        cause = box.unlisted()["s"]
    assert "OAuth failed" in cause and "invalid_client" in cause and "s3cret" not in cause


async def test_a_call_without_a_token_is_not_run_and_later_ones_are(server):
    async with connected(s=section(server)) as box:
        control(server, valid={}, down=True)
        result = await call(box.tools["s_whoami"])
        assert result.outcome == FAILED
        assert "was not run" in result.content and "HTTP 503" in result.content
        assert control(server, down=False)["runs"] == 0
        await until(lambda: call(box.tools["s_whoami"]), lambda each: each.outcome == SUCCEEDED)
