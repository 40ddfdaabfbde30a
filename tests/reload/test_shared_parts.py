"""Sessions share their written instructions and tools, and yet each is sent only its own."""

import pytest

from sojourn_server.core import offers
from sojourn_server.models import dialect, history
from tests.harness import command
from tests.reload.support import said

LONG = "Be brief. " * 2000


def look() -> str:
    """Looks."""
    return "Seen."


def pay() -> str:
    """Pays."""
    return "Paid."


def pay_in_euros(euros: int = 0) -> str:
    """Pays in euros."""
    return "Paid."


def config(instructions=LONG, paying=pay, **keys):
    tools = {"look": {"python": look}, "pay": {"python": paying}}
    return {"agent": {"instructions": instructions, "tools": [*tools]}, "tools": tools, **keys}


async def sent(site, session_id="", client=None, **fields):
    await (client or site.client).run("hi", session_id, **fields)
    return site.model.requests[-1]


async def test_instructions_that_differ_in_one_letter_are_told_apart(start):
    scopes = ["chat", "configure"]
    site = await start(**config(tokens={n: {"tenant": n, "scopes": scopes} for n in "ab"}))
    clients = {tenant: site.bearing(tenant) for tenant in "ab"}
    for _ in range(2):
        for at in range(10_000, 10_003):
            for tenant, client in clients.items():
                text = f"{LONG[:at]}{tenant}{LONG[at + 1 :]}"
                request = await sent(site, f"s{at}", client, agent={"instructions": text})
                assert request.instructions == text


async def test_each_session_and_turn_is_offered_its_own_tools(start):
    site = await start(**config())
    ring = {"name": "ring", "parameters_json": '{"type": "object", "title": "A"}'}
    cases = [
        ({}, ["look", "pay"]),
        ({"options": {"allow_tools": {}}}, []),
        ({"options": {"allow_tools": {"names": ["pay"]}}}, ["pay"]),
        ({"options": {"deny_tools": ["pay"]}}, ["look"]),
        ({"agent": {"tools": {"names": ["pay"]}}}, ["pay"]),
        ({"agent": {"client_tools": [ring]}}, ["look", "pay", "ring"]),
    ]
    for fields, names in cases * 2:
        request = await sent(site, **fields)
        assert [name for name in request.tools if name != "read_result"] == names
    assert (await sent(site, "s", agent={"client_tools": [ring]})).tools["ring"]["title"] == "A"
    ring["parameters_json"] = ring["parameters_json"].replace("A", "B")
    await site.client.submit(command(set_client_tools={"tools": [ring]}))
    assert (await sent(site, "s")).tools["ring"]["title"] == "B"


async def test_a_reload_changes_what_old_and_new_sessions_are_sent(start):
    site = await start(**config())
    assert "euros" not in str((await sent(site, "s")).tools["pay"])
    await site.reload(**config(changed := LONG.replace("brief", "frank", 1), pay_in_euros))
    for session_id in ("s", "new"):
        request = await sent(site, session_id)
        assert request.instructions == changed
        assert "euros" in request.tools["pay"]["properties"]


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses", "anthropic"])
async def test_what_has_not_changed_is_not_written_again(start, model, monkeypatch, api):
    site = await start(**config(providers={"scripted": model.provider(api)}))
    await said(site.client, "look", "first")
    calls = []

    def count(module, name):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given: calls.append(name) or real(*given))

    count(dialect, "mended"), count(offers, "Instructions"), count(history, "_heard")
    for _ in range(10):
        await said(site.client, "look", "second")
    assert set(calls) == {"_heard"}
    # Each request visits what the model heard last, and what it heard the time before.
    assert len(calls) == 2 * 20 - 1
