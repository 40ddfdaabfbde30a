"""A turn has all the request options that it began with, or else all of the present ones."""

import pytest

from tests.erasure.support import stored
from tests.harness import send
from tests.reload.test_outsets import NEW, OLD, after_restart, approve, config, reviewed, strict

A, B = {"secret_env": "KEY_A"}, {"secret_env": "KEY_B"}
SEARCH, CODE = {"type": "web_search", "max_uses": 5}, {"type": "code"}
CRM = {"type": "mcp", "server_label": "crm", "server_url": "https://a.test", "authorization": A}
OWN_FIELDS = ("model", "messages", "stream", "stream_options", "tools")


@pytest.fixture(autouse=True)
def keys(monkeypatch):
    monkeypatch.setenv("KEY_A", "value-a")
    monkeypatch.setenv("KEY_B", "value-b")


def options(request):
    return {k: v for k, v in request.body.items() if k not in OWN_FIELDS}, request.hosted_tools


def having(site, of_agent, of_provider):
    providers = {"scripted": site.model.provider() | {"extra_body": of_provider}}
    return config({"extra_body": of_agent}, "always", hibernate_after=0, providers=providers)


@pytest.mark.parametrize("holder", ["agent", "provider"])
@pytest.mark.parametrize(
    ("old", "new", "is_kept"),
    [
        ({}, {"wibble": "b"}, True),
        ({"wibble": "a", "gone": {"a": ["b"]}}, {"wibble": "b"}, True),
        ({"hook": "https://a.test"}, {"hook": "https://b.test"}, True),
        ({"wibble": "a", "pass": A}, {"wibble": "b", "pass": A}, True),
        ({"wibble": "a", "api_key": "first"}, {"wibble": "b", "api_key": "first"}, True),
        ({"tools": [CRM]}, {"tools": [CODE, CRM]}, True),
        ({"store": False}, {}, True),
        ({}, {"store": False}, False),
        ({"account": "a", "pass": A}, {"account": "b", "pass": B}, False),
        ({"account": "a", "api_key": "first"}, {"account": "b", "api_key": "second"}, False),
        ({"base": "https://a.test", "pass": A}, {"base": "https://b.test", "pass": A}, False),
        ({"pass": A}, {}, False),
        ({}, {"pass": A}, False),
        ({"tools": [CRM]}, {"tools": [CRM | {"server_url": "https://b.test"}]}, False),
        ({"tools": [SEARCH]}, {"tools": [SEARCH | {"max_uses": 1}]}, False),
        ({"web_search_options": {}, "max_tool_calls": 2}, {}, False),
    ],
)
async def test_a_turn_is_never_sent_a_mix_of_two_configs(start, holder, old, new, is_kept):
    def with_options(body, seed):
        bodies = body, {"seed": seed}
        return having(site, *(bodies if holder == "agent" else reversed(bodies)))

    site = await start(strict)
    await site.reload(**with_options(old, 1))
    wait_id = await reviewed(site)
    await site.reload(**with_options(new, 2))
    await approve(site.client, wait_id)
    await site.client.submit(send("hi"))
    await site.client.until(lambda session: session.waits)
    first, second, of_next_turn = map(options, site.model.requests)
    assert second == (first if is_kept else of_next_turn) and first != of_next_turn


async def test_a_turn_keeps_its_options_across_a_restart_with_the_new_key(start, monkeypatch):
    site = await start(strict)
    await site.reload(**having(site, {"wibble": "old"}, {"pass": A}))
    wait_id = await reviewed(site)
    monkeypatch.setenv("KEY_A", "value-rotated")
    _, second = await after_restart(site, wait_id, having(site, {"wibble": "new"}, {"pass": A}))
    assert options(second)[0] == {"wibble": "old", "pass": "value-rotated"}


async def test_a_reload_reads_a_credentials_file_again_and_stores_neither_value(start, tmp_path):
    (file := tmp_path / "key").write_text("value-first")
    site, named = await start(strict), {"pass": {"secret_file": str(file)}}
    await site.reload(**having(site, named | {"wibble": "an-option"}, {"api_key": "value-plain"}))
    wait_id = await reviewed(site)
    file.write_text("value-second")
    await site.reload(**having(site, named, {"api_key": "value-plain"}))
    await approve(site.client, wait_id)
    sent = {"wibble": "an-option", "pass": "value-second", "api_key": "value-plain"}
    assert options(site.model.requests[1])[0] == sent
    assert b"an-option" in (data := stored(site.folder)) and b"value-" not in data


async def test_a_model_that_the_agent_has_left_gets_only_the_new_options_about_access(start):
    site = await start(strict, **config(OLD, "always", hibernate_after=0))
    wait_id = await reviewed(site)
    await site.reload(**config(NEW | {"extra_body": {"for_new": 1, "store": False}}, "always"))
    await approve(site.client, wait_id)
    second = site.model.requests[1]
    assert (second.model, options(second)[0]) == ("old", {"store": False})


async def test_one_providers_key_does_not_follow_to_another(start):
    site = await start(strict, **config({"extra_body": {"pass": A}}, "always", hibernate_after=0))
    wait_id = await reviewed(site)
    after = {"model": "other:model", "providers": ["scripted"], "extra_body": {"pass": A}}
    keys = config(after, "always", providers={"other": site.model.provider()})
    assert "pass" not in (await after_restart(site, wait_id, keys))[-1].body
