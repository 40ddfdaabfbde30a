import pytest

from sojourn_server.testing import ScriptedModel


@pytest.fixture
def model():
    """A model that outlives the servers of a test."""
    with ScriptedModel() as scripted:
        yield scripted
