"""A file can claim that any step has passed, so its importer must be one who could pass it."""

import contextlib

import pytest

from sojourn import v1 as pb
from tests.access.support import ALL, fault
from tests.harness import Client, until
from tests.history.support import export, import_
from tests.workflows.support import Instance, flow, step

SCOPES = {"all": ALL, "admin": ["admin"], "builder": ["admin", "configure"]}
TOKENS = {name: {"token_env": name.upper(), "scopes": scopes} for name, scopes in SCOPES.items()}


@pytest.fixture
async def servers(lab, monkeypatch):
    for name in SCOPES:
        monkeypatch.setenv(name.upper(), name * 16)
    async with contextlib.AsyncExitStack() as stack:

        async def start(publish, checks):
            workflows = flow(draft=step(checks=checks), publish={"after": ["draft"], **publish})
            config = {"workflows": workflows, "tokens": TOKENS}
            it = await lab(lambda _: "Done.", c={"approval": "Publish?"}, **config)
            clients = {name: Client(it.address, name * 16) for name in SCOPES}
            return {name: await stack.enter_async_context(each) for name, each in clients.items()}

        yield start


async def forged(servers):
    """A server of one's own, with no approval and a call that waits, writes such a file."""
    own = (await servers({"python": lambda: 1, "review": "always"}, []))["all"]
    await (await Instance.open(own)).waits()
    return await export(own, "i")


@pytest.mark.parametrize(
    ("checks", "token", "lacking"),
    [(["c"], "admin", "configure"), (["c"], "builder", "review"), ([], "admin", "configure")],
)
async def test_it_needs_the_scopes_to_start_the_calls_and_to_approve(
    servers, checks, token, lacking
):
    data, clients = await forged(servers), await servers({"python": lambda: 1}, checks)
    refused = await fault(import_(clients[token], data, "copy"))
    assert refused.reason == "MISSING_SCOPE" and refused.message.endswith(f"scope {lacking}")
    assert not (await clients["all"].ListSessions()).sessions
    await import_(clients["all" if checks else "builder"], data, "copy")


async def test_admin_alone_imports_an_instance_with_no_calls_or_one_that_has_ended(servers):
    for publish, is_ended in ((step(), False), ({"python": lambda: 1}, True)):
        clients = await servers(publish, ["c"])
        await (instance := await Instance.open(clients["all"])).waits()
        if is_ended:
            await instance.review()
            await until(instance.read, lambda it: it.status == pb.TURN_STATUS_COMPLETED)
        await import_(clients["admin"], await export(clients["all"], "i"), "copy")
