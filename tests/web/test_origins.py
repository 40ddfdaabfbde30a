"""Another site's page cannot use a server, even one with no tokens."""

import pytest

from sojourn_server.config import load
from sojourn_server.errors import StartupError
from tests.web.support import SERVICE

APP = "https://app.example.com"
ADMIN = {"a": {"scopes": ["admin"]}}


async def status(web, **headers):
    return (await web.post("ListSessions", headers=headers)).status


async def test_only_its_own_pages_and_listed_ones_may_call(start):
    site = await start(http_origins=[APP])
    web = site.web()
    assert await status(web, Origin=f"http://{site.address}") == 200
    listed = await web.post("ListSessions", headers={"Origin": APP})
    assert (listed.status, listed.headers["Access-Control-Allow-Origin"]) == (200, APP)
    others = "null", "", "http://127.0.0.1:1", "http://app.example.com", f"{APP}.other.example"
    for origin in others:
        refused = await web.post("CreateSession", headers={"Origin": origin})
        assert (refused.status, refused.headers["Sojourn-Reason"]) == (403, "FOREIGN_ORIGIN")
        assert "Access-Control-Allow-Origin" not in refused.headers
    assert not (await web.call("ListSessions")).sessions


async def test_the_log_names_a_refused_origin_without_a_line_for_each_request(start, caplog):
    web = (await start()).web()
    for _ in range(3):
        assert await status(web, Origin="http://localhost:5173") == 403
    (line,) = [line for line in caplog.messages if "http_origins" in line]
    assert "'http://localhost:5173'" in line


async def test_a_listed_page_may_send_a_token_and_read_a_refusal(start):
    web = (await start(tokens=ADMIN, http_origins=[APP])).web()
    asked = await web.http.options(f"{SERVICE}/RunTurn", headers={"Origin": APP})
    assert (asked.status, asked.headers["Access-Control-Allow-Origin"]) == (204, APP)
    assert "Authorization" in asked.headers["Access-Control-Allow-Headers"]
    refused = await web.post("RunTurn", headers={"Origin": APP})
    assert (refused.status, refused.headers["Access-Control-Allow-Origin"]) == (401, APP)
    stranger = await web.http.options(f"{SERVICE}/RunTurn", headers={"Origin": "https://x.example"})
    assert stranger.status == 403


@pytest.mark.parametrize(
    "kind", ["text/plain", "application/x-www-form-urlencoded", "text/plain; application/json", ""]
)
async def test_what_a_form_can_post_is_refused(start, kind):
    assert await status((await start()).web(), **{"Content-Type": kind}) == 415


async def test_a_server_with_no_tokens_answers_only_to_names_that_no_site_can_own(start):
    web = (await start(http_origins=["http://sojourn:8080"])).web()
    for host in ("localhost:1", "LOCALHOST", "[::1]:8080", "192.0.2.1", "sojourn:8080"):
        assert await status(web, Host=host) == 200, host
    for host in ("rebound.example:8080", "localhost.example", "127.0.0.1.example"):
        assert await status(web, Host=host, Origin=f"http://{host}") == 403, host


async def test_a_server_with_tokens_answers_to_any_name_and_takes_no_token_in_a_url(start):
    site = await start(tokens=ADMIN)
    assert await status(site.web("a"), Host="agents.example.com") == 200
    assert (await site.web().post("ListSessions?access_token=secret-of-a")).status == 401


async def test_no_response_can_be_run_as_a_page_or_cached(start):
    web = (await start()).web()
    for response in (await web.post("ListSessions"), await web.http.get("/<script>")):
        assert response.content_type == "application/json"
        assert "sandbox" in response.headers["Content-Security-Policy"]
        assert response.headers["X-Content-Type-Options"] == "nosniff"
        assert response.headers["Cache-Control"] == "no-store"


async def test_a_reload_changes_the_origins(start):
    site = await start(http_origins=[APP])
    await site.server.server.reload(http_origins=["https://new.example"])
    assert await status(site.web(), Origin=APP) == 403
    assert await status(site.web(), Origin="https://new.example") == 200


def test_an_origin_is_read_as_a_browser_sends_it():
    given = ["HTTPS://App.Example.com/", f"{APP}:443", "http://a:80", "https://a:80", "tauri://a"]
    read = APP, APP, "http://a", "https://a:80", "tauri://a"
    assert load({"http_origins": given}).http_origins == read


@pytest.mark.parametrize("origin", ["*", "app.example.com", f"{APP}/chat", "https://*.example.com"])
def test_what_is_no_origin_is_refused(origin):
    with pytest.raises(StartupError, match="must be a scheme and a host"):
        load({"http_origins": [origin]})
