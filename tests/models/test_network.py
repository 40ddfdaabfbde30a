"""Credentials, connections, proxies and TLS, all on loopback."""

import asyncio
import contextlib
import ssl

import pytest
import trustme

from sojourn_server.errors import StartupError
from sojourn_server.models import ModelError
from sojourn_server.testing import Reply, ScriptedModel
from tests.models.support import Recorder, prompt


@contextlib.asynccontextmanager
async def serving(handle):
    async def accept(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            await handle(await reader.readuntil(b"\r\n\r\n"), reader, writer)

    server = await asyncio.start_server(accept, "127.0.0.1", 0)
    with contextlib.closing(server):
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"


@pytest.fixture
def secure(tmp_path, monkeypatch):
    """A model behind TLS, whose authority SSL_CERT_FILE names."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    with ScriptedModel(tls=context) as model:
        yield model


@pytest.fixture
async def tunnels(secure, monkeypatch):
    """The requests made of the proxy that HTTPS_PROXY names. It leads only to `secure`."""
    heads = []

    async def pump(reader, writer):
        with contextlib.closing(writer):
            while data := await reader.read(65536):
                writer.write(data)

    async def tunnel(head, reader, writer):
        heads.append(head.decode())
        port = int(secure.url.removesuffix("/v1").rpartition(":")[2])
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer))

    async with serving(tunnel) as address:
        monkeypatch.setenv("HTTPS_PROXY", f"http://me:pw@{address}")
        yield heads


@pytest.mark.parametrize(
    ("api", "header", "expected"),
    [
        ("openai-chat", "", {"authorization": "Bearer k"}),
        ("openai-chat", "API-Key", {"api-key": "k"}),
        ("anthropic", "", {"x-api-key": "k"}),
        ("anthropic", "Authorization", {"authorization": "Bearer k"}),
    ],
)
async def test_the_key_goes_in_one_header(model, connect, monkeypatch, api, header, expected):
    monkeypatch.setenv("TEST_KEY", " k\r\n")
    await connect(api, api_key_env="TEST_KEY", api_key_header=header).complete(prompt(), Recorder())
    assert {k: v for k, v in model.requests[0].headers.items() if v[-1] == "k"} == expected


async def test_a_base_url_keeps_its_query_and_credentials(model, connect):
    url = model.url.replace("://", "://me:pw@") + "/?api-version=1"
    await connect(base_url=url).complete(prompt(), Recorder())
    assert model.requests[0].path == "/v1/chat/completions?api-version=1"
    assert model.requests[0].headers["authorization"] == "Basic bWU6cHc="


async def test_a_connection_is_reused_and_a_cookie_is_not(model, connect, api):
    model.add(Reply("Hi", headers={"set-cookie": "who=first"}), Reply(status=500))
    models = connect(api, base_url=model.url.replace("127.0.0.1", "localhost"))
    for _ in range(3):
        await models.complete(prompt(), Recorder())
    assert model.connections == 1
    assert not any("cookie" in request.headers for request in model.requests)


async def test_https_goes_through_the_proxy(secure, tunnels, connect):
    assert (await connect(base_url=secure.url).complete(prompt(), Recorder())).text
    (head,) = tunnels
    assert head.startswith("CONNECT 127.0.0.1:") and "Basic bWU6cHc=" in head
    assert "proxy-authorization" not in secure.requests[0].headers


async def test_no_proxy_goes_round_it(secure, tunnels, connect, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "example.com, 127.0.0.1")
    assert (await connect(base_url=secure.url).complete(prompt(), Recorder())).text
    assert not tunnels


async def test_an_unknown_authority_is_refused(secure, connect, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE")
    with pytest.raises(ModelError, match=r"TLS .* SSL_CERT_FILE .*issuer"):
        await connect(base_url=secure.url).complete(prompt(), Recorder())
    assert not secure.requests


@pytest.mark.parametrize(
    ("variable", "value", "named"),
    [("SSL_CERT_FILE", "missing.pem", "SSL_CERT_FILE"), ("ALL_PROXY", "socks5://a:b@c", "proxy")],
)
async def test_a_bad_environment_is_named_at_start_up(connect, monkeypatch, variable, value, named):
    monkeypatch.setenv(variable, value)
    with pytest.raises(StartupError, match=named):
        connect().warm(["p"])


CHUNKED = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"


@pytest.mark.parametrize(
    "writes",
    [
        [b"SSH-2.0-something\r\n"],
        [b""],
        [CHUNKED + b"not a size\r\n"],
        [CHUNKED, b"3\r\n:\n\n\r\n", b"not a size\r\n"],
        [b"HTTP/1.1 500 \xff\r\ncontent-length: 9\r\n\r\n{"],
    ],
)
async def test_broken_http_is_a_model_error(connect, writes):
    async def babble(head, reader, writer):
        await reader.read(65536)
        for data in writes:
            writer.write(data)
            await asyncio.sleep(0)

    async with serving(babble) as address:
        with pytest.raises(ModelError) as caught:
            models = connect(base_url=f"http://{address}/v1", retries=0, idle_timeout=0.3)
            await models.complete(prompt(), Recorder())
    assert caught.value.reason.startswith("PROVIDER_")
