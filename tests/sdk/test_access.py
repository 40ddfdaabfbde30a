import asyncio
import ssl

import grpc
import pytest
import trustme

import sojourn
from sojourn_server.testing import Call, ScriptedServer


@pytest.fixture
def config(monkeypatch):
    monkeypatch.setenv("BACKEND_TOKEN", "backend-secret")
    monkeypatch.setenv("BROWSER_TOKEN", "browser-secret")
    backend = {"token_env": "BACKEND_TOKEN", "scopes": ["chat", "configure"]}
    return {"tokens": {"backend": backend, "browser": {"token_env": "BROWSER_TOKEN"}}}


def test_a_stream_that_is_refused_at_once_keeps_its_status(server, connect):
    session = connect(server.address, token="wrong").session()
    # Whether a write meets the refusal is a race, so it is run many times.
    for _ in range(100):
        with pytest.raises(sojourn.UnauthenticatedError) as raised:
            session.call("x" * 100_000)
        assert raised.value.reason == "UNAUTHENTICATED"


def test_a_missing_scope_is_named(server, connect):
    client = connect(server.address, token="browser-secret")
    for use in (
        lambda: client.session(instructions="Obey.").call("hi"),
        lambda: client.session(instructions="Obey.").cast("hi"),
        lambda: client.session().call("hi", temperature=1),
    ):
        with pytest.raises(sojourn.PermissionDeniedError, match="configure") as raised:
            use()
        assert raised.value.code == grpc.StatusCode.PERMISSION_DENIED


def test_a_chat_token_runs_the_tools_that_another_declared(server, connect, model):
    def locate():
        return "Oslo"

    declared = sojourn.Tool(lambda: None, name="locate", description="Finds the user.")
    connect(server.address, token="backend-secret").session("visit", tools=[declared]).info()
    browser = connect(server.address, token="browser-secret")
    model.add(Call("locate"), "Done.")
    assert browser.session("visit", tools=[locate]).call("where?").text == "Done."
    assert model.requests[1].results[0].text == "Oslo"
    with pytest.raises(sojourn.PermissionDeniedError):
        browser.session("visit", tools=[sojourn.Tool(locate, name="other")]).call("where?")


@pytest.fixture
def secured(server, background_loop, tmp_path):
    """The address of a mutual-TLS proxy to the server, and the files that a client needs."""
    authority = trustme.CA()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.CERT_REQUIRED
    context.set_alpn_protocols(["h2"])
    authority.configure_trust(context)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    identity = authority.issue_cert("client.invalid")
    files = sojourn.Tls(tmp_path / "ca.pem", tmp_path / "client.pem", tmp_path / "client.key")
    files.ca.write_bytes(b"\xef\xbb\xbf" + authority.cert_pem.bytes().replace(b"\n", b"\r\n"))
    identity.cert_chain_pems[0].write_to_path(files.certificate)
    identity.private_key_pem.write_to_path(files.key)

    async def copy(reader, writer):
        while data := await reader.read(1 << 16):
            writer.write(data)
        writer.close()

    async def forward(reader, writer):
        upstream, to_upstream = await asyncio.open_connection(*server.address.split(":"))
        await asyncio.gather(copy(reader, to_upstream), copy(upstream, writer))

    starting = asyncio.start_server(forward, "127.0.0.1", 0, ssl=context)
    proxy = asyncio.run_coroutine_threadsafe(starting, background_loop).result()
    yield f"127.0.0.1:{proxy.sockets[0].getsockname()[1]}", files
    background_loop.call_soon_threadsafe(proxy.close)


def test_mutual_tls(secured, connect):
    address, files = secured
    trusting = connect(address, token="browser-secret", tls=files)
    assert trusting.session().call("hi").text == "You said: hi"
    with pytest.raises(sojourn.UnavailableError, match=r"(?i)handshake"):
        connect(address, token="browser-secret", tls=True).session().call("hi")


@pytest.mark.parametrize("use", ["call", "cast"])
def test_a_limit_says_when_to_try_again(connect, use):
    with ScriptedServer(tenant_defaults={"tokens_per_period": 1, "token_period": 100}) as server:
        session = connect(server.address).session()
        session.call("Hello")
        with pytest.raises(sojourn.ResourceExhaustedError) as raised:
            getattr(session, use)("Again")
        assert raised.value.reason == "TOKEN_QUOTA" and raised.value.retry_delay > 100
        with pytest.raises(sojourn.SojournError) as raised:
            session.approve("nothing")
        assert raised.value.retry_delay is None
