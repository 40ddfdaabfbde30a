import asyncio
import json
import subprocess
import sys
import time

import grpc
import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ed25519, rsa

from sojourn_server.config import load
from sojourn_server.errors import Code, StartupError
from tests.access.support import ALL, fault, why
from tests.harness import insist


async def test_claims_give_the_tenant_the_scopes_and_the_name(start, issuer):
    site = await start(jwt=issuer.config(tenant_claim="org", scopes_claim="scp"))
    user = site.bearing(issuer.token(org="a", sub="user-7"))
    await user.run("hi")
    assert "user-7" in {event.actor for event in await user.events()}
    assert await why(user.ListSessions()) == "MISSING_SCOPE"
    for scopes in ("openid admin", ["admin"]):
        assert (await site.bearing(issuer.token(org="a", scp=scopes)).ListSessions()).sessions
    assert await why(site.bearing(issuer.token(org="b")).session()) == "SESSION_NOT_FOUND"
    for agents in ([], ["other"]):
        limited = site.bearing(issuer.token(org="a", agents=agents))
        assert await why(limited.CreateSession()) == "TOKEN_RESTRICTED"
    assert issuer.fetches == 1


async def test_a_token_that_is_not_wholly_right_is_refused_with_the_cause(start, issuer):
    site = await start(jwt=issuer.config())
    await site.bearing(issuer.token()).CreateSession()
    issuer.add_key("unlisted")
    claims = jwt.decode(issuer.token(), options={"verify_signature": False})
    for token, cause in [
        (issuer.token(iss="another"), "issuer"),
        (issuer.token(iss="issuer"), "issuer"),
        (issuer.token(aud="another"), "Audience"),
        *((issuer.token(without=[claim]), claim) for claim in ("iss", "aud", "exp", "tenant")),
        (issuer.token(exp=time.time() - 2), "expired"),
        (issuer.token(exp=1), "expired"),
        (issuer.token(exp=float("inf")), "exp"),
        (issuer.token(nbf=time.time() + 3600), "not yet valid"),
        (issuer.token("unlisted"), "does not list"),
        (issuer.token("unlisted", kid="first"), "Signature"),
        (jwt.encode(claims, None, "none", {"kid": "first"}), "algorithm"),
        (jwt.encode(claims, "a shared secret" * 3, "HS256", {"kid": "first"}), "algorithm"),
        *((issuer.token(tenant=bad), "tenant") for bad in ("", 7, "a\0b", "\ud800", "x" * 257)),
        *((issuer.token(session=bad), "session") for bad in ("", None, ["s"])),
        *((issuer.token(agents=bad), "agents") for bad in (None, [1], {})),
        ("a.b.c", "valid token"),
    ]:
        refused = await fault(site.bearing(token).CreateSession())
        assert refused.code == Code.UNAUTHENTICATED and cause in refused.message
        assert token not in refused.message


async def test_a_token_for_one_session_uses_it_and_makes_none(start, issuer):
    site = await start(jwt=issuer.config())
    confined = site.bearing(issuer.token(session="s", scope=ALL))
    assert await why(confined.run("hi")) == "TOKEN_RESTRICTED"
    assert await why(confined.attach("s", agent={})) == "TOKEN_RESTRICTED"
    assert await why(confined.CreateSession(session_id="s")) == "TOKEN_RESTRICTED"
    await site.bearing(issuer.token()).CreateSession(session_id="s")
    assert (await confined.run("hi")).turn.result.text == "You said: hi"
    assert (await confined.attach("s", agent={})).session.id == "s"
    assert await why(confined.attach()) == "TOKEN_RESTRICTED"
    assert await why(confined.ForkSession(session_id="s")) == "TOKEN_RESTRICTED"


async def test_streams_end_when_their_token_expires(start, issuer):
    site = await start(jwt=issuer.config(), tenant_defaults={"max_streams": 3})
    lasting = site.bearing(issuer.token(exp=10**30))
    await lasting.CreateSession(session_id="s")
    brief = site.bearing(issuer.token(exp=int(time.time()) + 3))
    stream, watch = await brief.attach("s"), brief.WatchSession(session_id="s")
    await watch.read()
    unattached = brief.stub.Converse(metadata=brief.metadata)
    ends = await asyncio.gather(*(why(call.read()) for call in (stream, watch, unattached)))
    assert ends == ["TOKEN_EXPIRED"] * 3
    assert (await lasting.attach("s")).session.id == "s"


async def test_keys_rotate_without_a_restart(start, issuer):
    site = await start(jwt=issuer.config(keys_min_age=0.01))
    old = site.bearing(issuer.token())
    await old.CreateSession()
    issuer.keys.clear()
    issuer.add_key("second")
    await insist(
        site.bearing(issuer.token("second")).CreateSession, grpc.StatusCode.UNAUTHENTICATED
    )
    assert await why(old.CreateSession()) == "UNAUTHENTICATED"


async def test_a_withdrawn_key_stops_working_when_the_keys_have_aged(start, issuer):
    site = await start(jwt=issuer.config(keys_min_age=1e-6, keys_max_age=1e-6))
    old = site.bearing(issuer.token())
    await old.CreateSession()
    issuer.add_key("first")
    assert await why(old.CreateSession()) == "UNAUTHENTICATED"


async def test_unknown_keys_do_not_flood_the_provider(start, issuer):
    site = await start(jwt=issuer.config(keys_min_age=600))
    clients = [site.bearing(issuer.token(kid=f"key-{n}")) for n in range(10)]
    for _ in range(2):
        reasons = await asyncio.gather(*(why(client.CreateSession()) for client in clients))
        assert set(reasons) == {"UNAUTHENTICATED"}
    assert issuer.fetches == 1


async def test_an_outage_of_the_provider_keeps_known_keys_and_asks_others_to_retry(start, issuer):
    issuer.status = 503
    site = await start(jwt=issuer.config(keys_min_age=1e-6, keys_max_age=1e-6))
    client = site.bearing(issuer.token())
    refused = await fault(client.CreateSession())
    assert (refused.code, refused.reason) == (Code.UNAVAILABLE, "KEYS_UNAVAILABLE")
    issuer.status = 200
    await client.CreateSession()
    issuer.status = 503
    await client.CreateSession()
    assert issuer.fetches == 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_keys_of_each_kind_can_come_from_a_file(start, issuer, tmp_path, encoding):
    issuer.add_key("rsa", rsa.generate_private_key(65537, 2048), "RS256")
    issuer.add_key("edwards", ed25519.Ed25519PrivateKey.generate(), "EdDSA")
    (file := tmp_path / "keys.json").write_text(issuer.key_set() + "\r\n", encoding)
    site = await start(jwt=issuer.config(jwks=str(file), default_tenant="acme"))
    for key in issuer.keys:
        await site.bearing(issuer.token(key, without=["tenant"])).CreateSession()


async def test_a_token_need_not_name_the_only_key(start, issuer):
    site = await start(jwt=issuer.config())
    assert (await site.bearing(issuer.token(without=["kid"])).CreateSession()).session.id


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        ("-----BEGIN PUBLIC KEY-----", "not a JSON key set"),
        ("[]", "not a JSON key set"),
        ('{"keys": []}', "no public"),
        (json.dumps({"keys": [{"kty": "oct", "k": "c2VjcmV0" * 8}]}), "no public"),
    ],
)
async def test_a_bad_key_file_stops_the_start(start, issuer, tmp_path, content, cause):
    if content:
        (tmp_path / "keys.json").write_text(content)
    with pytest.raises(StartupError, match=f"jwt.jwks: .*keys.json .*{cause}"):
        await start(jwt=issuer.config(jwks=str(tmp_path / "keys.json")))


def test_keys_are_not_fetched_in_clear_text_from_another_machine(issuer):
    with pytest.raises(StartupError, match="https"):
        load({"jwt": issuer.config(jwks="http://keys.invalid/keys")})


def test_a_server_without_jwts_does_not_import_their_libraries():
    code = "import sys, sojourn_server.server; print({'jwt', 'cryptography'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
