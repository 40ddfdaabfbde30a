"""Giving a session that is nobody's to an end user."""

import pytest

from sojourn_server.testing import Call
from tests.access.support import ALL, export_and_import, why
from tests.harness import command
from tests.operations.support import query

TOKENS = {
    "backend": {"tenant": "acme", "scopes": ALL},
    "chat": {"tenant": "acme", "scopes": ["chat"]},
}


def delegating(request):
    return (
        Call("helper", {"task": "Go."})
        if request.text == "delegate" and not request.results
        else "Done."
    )


def give(owner):
    return command(set_owner={"owner": owner})


@pytest.fixture
async def site(start, issuer, tmp_path):
    agents = {"default": {"subagents": ["helper"]}, "helper": {}}
    store = str(tmp_path / "owners.db")
    site = await start(delegating, TOKENS, jwt=issuer.plain_config(), agents=agents, store=store)
    await site["backend"].run("delegate", annotations={"title": "Old"})
    return site


async def test_it_is_then_listed_reached_copied_and_erased_as_theirs(site, user, tmp_path):
    backend, ann, store = site["backend"], site.bearing(user()), tmp_path / "owners.db"
    assert await why(ann.session()) == "SESSION_NOT_FOUND"
    changed = query(store, "SELECT changed_ms FROM sessions WHERE id = 's'")
    await backend.submit(give("ann"))
    assert query(store, "SELECT changed_ms FROM sessions WHERE id = 's'") == changed
    (listed,) = (await ann.ListSessions()).sessions
    assert (listed.owner, listed.annotations["title"]) == ("ann", "Old")
    assert listed.activity_time == (await ann.session()).activity_time
    assert (await ann.events())[-1].owner_set.owner == "ann"
    assert await why(site.bearing(user("bob")).session()) == "SESSION_NOT_FOUND"
    await ann.ForkSession(session_id="s", seq=1, new_session_id="early")
    await export_and_import(backend, "s", "copy")
    for name in ("early", "copy"):
        assert (await ann.run("hi", name)).session.owner == "ann"
    await backend.Erase(owner="ann")
    assert not (await backend.ListSessions()).sessions
    calls = "SELECT session FROM ledger UNION SELECT session FROM ledger_recent"
    assert not {"s", "early", "copy"} & {name for (name,) in query(store, calls)}


async def test_an_owner_never_changes(site):
    backend = site["backend"]
    (child,) = (await backend.ListSessions(parent_session_id="s")).sessions
    assert await why(backend.submit(give("bob"), child.id)) == "SESSION_MISMATCH"
    assert await why(backend.submit(give(""))) == "INVALID_ARGUMENT"
    for _ in range(2):
        await backend.submit(give("ann"))
    assert await why(backend.submit(give("bob"))) == "SESSION_MISMATCH"
    for at in ({}, {"seq": 1}):
        fork = backend.ForkSession(session_id="s", owner="bob", **at)
        assert await why(fork) == "SESSION_MISMATCH"


async def test_only_configure_forks_a_template_for_a_user(site, user):
    backend, ann = site["backend"], site.bearing(user())
    assert await why(site["chat"].ForkSession(session_id="s", owner="ann")) == "MISSING_SCOPE"
    await backend.ForkSession(session_id="s", new_session_id="hers", owner="ann")
    assert (await ann.run("hi", "hers")).turn.number == 2
    assert [each.id for each in (await ann.ListSessions()).sessions] == ["hers"]
    assert not (await backend.session()).owner
