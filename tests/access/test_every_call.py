"""Every RPC and command in the schema, against callers that must not get through either port."""

import contextlib
from asyncio import InvalidStateError

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from sojourn import v1 as pb
from sojourn.v1 import node_pb2_grpc, service_pb2
from sojourn_server.access.scopes import SCOPES
from sojourn_server.core import commands
from sojourn_server.testing import Call
from tests.access.support import ALL, TWO_TENANTS, why, workflow
from tests.harness import command, reason
from tests.web.support import FREE_PORT, Refused, Web

METHODS = service_pb2.DESCRIPTOR.services_by_name["SessionService"].methods_by_name
READERS = "chat review configure admin"
S = {"session_id": "s"}
# The scopes that admit each, and a request for what the tenant "acme" has.
RPCS = {
    "Converse": (READERS, {"attach": S}),
    "WatchSession": (READERS, S),
    "Submit": ("chat review configure", S | {"command": {"resume": {}}}),
    "RunTurn": ("chat", S | {"input": {"text": "hi"}}),
    "CreateSession": ("chat configure", {}),
    "GetSession": (READERS, S),
    "ListSessions": ("admin", {}),
    "SearchSessions": ("admin", {"query": "hi"}),
    "DeleteSession": ("admin", S),
    "Erase": ("admin", {"owner": "ada"}),
    "RedactMessage": ("admin", S | {"seq": 2}),
    "ListTurns": (READERS, S),
    "ListEvents": (READERS, S),
    "ReadBlob": (READERS, S | {"blob_id": "b"}),
    "ListTools": (READERS, S),
    "GetHeldReply": ("review", S | {"wait_id": "w"}),
    "PreviewRequest": ("configure", S),
    "PreviewUpdate": ("configure", S),
    "ReadModelRequest": ("configure admin", S | {"seq": 1}),
    "SearchSession": (READERS, S | {"query": "hi"}),
    "ListAnchors": (READERS, S),
    "ForkSession": ("chat configure", S),
    "ExportSession": ("admin", S),
    "ImportSession": ("admin", {}),
    "ListMemories": ("admin", {}),
    "DeleteMemories": ("admin", {"scope": "agent/default"}),
    "ListUsage": ("admin operate", {}),
    "ListLoops": (READERS, S),
    "DeliverDue": ("operate", {}),
    "ReloadConfig": ("operate", {}),
    "StartWorkflow": ("configure", {"name": "flow"}),
    "GetWorkflow": (READERS, S),
    "WatchSessions": ("review admin", {}),
    "Work": ("work", {"offer": {"name": "shop", "tools": [{"name": "pay"}]}}),
}
COMMANDS = {
    "send": "chat",
    "steer": "chat",
    "retry": "chat",
    "cancel": "chat configure",
    "review": "review",
    "claim_tool": "chat",
    "tool_result": "chat review",
    "answer": "chat",
    "cancel_call": "chat review configure",
    "reset": "chat",
    "start_loop": "configure",
    "set_client_tools": "configure",
    "retry_tool": "review",
    "give_secrets": "chat",
    "pause": "chat configure",
    "resume": "chat review configure",
    "compact": "chat",
    "anchor": "chat",
    "annotate": "chat configure",
    "feedback": "chat",
    "set_owner": "configure",
    "rewind": "chat",
    "update_agent": "configure",
    "signal": "chat configure",
    "pause_loop": "configure",
    "resume_loop": "configure",
    "stop_loop": "configure",
    "run_loop": "configure",
    "retry_loop": "configure",
    "steer_participant": "chat configure",
    "replace_participant": "configure",
    "retry_workflow": "configure",
}
END_USERS_RPCS = {
    *("Converse", "WatchSession", "Submit", "RunTurn", "CreateSession", "ForkSession"),
    *("GetSession", "ListSessions", "DeleteSession", "ListTurns", "ListEvents", "ReadBlob"),
    *("ListTools", "SearchSession", "ListAnchors", "ListLoops", "GetWorkflow", "SearchSessions"),
}
END_USERS_COMMANDS = {
    *("send", "steer", "retry", "rewind", "cancel", "cancel_call", "pause", "resume"),
    *("answer", "claim_tool", "tool_result", "annotate", "feedback", "give_secrets"),
}
OF_A_SESSION = [name for name, (_, fields) in RPCS.items() if "'s'" in str(fields)]
OF_THE_TENANT = ["ListSessions", "WatchSessions", "ImportSession", "ListMemories", "DeleteMemories"]
OF_THE_TENANT += ["Erase", "ListUsage", "SearchSessions"]
OF_THE_SERVER = {"DeliverDue": "operate", "ReloadConfig": "operate", "Work": "work"}
NOTE = Call("remember", {"text": "Acme's plan"})
EACH_SCOPE = {
    scope: {"tenant": "acme", "scopes": [scope]} for scope in (*ALL, *OF_THE_SERVER.values())
}


async def over_grpc(client, rpc):
    """The reason for which the RPC is refused, or "OK" at its first response."""
    method, request = METHODS[rpc], getattr(pb, f"{rpc}Request")(**RPCS[rpc][1])
    stub = getattr(client.stub, rpc)
    try:
        if method.client_streaming:
            call = stub(metadata=client.metadata)
            with contextlib.suppress(grpc.aio.AioRpcError, InvalidStateError):  # read on
                await call.write(request)
                await call.done_writing()
        else:
            call = stub(request, metadata=client.metadata)
        await (call.read() if method.server_streaming else call)
        call.cancel()
    except grpc.aio.AioRpcError as error:
        if "SendMessageOperation" in error.debug_error_string():
            # grpc.aio loses the status of a refusal that comes before it has sent the request.
            return await over_grpc(client, rpc)
        return reason(error)
    return "OK"


async def over_http(client, rpc):
    """The same. An RPC whose client streams has only gRPC."""
    if (method := METHODS[rpc]).client_streaming:
        return await over_grpc(client, rpc)
    async with Web(client.http_address, client.token) as web:
        try:
            if method.server_streaming:
                async with web.stream(rpc, **RPCS[rpc][1]) as stream:
                    await anext(stream)
            else:
                await web.call(rpc, **RPCS[rpc][1])
        except Refused as error:
            return error.reason
    return "OK"


@pytest.fixture(params=[over_grpc, over_http])
def outcome(request):
    return request.param


@pytest.fixture
async def site(start, issuer):
    site = await start(
        lambda request: "Done." if request.text != "note" or request.results else NOTE,
        tokens=TWO_TENANTS
        | EACH_SCOPE
        | {"narrow": {"tenant": "acme", "scopes": ALL, "agents": ["other"]}},
        jwt=issuer.config(),
        http=FREE_PORT,
        agents={"default": {"memory": "agent"}, "other": {}},
        workflows={"flow": workflow("default")},
        workers={"shop": {"tokens": ["work"]}},
    )
    await site["acme"].run("hi")
    return site


def test_the_tables_list_the_whole_schema():
    assert RPCS.keys() == set(METHODS)
    kinds = {field.name for field in pb.Command.DESCRIPTOR.oneofs_by_name["kind"].fields}
    assert COMMANDS.keys() == kinds, "list each command's scopes in COMMANDS, in this file"
    assert SCOPES.keys() == {*RPCS, "ServerReflectionInfo"}
    assert commands.COMMANDS.keys() == COMMANDS.keys()


@pytest.mark.parametrize("token", [None, "wrong"])
async def test_no_rpc_is_served_without_a_valid_token(site, token, outcome):
    client = site.bearing(token)
    outcomes = {rpc: await outcome(client, rpc) for rpc in RPCS}
    assert outcomes == dict.fromkeys(RPCS, "UNAUTHENTICATED")


async def test_each_rpc_needs_one_of_its_scopes(site, outcome):
    clients = {scope: site[scope] for scope in EACH_SCOPE}
    for rpc, (scopes, _) in RPCS.items():
        admitted = {s for s in clients if await outcome(clients[s], rpc) != "MISSING_SCOPE"}
        assert admitted == set(scopes.split()), rpc


@pytest.mark.parametrize("scope", ALL)
async def test_each_command_needs_one_of_its_scopes_on_a_stream_and_off_it(site, scope):
    client = site[scope]
    stream = await client.attach("s")
    for kind, scopes in COMMANDS.items():
        lacking = scope not in scopes.split()
        ack = await stream.submit(command(**{kind: {}}))
        assert (ack.failure.reason == "MISSING_SCOPE") == lacking, kind
        refused = await why(client.submit(command(**{kind: {}}), "absent"))
        assert refused == ("MISSING_SCOPE" if lacking else "SESSION_NOT_FOUND"), kind


@pytest.mark.parametrize("token", ["rival", "narrow"])
async def test_a_session_of_another_tenant_or_agent_is_not_found(site, token, outcome):
    client, before = site[token], await site["acme"].events()
    outcomes = {rpc: await outcome(client, rpc) for rpc in OF_A_SESSION}
    assert outcomes == dict.fromkeys(OF_A_SESSION, "SESSION_NOT_FOUND")
    for kind in COMMANDS:
        assert await why(client.submit(command(**{kind: {}}))) == "SESSION_NOT_FOUND", kind
    assert await site["acme"].events() == before


async def test_a_token_for_one_session_reaches_nothing_else(site, issuer, outcome):
    await site["acme"].CreateSession(session_id="mine")
    client = site.bearing(issuer.token(session="mine", scope=ALL))
    outcomes = {rpc: await outcome(client, rpc) for rpc in RPCS}
    restricted = dict.fromkeys(END_USERS_RPCS, "TOKEN_RESTRICTED")
    assert outcomes == dict.fromkeys(RPCS, "MISSING_SCOPE") | restricted


@pytest.mark.parametrize("scope", [["user"], ["user", *ALL]])
async def test_an_end_user_has_a_chats_calls_and_commands_and_no_others(
    site, issuer, scope, outcome
):
    client = site.bearing(issuer.token(sub="ann", scope=scope))
    admitted = {rpc for rpc in RPCS if await outcome(client, rpc) != "MISSING_SCOPE"}
    assert admitted == END_USERS_RPCS
    stream = await client.attach()
    acks = {kind: await stream.submit(command(**{kind: {}})) for kind in COMMANDS}
    admitted = {kind for kind, ack in acks.items() if ack.failure.reason != "MISSING_SCOPE"}
    assert admitted == END_USERS_COMMANDS


async def test_a_session_that_is_not_the_users_is_not_found(site, issuer, outcome):
    client, before = (
        site.bearing(issuer.token(sub="ann", scope="user")),
        await site["acme"].events(),
    )
    for rpc in END_USERS_RPCS.intersection(OF_A_SESSION):
        assert await outcome(client, rpc) == "SESSION_NOT_FOUND", rpc
    assert await site["acme"].events() == before


async def test_a_token_for_some_agents_makes_no_call_on_the_whole_tenant(site, outcome):
    assert {*OF_A_SESSION, *OF_THE_TENANT, "CreateSession", "StartWorkflow", *OF_THE_SERVER} == {
        *RPCS
    }
    client = site["narrow"]
    for rpc in (*OF_THE_TENANT, "CreateSession", "StartWorkflow"):
        narrows = rpc in ("ListSessions", "SearchSessions", "WatchSessions")
        assert await outcome(client, rpc) == ("OK" if narrows else "TOKEN_RESTRICTED"), rpc


async def test_tenants_share_no_listing_memory_blob_or_workflow(site):
    acme, rival = site["acme"], site["rival"]
    await acme.run("note")
    attachment = {"media_type": "text/plain", "data": b"Acme's file"}
    await acme.RunTurn(session_id="s", input={"text": "read", "attachments": [attachment]})
    blob_id = (await acme.ListTurns(session_id="s")).turns[-1].input.attachments[0].blob_id
    await acme.StartWorkflow(name="flow", session_id="w")
    (memory,) = (await acme.ListMemories()).memories

    assert (await rival.run("the same id")).turn.number == 1
    assert [session.id for session in (await rival.ListSessions()).sessions] == ["s"]
    feed = rival.WatchSessions()
    assert not (await feed.read()).sessions
    (seen,) = (await feed.read()).sessions
    assert seen.last_seq == (await rival.session()).last_seq
    assert await why(rival.GetWorkflow(session_id="w")) == "SESSION_NOT_FOUND"
    assert await why(rival.ReadBlob(session_id="s", blob_id=blob_id).read()) == "BLOB_NOT_FOUND"
    borrowed = {"text": "read", "attachments": [{"media_type": "text/plain", "blob_id": blob_id}]}
    assert await why(rival.RunTurn(session_id="s", input=borrowed)) == "BLOB_NOT_FOUND"
    assert not (await rival.ListMemories()).memories
    assert (await rival.DeleteMemories(id=memory.id)).deleted == 0
    assert (await rival.DeleteMemories(scope=memory.scope)).deleted == 0


async def test_the_only_tenants_admin_may_deliver_due_times(start, outcome):
    site = await start(tokens={"admin": EACH_SCOPE["admin"]}, http=FREE_PORT)
    assert await outcome(site["admin"], "DeliverDue") == "OK"


@pytest.mark.parametrize("rpc", OF_THE_SERVER)
async def test_no_jwt_may_make_a_call_that_reaches_other_tenants(site, issuer, rpc, outcome):
    client = site.bearing(issuer.token(scope="admin operate work", tenant="default"))
    assert await outcome(client, rpc) == "MISSING_SCOPE"


async def test_a_workers_token_opens_its_stream_and_sends_no_command(site, outcome):
    assert await outcome(site["work"], "Work") == "OK"
    for kind in COMMANDS:
        assert await why(site["work"].submit(command(**{kind: {}}))) == "MISSING_SCOPE", kind


async def test_reflection_needs_a_token_and_health_does_not(site):
    def reflect(client):
        stub = reflection_pb2_grpc.ServerReflectionStub(client.channel)
        return stub.ServerReflectionInfo(metadata=client.metadata)

    stranger = site.bearing(None)
    health = await health_pb2_grpc.HealthStub(stranger.channel).Check(
        health_pb2.HealthCheckRequest()
    )
    assert health.status == health.SERVING
    call = reflect(site["chat"])
    await call.write(reflection_pb2.ServerReflectionRequest(list_services=""))
    assert "sojourn.v1.SessionService" in str(await call.read())
    call = reflect(stranger)
    with contextlib.suppress(grpc.aio.AioRpcError, InvalidStateError):
        await call.done_writing()
    assert await why(call.read()) == "UNAUTHENTICATED"


@pytest.mark.parametrize("node_header", [[], [("sojourn-node", "")], [("sojourn-node", "wrong")]])
async def test_the_node_service_is_not_for_clients(site, node_header):
    client = site["acme"]
    request = pb.DeliverRequest(tenant="acme", session_id="s", delete=True)
    deliver = node_pb2_grpc.NodeServiceStub(client.channel).Deliver
    assert await why(deliver(request, metadata=client.metadata + node_header)) == "UNAUTHENTICATED"
    assert (await client.session()).id == "s"
