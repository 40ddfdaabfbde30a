"""A client that describes a session joins it only if the description fits."""

import grpc
import pytest

import sojourn
from sojourn import v1 as pb
from sojourn_server.testing import Call, ScriptedServer
from tests.access.support import ALL, fault, why
from tests.harness import command, reason, send

AGENTS = {"support": {"handoffs": ["billing"]}, "billing": {}, "sales": {}}
ALICE = {"agent": {"name": "support"}, "metadata": {"user": "alice"}, "owner": "alice"}
OTHERS = [
    {"owner": "bob"},
    {"metadata": {"user": "bob"}},
    {"metadata": {"user": "alice", "role": "admin"}},
    {"agent": {"name": "sales"}},
]


@pytest.mark.parametrize("other", OTHERS)
async def test_another_owner_agent_or_label_is_refused(serve, other):
    client, model = await serve(agents=AGENTS)
    await client.CreateSession(session_id="s", **ALICE)
    for described in (ALICE | other, other):
        assert await why(client.attach("s", **described)) == "SESSION_MISMATCH"
        refused = await fault(client.RunTurn(session_id="s", input={"text": "hi"}, **described))
        assert refused.reason == "SESSION_MISMATCH" and "alice" not in refused.message
    attach = pb.ConverseRequest(attach={"session_id": "s", **ALICE | other})
    with pytest.raises(grpc.aio.AioRpcError) as eager:
        await client.stub.Converse(iter([attach, pb.ConverseRequest(command=send("hi"))])).read()
    assert reason(eager.value) == "SESSION_MISMATCH"
    assert (await client.session()).last_seq == 1 and not model.requests


async def test_an_honest_client_comes_back_after_a_handoff_an_update_and_a_fork(serve):
    client, _ = await serve([Call("handoff", {"agent": "billing"}), "ok"], agents=AGENTS)
    assert (await client.run("hi", **ALICE)).session.agent.name == "billing"
    await client.attach("s", **ALICE)
    await client.submit(command(update_agent={"agent": {"name": "sales"}}))
    await client.ForkSession(session_id="s", new_session_id="fork", metadata={"try": "2"})
    for session_id in ("s", "fork"):
        for described in (ALICE, ALICE | {"agent": {"name": "billing"}}, {"agent": {}}, {}):
            assert (await client.attach(session_id, **described)).session.agent.name == "sales"
    assert await why(client.attach("missing", owner="alice")) == "SESSION_NOT_FOUND"


@pytest.mark.parametrize("tools", [None, []])
def test_the_sdk_refuses_on_every_path(tools):
    with ScriptedServer(agents=AGENTS) as server, sojourn.Client(server.address) as client:
        own = {"agent": "support", "owner": "alice", "metadata": {"user": "alice"}}
        client.session("s", **own).call("hi")
        for other in ({"owner": "bob"}, {"metadata": {"user": "bob"}}, {"agent": "sales"}):
            session = client.session("s", tools=tools, **own | other)
            for use in (session.info, lambda session=session: session.call("hi")):
                with pytest.raises(sojourn.SojournError) as refused:
                    use()
                assert refused.value.reason == "SESSION_MISMATCH"
        client.session("s", tools=tools, instructions="Other.", **own).call("hi")
        client.session("s").call("hi")
        assert len(server.model.requests) == 3


async def test_an_end_user_comes_back_but_cannot_guess_labels(start, issuer):
    site = await start(
        tokens={"backend": {"tenant": "acme", "scopes": ALL}}, agents=AGENTS, jwt=issuer.config()
    )
    await site["backend"].CreateSession(session_id="s", **ALICE)
    token = issuer.token(scope="user", sub="alice")
    async with sojourn.AsyncClient(site.server.address, token=token) as alice:
        assert (await alice.session("s", agent="support").info()).id == "s"
        with pytest.raises(sojourn.SojournError, match="never been 'sales'"):
            await alice.session("s", agent="sales").info()
    guess = site.bearing(token).GetSession(session_id="s", expected={"metadata": ALICE["metadata"]})
    assert await why(guess) == "MISSING_SCOPE"
