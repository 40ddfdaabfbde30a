import pytest

import sojourn
from sojourn_server.testing import ScriptedModel
from tests.cli.support import REFUND, Cli
from tests.harness import ServerProcess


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
def server(cli):
    """`sojourn serve` in the folder, which the commands are pointed at."""
    with ServerProcess(cli.folder, cli.config) as server:
        cli.env["SOJOURN_SERVER"] = server.address
        yield server


@pytest.fixture
def client(server):
    with sojourn.Client(server.address) as client:
        yield client
