"""Any node takes any call. Here `a` holds the sessions, and the calls go to `b`."""

import asyncio

import grpc
import pytest
import trustme

from sojourn import v1 as pb
from sojourn.v1 import service_pb2
from tests.access.support import Issuer
from tests.cluster.support import holders
from tests.conversation.support import MIB, held_reply, mid_reply, refused, to_end
from tests.harness import Client, command, insist, kinds, refusal, send, steer, until
from tests.history.support import PNG, export, import_, read_blob, show

METHODS = service_pb2.DESCRIPTOR.services_by_name["SessionService"].methods_by_name
TOKENS = """
    tokens.ann = { token_env = "ANN", tenant = "acme", scopes = ["chat", "admin"] }
    tokens.bob = { token_env = "BOB", tenant = "acme" }
    tokens.rival = { token_env = "RIVAL", tenant = "rival" }
"""
SECRETS = {name.upper(): f"{name}-secret" for name in ("ann", "bob", "rival")}


async def test_every_rpc_gives_the_same_answer_on_the_other_node(nodes, store):
    a, b = await nodes()
    blob_id = (await show(a.client)).input.attachments[0].blob_id
    await a.client.CreateSession(session_id="made")
    await a.client.StartWorkflow(name="flow", session_id="w")
    await a.client.until(lambda session: session.status == pb.SESSION_STATUS_FINISHED, "w")
    s, anchor = {"session_id": "s"}, command("mark", anchor={"label": "here"})
    repeatable = {
        "Submit": s | {"command": anchor},
        "RunTurn": s | {"input": {"text": "hi"}, "command_id": "hi"},
        "CreateSession": {"session_id": "made"},
        "ForkSession": s | {"new_session_id": "fork"},
        "StartWorkflow": {"name": "flow", "session_id": "w"},
        "GetWorkflow": {"session_id": "w"},
        "SearchSession": s | {"query": "look"},
        "SearchSessions": {"query": "look", "workflows": True},
        "DeleteMemories": {"scope": "agent/default"},
        **dict.fromkeys(("ListSessions", "ListMemories", "ListUsage", "DeliverDue"), {}),  # noqa: RUF024
        **dict.fromkeys(("GetSession", "ListTurns", "ListEvents", "ListTools"), s),
        **dict.fromkeys(("PreviewRequest", "PreviewUpdate", "ListAnchors", "ListLoops"), s),
    }
    for rpc, fields in repeatable.items():
        _, there, here = [await getattr(node.client, rpc)(**fields) for node in (b, a, b)]
        assert here == there, rpc
    streamed = {"WatchSession": s | {"after_seq": 0}, "WatchSessions": {}}
    for rpc, fields in streamed.items():
        assert await getattr(b.client, rpc)(**fields).read(), rpc
    journal = (await b.client.ListEvents(**s)).events
    reply = next(event.seq for event in journal if event.HasField("assistant_message"))
    assert (await b.client.ReadModelRequest(**s, seq=reply).read()).request.exact
    assert await read_blob(b.client, blob_id) == PNG
    assert (await import_(b.client, await export(b.client), "copy")).id == "copy"
    events = (await b.client.ListEvents(session_id="copy")).events
    first_message = next(event.seq for event in events if event.HasField("turn_queued"))
    held = [await refused(n.client.GetHeldReply(**s, wait_id="none")) for n in (a, b)]
    assert held[0] == held[1]
    stream = await b.client.attach("s")
    assert holders(store)["s"] == a.address

    redacted = await b.client.RedactMessage(session_id="copy", seq=first_message)
    assert redacted.redactions[0].session_id == "copy"
    assert (await b.client.Erase(owner="nobody")).sessions == 0
    await b.client.DeleteSession(**s)
    assert await refused(to_end(stream)) == ("NOT_FOUND", "SESSION_DELETED")
    others = {"ReadBlob", "ExportSession", "ImportSession", "GetHeldReply", "DeleteSession"}
    assert len((await b.client.ReloadConfig()).nodes) == 2
    others |= {"ReloadConfig", "ReadModelRequest"}
    assert {*repeatable, *streamed, *others, "Converse", "Work", "Erase", "RedactMessage"} == set(
        METHODS
    )


async def test_a_forwarded_stream_carries_deltas_commands_and_a_half_close(nodes, model):
    a, b = await nodes()
    direct, _ = await mid_reply(a.client, model, send("a story"))
    stream = await b.client.attach("s", after_seq=0)
    await stream.until(lambda: stream.preview == "Once ")
    gate = held_reply(model)
    assert (await stream.submit(steer("shorter"))).turn == 1
    await stream.call.done_writing()
    await gate.reached
    gate.open()
    await to_end(stream)
    await direct.result()
    assert await stream.call.code() == grpc.StatusCode.OK
    assert stream.events == direct.events and kinds(stream.events)[-1] == "turn_finished"


async def test_hanging_up_on_one_node_lets_the_other_hibernate_the_session(nodes, store):
    a, b = await nodes("hibernate_after = 0")
    calls = [(await node.client.attach("s", agent={})).call for node in (a, b)]
    calls.append(watch := b.client.WatchSession(session_id="s"))
    await watch.read()
    assert not (await b.client.session()).hibernated
    for call in calls:
        call.cancel()
    await b.client.until(lambda session: session.hibernated)
    await b.client.attach("s")
    assert holders(store) == {"s": b.address}


async def test_refusals_and_large_messages_come_through_as_they_are(nodes):
    a, b = await nodes("max_queued_turns = 1")
    await a.client.run("pay 1", command_id="first")
    await a.client.submit(send("queued"))

    async def bad_frame(client):
        call = client.channel.stream_stream("/sojourn.v1.SessionService/Converse")()
        await call.write(pb.ConverseRequest(attach={"session_id": "s"}).SerializeToString())
        await call.read()
        await call.write(b"\xff\xff")
        await call.read()

    for attempt, reason in (
        (lambda client: client.submit(send("other", "first")), "COMMAND_ID_REUSED"),
        (lambda client: client.submit(send("one too many")), "QUEUE_FULL"),
        (lambda client: client.attach("s", after_seq=999), "CURSOR_PAST_END"),
        (lambda client: client.CreateSession(session_id="s", metadata={"a": ""}), "SESSION_EXISTS"),
        (bad_frame, "BAD_REQUEST"),
    ):
        there, here = [await refusal(attempt(node.client)) for node in (a, b)]
        assert (here.code(), here.details()) == (there.code(), there.details())
        assert (await refused(attempt(b.client)))[1] == reason

    await b.client.submit(command(cancel={"clear_queue": True}))
    turn = await show(b.client, data := b"x" * 8 * MIB, "application/zip")
    assert await read_blob(b.client, turn.input.attachments[0].blob_id) == data


async def test_the_holder_sees_the_caller_and_not_the_node(nodes):
    a, b = await nodes(TOKENS, env=SECRETS, token="ann-secret")
    await a.client.run("pay 1")
    (wait,) = (await a.client.session()).waits
    async with Client(b.address, "bob-secret") as bob, Client(b.address, "rival-secret") as rival:
        stream = await bob.attach("s")
        approval = command(review={"wait_id": wait.id, "decision": pb.DECISION_APPROVE})
        assert (await stream.submit(approval)).failure.reason == "MISSING_SCOPE"
        acks = [await stream.submit(send("one")), await bob.submit(send("two"))]
        assert await refused(rival.submit(send("three"))) == ("NOT_FOUND", "SESSION_NOT_FOUND")
    events = await a.client.events()
    assert [events[ack.seq - 1].actor for ack in acks] == ["bob", "bob"]


async def test_an_end_user_gets_the_conversation_view_through_any_node(nodes):
    with Issuer() as issuer:
        jwt = "".join(f'jwt.{k} = "{issuer.config()[k]}"\n' for k in ("issuer", "audience", "jwks"))
        a, b = await nodes(TOKENS + jwt, env=SECRETS, token=issuer.token(sub="eve", scope="user"))
        held = await a.client.attach("s", agent={})
        far = await b.client.attach("s")
        response = await b.client.run("count private")
        await asyncio.gather(held.result(), far.result())
        assert response.session.owner == "eve" and response.session.agent == pb.AgentSpec(
            name="default"
        )
        assert far.events == held.events == (await b.client.events())[1:]
        calls = [call for event in far.events for call in event.assistant_message.tool_calls]
        assert [(call.name, call.arguments_json) for call in calls] == [("count", "")]
        assert [session.id for session in (await b.client.ListSessions()).sessions] == ["s"]
        async with Client(b.address, issuer.token(sub="dan", scope="user")) as dan:
            assert await refused(dan.run("hi")) == ("NOT_FOUND", "SESSION_NOT_FOUND")
        await b.client.DeleteSession(session_id="s")
        assert await refused(a.client.session()) == ("NOT_FOUND", "SESSION_NOT_FOUND")


def tls(folder, authority, **more):
    """The [tls] section of nodes on loopback, and credentials for a client."""
    issued = authority.issue_cert("127.0.0.1")
    pems = {"certificate": issued.cert_chain_pems[0], "key": issued.private_key_pem, **more}
    for key, pem in pems.items():
        pem.write_to_path(folder / key)
    identity = issued.private_key_pem.bytes(), issued.cert_chain_pems[0].bytes()
    credentials = grpc.ssl_channel_credentials(authority.cert_pem.bytes(), *identity)
    return "".join(f'tls.{key} = "../{key}"\n' for key in pems), credentials


@pytest.mark.parametrize("trust", [[], ["node_ca"], ["client_ca"]], ids=["shared", "tls", "mutual"])
async def test_nodes_reach_each_other_over_tls(nodes, tmp_path, trust):
    authority = trustme.CA()
    config, credentials = tls(tmp_path, authority, **dict.fromkeys(trust, authority.cert_pem))
    a, b = await nodes(config, credentials=credentials)
    await a.client.run("one")
    assert (await b.client.run("two")).turn.number == 2
    assert (await (await b.client.attach("s")).submit(send("three"))).turn == 3


async def test_a_node_sends_nothing_to_one_that_it_does_not_trust_and_logs_why(nodes, tmp_path):
    config, credentials = tls(tmp_path, trustme.CA(), node_ca=trustme.CA().cert_pem)
    a, b = await nodes(config, credentials=credentials)
    await a.client.run("one")
    assert await refused(b.client.run("two")) == ("UNAVAILABLE", "NODE_UNREACHABLE")
    await until(lambda: "another node does not answer" in b.log)
    assert "CERTIFICATE_VERIFY_FAILED" in b.log


async def test_nodes_that_create_and_use_one_session_at_once_write_one_journal(nodes):
    pair = await nodes("hibernate_after = 0")

    async def talk(node, name):
        return [
            (await insist(lambda i=i: node.client.run("hi", command_id=f"{name}{i}"))).turn.number
            for i in range(15)
        ]

    first, second = await asyncio.gather(*map(talk, pair, "ab"))
    assert sorted(first + second) == list(range(1, 31))
