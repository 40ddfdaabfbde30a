import sys

import pytest

import sojourn
from sojourn_server import Server
from sojourn_server.testing import ScriptedModel
from tests.cli.support import REFUND, Cli


@pytest.fixture
def model():
    with ScriptedModel() as model:
        yield model


@pytest.fixture
def cli(tmp_path, model):
    cli = Cli(tmp_path, model)
    cli.configure(REFUND)
    return cli


@pytest.fixture
def server(cli, monkeypatch):
    """A server with the folder's config, which the commands are pointed at."""
    monkeypatch.syspath_prepend(cli.folder)
    with Server(cli.folder / "sojourn.toml") as server:
        cli.env["SOJOURN_SERVER"] = server.address
        yield server
    del sys.modules["cli_shop"]


@pytest.fixture
def client(server):
    with sojourn.Client(server.address) as client:
        yield client
