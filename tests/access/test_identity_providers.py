"""Tokens in the shapes that identity providers give them, and what each comes to."""

import grpc
import pytest

from sojourn_server.errors import StartupError
from tests.access.support import ALL, fault, why
from tests.harness import reason

USERS = {"default_scopes": ["user"]}
STAFF = ["chat", "admin"]
# The settings, an end user's claims, and a backend's.
PROVIDERS = {
    "auth0": (
        USERS | {"tenant_claim": "https://shop.example/org.id", "scopes_claim": "permissions"},
        {"https://shop.example/org": {"id": "acme"}, "scope": "openid profile email"},
        {
            "https://shop.example/org": {"id": "acme"},
            "permissions": ["sojourn:chat", "sojourn:admin"],
        },
    ),
    "okta": (
        USERS | {"owner_claim": "uid", "scopes": {"agents.manage": STAFF}},
        {"sub": "ann@shop.example", "uid": "ann", "scp": ["openid", "email"]},
        {"scp": ["agents.manage"]},
    ),
    "entra": (
        {
            "tenant_claim": "tid",
            "owner_claim": "oid",
            "scopes_claim": ["scp", "roles"],
            "scopes": {"access_as_user": ["user"], "Agents.Manage": STAFF},
        },
        {"sub": "pairwise", "oid": "ann", "tid": "acme", "scp": "access_as_user User.Read"},
        {"tid": "acme", "roles": ["Agents.Manage"]},
    ),
    "keycloak": (
        {"scopes_claim": "resource_access.shop.web.roles", "scopes": {"staff": STAFF}},
        {"resource_access": {"shop.web": {"roles": ["user", "admin"]}}},
        {"resource_access": {"shop.web": {"roles": ["staff"]}}},
    ),
    "cognito": (
        USERS
        | {
            "audience_claim": "client_id",
            "scopes_claim": "cognito:groups",
            "scopes": {"ops": STAFF},
        },
        {"without": ["aud"], "client_id": "sojourn", "scope": "aws.cognito.signin.user.admin"},
        {"without": ["aud"], "client_id": "sojourn", "cognito:groups": ["ops"]},
    ),
    "firebase": (
        USERS
        | {"tenant_claim": "firebase.tenant", "scopes_claim": "roles", "scopes": {"ops": STAFF}},
        {"firebase": {"tenant": "acme"}, "admin": True},
        {"firebase": {"tenant": "acme"}, "roles": ["ops"]},
    ),
    "clerk": (
        USERS | {"audience_claim": "azp", "tenant_claim": "o.id", "scopes": {"ops": STAFF}},
        {
            "without": ["aud"],
            "azp": "sojourn",
            "sid": "sess_1",
            "o": {"id": "acme", "rol": "admin"},
        },
        {"without": ["aud"], "azp": "sojourn", "o": {"id": "acme"}, "scope": "ops"},
    ),
    "supabase": (
        USERS | {"scopes_claim": "app_metadata.roles", "scopes": {"ops": STAFF}},
        {"role": "authenticated", "session_id": "1", "user_metadata": {"roles": ["ops"]}},
        {"app_metadata": {"roles": ["ops"]}},
    ),
}


async def standing(client):
    """What a token amounts to, from what it makes of a session of its own."""
    try:
        session = (await client.CreateSession()).session
    except grpc.aio.AioRpcError as error:
        return reason(error)
    return "backend" if session.agent.profile.model else f"user {session.owner}"


@pytest.mark.parametrize("provider", PROVIDERS)
async def test_a_providers_users_and_backends_are_told_apart(start, issuer, provider):
    settings, user, backend = PROVIDERS[provider]
    site = await start(jwt=issuer.plain_config(**settings))
    assert await standing(site.bearing(issuer.token(**{"sub": "ann"} | user))) == "user ann"
    (session,) = (await site.bearing(issuer.token(**backend)).ListSessions()).sessions
    assert session.owner == "ann" and session.agent.profile.model


async def test_no_name_of_the_providers_and_no_absence_gives_power(start, issuer):
    site = await start(jwt=issuer.plain_config(scopes={"staff": ALL}))
    for claims in (
        {},
        *({"scope": s} for s in ("", "openid", ALL, "sojourn:operate sojourn:work")),
    ):
        client = site.bearing(issuer.token(sub="ann", **claims))
        for call in (client.CreateSession, client.ListSessions, client.DeliverDue):
            refused = await fault(call())
            assert refused.reason == "MISSING_SCOPE" and "[jwt.scopes]" in refused.message


async def test_with_no_mapping_the_servers_own_names_count(start, issuer):
    site = await start(jwt=issuer.plain_config())
    assert await standing(site.bearing(issuer.token(sub="ann", scope=ALL))) == "backend"
    assert await why(site.bearing(issuer.token(sub="ann")).run("hi")) == "MISSING_SCOPE"


async def test_no_mix_of_scopes_or_claims_widens_a_token(start, issuer):
    site = await start(jwt=issuer.plain_config(scopes={"staff": ALL, "audit": ["review"]}))
    assert await standing(site.bearing(issuer.token(sub="ann", scope="staff user"))) == "user ann"
    backend = site.bearing(issuer.token(scope="staff"))
    await backend.run("hi", owner="ann")
    for claims in ({}, {"scope": "chat"}, {"scope": "staff"}, {"scope": "user", "sub": "ann"}):
        confined = site.bearing(issuer.token(session="s", **claims))
        assert not (await confined.run("hi")).session.agent.profile.model
        assert (await confined.ListTurns(session_id="s")).turns[-1].input.text == "hi"
        assert await why(confined.DeleteSession(session_id="s")) == "TOKEN_RESTRICTED"
    for scope in ("audit", "openid"):
        assert (
            await why(site.bearing(issuer.token(session="s", scope=scope)).run("hi"))
            == "MISSING_SCOPE"
        )
    other = site.bearing(issuer.token(session="s", scope="user", sub="bob"))
    assert await why(other.session()) == "SESSION_NOT_FOUND"


async def test_a_providers_own_user_role_can_be_given_no_meaning(start, issuer):
    site = await start(jwt=issuer.plain_config(scopes={"user": [], "staff": ALL}))
    assert await standing(site.bearing(issuer.token(sub="ann", scope="staff user"))) == "backend"


async def test_a_token_with_a_doubtful_claim_is_refused(start, issuer):
    claims = {"owner_claim": "email", "audience_claim": "azp", "session_claim": "app.session"}
    site = await start(jwt=issuer.plain_config(**USERS, **claims))
    good = {"azp": "sojourn", "email": "ann@shop.example", "email_verified": True}
    assert await standing(site.bearing(issuer.token(**good))) == "user ann@shop.example"
    for change, cause in [
        ({"without": ["email"]}, "who the user is"),
        ({"email": ""}, "email"),
        ({"email_verified": False}, "not verified"),
        ({"email_verified": "false"}, "not verified"),
        ({"azp": "another"}, "audience"),
        ({"without": ["azp"]}, "audience"),
        ({"app": "session"}, "must be an object"),
        ({"scp": 7}, "scp"),
    ]:
        refused = await fault(site.bearing(issuer.token(**good | change)).CreateSession())
        assert refused.reason == "UNAUTHENTICATED" and cause in refused.message


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"scopes": {"ops": ["operate"]}}, "operate"),
        ({"default_scopes": ["usr"]}, "usr"),
        ({"user_agents": ["suport"]}, "agents.suport"),
    ],
)
async def test_a_wrong_mapping_stops_the_server(start, issuer, settings, cause):
    with pytest.raises(StartupError, match=cause):
        await start(jwt=issuer.plain_config(**settings))


async def test_a_configured_token_cannot_be_an_end_users(start):
    with pytest.raises(StartupError, match="is for JWTs"):
        await start(tokens={"widget": {"scopes": ["user"]}})
