import pytest

from sojourn_server import background
from tests.faults.disk import Disk


@pytest.fixture
def disk(monkeypatch):
    disk = Disk(monkeypatch)
    yield disk
    for trap in disk.traps:
        trap.lift()


@pytest.fixture(autouse=True)
def _quick_restarts(monkeypatch):
    monkeypatch.setattr(background, "RESTART_DELAY", 0.01)
