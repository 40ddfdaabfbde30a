"""The URLs that hosts of PostgreSQL hand out, against a real server."""

import os
import shutil
from pathlib import Path

import pytest
import trustme

from sojourn_server.errors import StartupError
from sojourn_server.testing import ScriptedServer
from tests import postgres
from tests.harness import Client
from tests.operations.support import flaws


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    """A server that offers TLS, and the file of its authority."""
    authority, roots = trustme.CA(), tmp_path_factory.mktemp("tls") / "roots.pem"
    authority.cert_pem.write_to_path(roots)
    with postgres.Postgres() as server:
        data = Path(postgres.sql(server.url, "SHOW data_directory")[0][0])
        issued = authority.issue_cert("127.0.0.1")
        for name, pem in ("crt", issued.cert_chain_pems[0]), ("key", issued.private_key_pem):
            pem.write_to_path(file := data / f"server.{name}")
            file.chmod(0o600)
            shutil.chown(file, data.stat().st_uid)
        postgres.sql(server.url, "ALTER SYSTEM SET ssl = on")
        server.crash()
        server.start()
        yield server.url, roots


@pytest.fixture(autouse=True)
def _no_settings_of_the_user(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("PG")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))


async def serves(url):
    async with ScriptedServer(["Hi."], store=url) as server, Client(server.address) as client:
        assert (await client.run("Hello")).turn.result.text == "Hi."
        assert await flaws(url) == []


async def test_libpqs_own_options_do_not_reach_the_server(store):
    options = """connect_timeout=10 channel_binding=prefer keepalives=1 keepalives_idle=30
        gssencmode=disable application_name=mine client_encoding=LATIN1 sslcompression=0
        target_session_attrs=read-write options=-c%20statement_timeout%3D60000"""
    await serves("&".join([store, *options.split()]))


@pytest.mark.parametrize(
    "options",
    ["sslmode=verify-full", "sslrootcert=system", "sslmode=require&channel_binding=require"],
)
async def test_a_server_is_verified_by_the_systems_roots(secured, options, monkeypatch, tmp_path):
    url, roots = secured
    trustme.CA().cert_pem.write_to_path(others := tmp_path / "others.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(others))
    with postgres.schema(url) as store:
        with pytest.raises(StartupError, match=r"verify failed.*sslrootcert=FILE"):
            await serves(f"{store}&{options}")
        monkeypatch.setenv("SSL_CERT_FILE", str(roots))
        await serves(f"{store}&{options}")


async def test_a_server_is_verified_by_the_authority_that_the_url_names(secured):
    url, roots = secured
    with postgres.schema(url) as store:
        await serves(f"{store}&sslmode=verify-full&sslrootcert={roots}")
