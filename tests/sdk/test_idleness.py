"""A turn that comes after the client has let go of its stream."""

import types

import pytest

import sojourn
from sojourn_server.testing import Call, Reply
from tests.sdk.support import joined, kinds, until


@pytest.fixture
def config():
    def look() -> str:
        return "Found."

    return {"agents": {"default": {"tools": ["look"]}}, "tools": {"look": {"python": look}}}


@pytest.fixture
def idle(connect, relay, monkeypatch):
    """A session behind the relay, which has had a turn and holds no stream."""
    monkeypatch.setattr("sojourn._connection.MAX_SPARES", 0)
    (session := connect(relay.address).session("idler", agent="default")).call("hi")
    return session


def events_in(updates):
    return [update.event for update in updates if update.HasField("event")]


def test_it_gets_its_own_events_and_no_earlier_ones(idle, client):
    client.session("idler").call("from elsewhere")
    before, updates = idle.info().last_seq, []
    assert idle.call("again", on_update=updates.append).text == "You said: again"
    assert events_in(updates) == list(idle.events(before))


def test_it_runs_before_the_attach_is_answered_and_survives_the_loss_of_that(
    idle, client, relay, model
):
    def is_attached_and_turn_is_over(data):
        return b"idler" in data and until(lambda: direct.info().last_result.text == "Done.")

    direct, updates = client.session("idler"), []
    before = direct.info().last_seq
    model.add(Reply("Looking.", calls=[Call("look")]), "Done.")
    relay.lose(types.SimpleNamespace(search=is_attached_and_turn_is_over))
    stream = idle.stream("find it", on_update=updates.append)
    text = joined(stream)
    assert text.startswith("Looking.") and text.endswith("Done.")
    assert (stream.reply.turn, relay.losses) == (2, 1)
    assert events_in(updates) == list(direct.events(before))
    assert kinds(direct.events()).count("turn_queued") == 2


def test_it_is_told_that_the_session_was_deleted(idle, client):
    client.session("idler").delete()
    with pytest.raises(sojourn.NotFoundError):
        idle.call("anyone?")
