import grpc
import pytest
import trustme

from sojourn import v1 as pb
from sojourn.v1.service_pb2_grpc import SessionServiceStub
from sojourn_server.config import load
from sojourn_server.errors import StartupError
from sojourn_server.transports.addresses import check_address
from tests.access.support import secret_of
from tests.harness import reason
from tests.web.support import AUTHORITY, write_pems


@pytest.fixture
def files(tmp_path):
    return write_pems(tmp_path, AUTHORITY)


async def outcome(site, *, signed_by=None, token=None, encrypted=True):
    identity = ()
    if signed_by:
        issued = signed_by.issue_cert("client.invalid")
        identity = issued.private_key_pem.bytes(), issued.cert_chain_pems[0].bytes()
    credentials = grpc.ssl_channel_credentials(AUTHORITY.cert_pem.bytes(), *identity)
    address, options = site.server.address, [("grpc.use_local_subchannel_pool", 1)]
    async with (
        grpc.aio.secure_channel(address, credentials, options)
        if encrypted
        else grpc.aio.insecure_channel(address, options)
    ) as channel:
        headers = [("authorization", f"Bearer {secret_of(token)}")] if token else []
        try:
            await SessionServiceStub(channel).CreateSession(
                pb.CreateSessionRequest(), metadata=headers
            )
        except grpc.aio.AioRpcError as error:
            return "NO_CONNECTION" if error.code() == grpc.StatusCode.UNAVAILABLE else reason(error)
    return "OK"


async def test_a_tls_port_takes_no_clear_text(start, files):
    del files["client_ca"]
    site = await start(tls=files)
    assert await outcome(site) == "OK"
    assert await outcome(site, encrypted=False) == "NO_CONNECTION"


async def test_mutual_tls_needs_the_authoritys_signature_and_still_a_token(start, files):
    site = await start(tls=files, tokens={"a": {}})
    assert await outcome(site, token="a", signed_by=AUTHORITY) == "OK"
    assert await outcome(site, token="a") == "NO_CONNECTION"
    assert await outcome(site, token="a", signed_by=trustme.CA()) == "NO_CONNECTION"
    assert await outcome(site, signed_by=AUTHORITY) == "UNAUTHENTICATED"


async def test_pem_files_saved_on_windows_work(start, files, tmp_path):
    for file in map(tmp_path.joinpath, files):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert await outcome(await start(tls=files), signed_by=AUTHORITY) == "OK"


@pytest.mark.parametrize("key", ["certificate", "key", "client_ca"])
@pytest.mark.parametrize(("content", "cause"), [(None, "No such file"), (b"junk", "PEM")])
async def test_a_bad_file_is_named_with_its_fault(start, files, tmp_path, key, content, cause):
    if content:
        (tmp_path / key).write_bytes(content)
    else:
        (tmp_path / key).unlink()
    with pytest.raises(StartupError, match=rf"tls\.{key}.*{cause}"):
        await start(tls=files)


async def test_the_key_of_another_certificate_is_named(start, files):
    AUTHORITY.issue_cert("127.0.0.1").private_key_pem.write_to_path(files["key"])
    with pytest.raises(StartupError, match=r"tls\.key.*(?i:match)"):
        await start(tls=files)


def test_a_public_address_needs_some_way_to_know_its_callers(files, issuer):
    def check(**settings):
        check_address(load(settings), "0.0.0.0:0")

    check(tls=files)
    check(jwt=issuer.config())
    with pytest.raises(StartupError, match="reachable from other machines"):
        check(tls=files | {"client_ca": ""})
