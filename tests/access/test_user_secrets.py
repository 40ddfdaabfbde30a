"""Which secrets an end user may give to a turn that is under way."""

import pytest

from sojourn_server import Context
from sojourn_server.testing import Call
from tests.access.support import ALL, export_and_import, why
from tests.harness import command, send


def obedient(request):
    if request.results or request.text not in ("crm", "later", "helper", "ask_user"):
        return "Done."
    arguments = {"helper": {"task": "crm"}, "ask_user": {"question": "Which?"}}
    return Call(request.text, arguments.get(request.text, {}))


@pytest.fixture
async def desk(start, issuer, user):
    used = []

    def crm(context: Context) -> str:
        used.append(dict(context.secrets))
        return "found"

    tool = {"python": crm, "secrets": ["crm", "key"]}
    site = await start(
        obedient,
        {"backend": {"tenant": "acme", "scopes": ALL}},
        jwt=issuer.plain_config(),
        tools={"crm": tool, "later": tool | {"background": True}},
        agents={
            "default": {"tools": ["crm", "later", "ask_user"], "subagents": ["helper"]},
            "helper": {"tools": ["crm"]},
        },
    )
    await site["backend"].CreateSession(session_id="s", owner="ann")
    return site.bearing(user()), site["backend"], used


def give(wait, **secrets):
    return command(give_secrets={"wait_id": wait.id}, secrets=secrets)


async def next_wait(client, earlier=None):
    session = await client.until(lambda s: s.waits and s.waits[0].id != (earlier and earlier.id))
    return session.waits[0]


@pytest.mark.parametrize("tool", ["crm", "later", "helper"])
async def test_a_user_gives_what_their_own_turn_lacks(desk, tool):
    ann, _, used = desk
    await ann.submit(send(tool))
    wait = await next_wait(ann)
    assert (wait.secret.names, wait.reason) == (["crm", "key"], "")
    stream = await ann.attach("s")
    await ann.submit(give(wait, crm="ann's own", key="ann's key"))
    while not used:
        await stream.result()
    assert used == [{"crm": "ann's own", "key": "ann's key"}]


@pytest.mark.parametrize("tool", ["crm", "later", "helper"])
async def test_a_backends_turn_is_not_theirs(desk, tool):
    ann, backend, _ = desk
    await backend.submit(send(tool))
    wait = await next_wait(ann)
    assert wait.HasField("secret") and not wait.secret.ByteSize()
    assert await why(ann.submit(give(wait, crm="ann's own"))) == "MISSING_SCOPE"


@pytest.mark.parametrize("tool", ["crm", "later", "helper"])
async def test_what_the_backend_gave_to_their_turn_is_not_theirs_to_replace(desk, tool):
    ann, backend, used = desk
    await ann.submit(send(tool))
    await backend.submit(give(first := await next_wait(ann), key="the backend's"))
    wait, stream = await next_wait(ann, first), await ann.attach("s")
    assert await why(ann.submit(give(wait, crm="ann's own", key="forged"))) == "MISSING_SCOPE"
    await ann.submit(give(wait, crm="ann's own"))
    while not used:
        await stream.result()
    assert used == [{"crm": "ann's own", "key": "the backend's"}]


async def test_nor_once_the_server_has_forgotten_it(desk):
    ann, backend, _ = desk
    await ann.submit(send("crm"))
    await backend.submit(give(await next_wait(ann), key="the backend's"))
    await export_and_import(backend, "s", "copy")
    (wait,) = (await ann.session("copy")).waits
    assert await why(ann.submit(give(wait, crm="a", key="forged"), "copy")) == "MISSING_SCOPE"


async def test_nor_through_a_steer_that_comes_just_after_the_backends_turn(desk):
    ann, backend, _ = desk
    await backend.run("hi", secrets={"key": "the backend's"})
    late = command(steer={"input": {"text": "crm"}}, secrets={"key": "forged"})
    assert await why(ann.submit(late)) == "MISSING_SCOPE"


async def test_nor_what_the_backend_gave_straight_to_a_child(desk):
    ann, backend, used = desk
    await ann.submit(send("helper"))
    first = await next_wait(ann)
    child = first.child_session_id
    await backend.submit(give((await backend.session(child)).waits[0], key="the backend's"), child)
    wait, stream = await next_wait(ann, first), await ann.attach("s")
    await ann.submit(give(wait, crm="ann's own", key="forged"))
    await stream.result()
    assert used == [{"crm": "ann's own", "key": "the backend's"}]
