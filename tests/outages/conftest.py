import pytest

from tests.outages.support import Time


@pytest.fixture
def time(monkeypatch):
    return Time(monkeypatch)
