import pytest

from sojourn_server.testing import ScriptedModel
from tests.cli.support import Cli
from tests.operations.support import respond


@pytest.fixture
def model():
    with ScriptedModel(respond) as scripted:
        yield scripted


@pytest.fixture
def cli(tmp_path, model):
    return Cli(tmp_path, model)
