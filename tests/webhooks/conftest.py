import pytest

from sojourn_server.engine.webhooks import notifier, sender
from tests.webhooks.support import SECRET, Receiver


@pytest.fixture(autouse=True)
def _with_a_secret_and_short_delays(monkeypatch):
    monkeypatch.setenv("WEBHOOK_SECRET", SECRET)
    monkeypatch.setattr(sender, "FIRST_DELAY", 0.02)
    monkeypatch.setattr(sender, "LONGEST_DELAY", 0.1)
    monkeypatch.setattr(notifier, "LOOK_EVERY", 3600)
    monkeypatch.setattr(notifier, "CLOSING_SECONDS", 0)


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture
def other():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture
def store(tmp_path):
    return tmp_path / "sojourn.db"
