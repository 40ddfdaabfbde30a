"""Tokens, limits and certificates."""

import asyncio

import grpc
import pytest
import trustme

import sojourn
from sojourn import v1 as pb
from sojourn_server.testing import Gate, Reply
from tests.access.support import Issuer, fault, why
from tests.harness import reason, refusal, send, until
from tests.reload.support import ending, said, still_works

REVOKED, CHANGED = ("UNAUTHENTICATED", "TOKEN_REVOKED"), ("UNAVAILABLE", "TOKEN_CHANGED")


async def test_only_the_streams_of_revoked_and_narrowed_tokens_end(start):
    both = {"scopes": ["chat", "review"]}
    names = "same", "wider", "removed", "rotated", "fewer_scopes", "fewer_agents", "moved"
    site = await start(tokens=dict.fromkeys(names, both))
    streams = {name: await site.bearing(name).attach(name, agent={}) for name in names}
    (site.folder / "rotated.token").write_bytes(b"\xef\xbb\xbfa-new-secret\r\n")
    tokens = {
        **dict.fromkeys(("same", "rotated", "added"), both),
        "wider": {"scopes": ["chat", "review", "admin"]},
        "fewer_scopes": {},
        "fewer_agents": both | {"agents": ["default"]},
        "moved": both | {"tenant": "other"},
    }
    await site.reload(tokens=tokens)
    assert [await ending(streams[name]) for name in names[2:]] == [REVOKED] * 2 + [CHANGED] * 3
    assert await still_works(streams["same"]) and await still_works(streams["wider"])
    for token in ("removed", "rotated"):
        assert await why(site.bearing(token).CreateSession()) == "UNAUTHENTICATED"
    for token in ("added", "a-new-secret"):
        assert await said(site.bearing(token))


async def test_the_first_token_ends_the_streams_that_had_none(start):
    site = await start()
    stream = await site.client.attach("s", agent={})
    await site.reload(tokens={"a": {}})
    assert await ending(stream) == REVOKED


async def test_a_second_tenant_takes_the_server_from_the_first_ones_admin(start):
    tokens = {"a": {"scopes": ["admin", "chat"]}}
    site = await start(tokens=tokens)
    await site.bearing("a").ReloadConfig()
    await site.reload(tokens=tokens | {"b": {"tenant": "other"}})
    assert await why(site.bearing("a").ReloadConfig()) == "MISSING_SCOPE"
    assert await said(site.bearing("a")) and await said(site.bearing("b"))


async def test_the_sdk_goes_on_with_a_narrowed_token(start):
    gate = Gate()
    site = await start([Reply(["A ", gate, "reply."])], tokens={"a": {"scopes": ["chat", "admin"]}})
    async with sojourn.AsyncClient(site.server.address, token="a") as client:
        reply = asyncio.create_task(client.session().call("hi"))
        await gate.reached
        await site.reload(tokens={"a": {}})
        gate.open()
        assert (await reply).text == "A reply."


async def test_a_request_that_was_held_back_gains_nothing_from_its_old_token(start):
    site = await start(tokens={"a": {}, "b": {}})
    client = site.bearing("a")
    path = "/sojourn.v1.SessionService/CreateSession"
    call = client.channel.stream_unary(path)(metadata=client.metadata, wait_for_ready=True)
    # This call follows on the same connection, so the first has been let in when it returns.
    await client.channel.channel_ready()
    await said(client)
    await site.reload(tokens={"b": {}})
    await call.write(pb.CreateSessionRequest(session_id="late").SerializeToString())
    assert reason(await refusal(call)) == "TOKEN_REVOKED"


async def test_jwt_streams_end_when_their_key_or_their_scope_goes(start, tmp_path):
    with Issuer() as issuer:
        issuer.add_key("second")
        (keys := tmp_path / "keys.json").write_text(issuer.key_set())
        scopes = {"staff": ["chat", "review"], "guest": ["chat"]}
        jwt = issuer.plain_config(jwks=str(keys), scopes=scopes)
        site = await start(jwt=jwt)
        tokens = {
            "user": issuer.token("second", sub="ann", scope="user"),
            "staff": issuer.token(scope="staff"),
            "guest": issuer.token(scope="guest"),
        }
        streams = {n: await site.bearing(t).attach(n, agent={}) for n, t in tokens.items()}
        await site.reload(jwt=jwt)
        assert await still_works(streams["staff"])
        del issuer.keys["second"]
        keys.write_text(issuer.key_set())
        await site.reload(jwt=jwt | {"scopes": scopes | {"staff": ["chat"]}})
        assert [await ending(streams[name]) for name in ("user", "staff")] == [REVOKED, CHANGED]
        assert await still_works(streams["guest"])


async def test_new_jwt_settings_keep_the_keys_of_a_provider_that_is_down(start):
    with Issuer() as issuer:
        site = await start(jwt=issuer.config())
        stream = await site.bearing(issuer.token(scope="chat")).attach("s", agent={})
        issuer.status = 503
        await site.reload(jwt=issuer.config(default_tenant="acme"))
        assert await still_works(stream)


async def test_a_rate_limit_remembers_what_was_spent_and_refills_at_its_new_rate(start):
    slow = {"requests_per_second": 0.001, "request_burst": 1}
    site = await start()
    await site.reload(tenant_defaults=slow)
    await site.client.CreateSession()
    await site.reload(tenant_defaults=slow, agent={"instructions": "New."})
    assert (await fault(site.client.CreateSession())).retry_delay > 500
    await site.reload(tenant_defaults=slow | {"requests_per_second": 0.1})
    assert (await fault(site.client.CreateSession())).retry_delay <= 10


async def test_a_lower_limit_on_streams_drops_none_and_a_higher_one_admits_more(start):
    site = await start()
    streams = [await site.client.attach(name, agent={}) for name in "ab"]
    await site.reload(max_streams=1)
    assert await why(site.client.attach("c", agent={})) == "OVERLOADED"
    assert [await still_works(stream) for stream in streams] == [True, True]
    await site.reload(max_streams=3)
    await site.client.attach("c", agent={})


async def test_a_higher_limit_on_running_turns_starts_those_that_wait(start):
    gate = Gate()
    step = {"participant": "default", "task": "Do it."}
    config = {"workflows": {"flow": {"steps": dict.fromkeys("abc", step)}}}
    site = await start(lambda _: Reply("Hi.", hold=gate), max_running_turns=1, **config)
    await site.client.StartWorkflow(name="flow")
    await gate.reached
    assert await why(site.client.run("hi")) == "OVERLOADED"
    await site.reload(max_running_turns=10, **config)
    async with asyncio.timeout(20):
        await until(lambda: len(site.model.requests) == 3)
    gate.open()


@pytest.mark.parametrize(
    ("limits", "refused"),
    [({"max_stored_bytes": 1}, "STORAGE_QUOTA"), ({"tokens_per_period": 1}, "TOKEN_QUOTA")],
)
async def test_a_quota_comes_and_goes(start, limits, refused):
    site = await start(tenant_defaults={"tokens_per_period": 10**9})
    await said(site.client, session_id="s")
    await said(site.client, session_id="s")
    await site.reload(tenant_defaults=limits)
    assert await why(site.client.submit(send("hi"))) == refused
    await site.reload()
    assert await said(site.client, session_id="s")


async def test_new_connections_get_a_new_certificate_and_old_ones_stay(start, tmp_path):
    tls = {"certificate": str(tmp_path / "certificate"), "key": str(tmp_path / "key")}

    def issue(*, with_key=True):
        issued = (authority := trustme.CA()).issue_cert("127.0.0.1")
        issued.cert_chain_pems[0].write_to_path(tls["certificate"])
        if with_key:
            issued.private_key_pem.write_to_path(tls["key"])
        return grpc.ssl_channel_credentials(authority.cert_pem.bytes())

    async def connects(trust):
        try:
            await site.bearing(None, credentials=trust).stub.CreateSession(
                pb.CreateSessionRequest()
            )
        except grpc.aio.AioRpcError:
            return False
        return True

    old = issue()
    site = await start(tls=tls)
    stream = await site.bearing(None, credentials=old).attach("s", agent={})
    issue(with_key=False)
    assert "do not match" in (await site.faults(tls=tls))[0] and await connects(old)
    new = issue()
    assert set((await site.reload(tls=tls)).changed) == set(tls.values())
    assert await connects(new) and await connects(new) and not await connects(old)
    assert await still_works(stream)
