"""Finding a session from either SDK."""

import datetime

import pytest

import sojourn
from sojourn_server.testing import Reply

HOUR = datetime.timedelta(hours=1)


def test_a_search_comes_in_pages_or_whole(client):
    for name in "abc":
        client.session(name, owner="ann").call("My refund?")
    client.session().call("Hi")
    now = datetime.datetime.now(datetime.UTC)
    wanted = {"since": now - HOUR, "until": now.date(), "role": "assistant", "owner": "ann"}
    first = client.search_page("refund", page_size=2, **wanted)
    rest = client.search_page("refund", page_token=first.next_page_token, **wanted)
    ids = [[match.session.id for match in page.matches] for page in (first, rest)]
    assert (ids, rest.next_page_token, rest.damaged_session_ids) == ([["c", "b"], ["a"]], "", [])
    assert list(client.search_sessions("refund", **wanted)) == first.matches + rest.matches
    assert first.matches[0].hit.snippet == "You said: My refund?"
    assert list(client.search_sessions("refund", since=now + HOUR)) == []


def test_a_listing_filters_by_time_failure_and_feedback(client, model):
    model.add(Reply("No.", finish="refused"))
    with pytest.raises(sojourn.TurnFailedError):
        client.session("refused", agent="default").call("Hi")
    (rated := client.session("rated", agent="default")).call("Hi")
    rated.give_feedback(1, "bad")
    now = datetime.datetime.now(datetime.UTC)

    def ids(**wanted):
        return [each.id for each in client.list_sessions(**wanted)]

    assert ids(failure="REFUSED") == ids(failure="any", since=now - HOUR) == ["refused"]
    assert ids(feedback="bad") == ids(feedback="any") == ["rated"]
    assert ids(feedback="good") == ids(until=now - HOUR) == []


@pytest.mark.parametrize(
    "bad",
    [
        {"failure": ""},
        {"feedback": "great"},
        {"since": "yesterday"},
        {"until": datetime.date(2026, 3, 1), "since": datetime.date(2026, 3, 2)},
    ],
)
def test_a_bad_filter_is_refused(client, bad):
    with pytest.raises(sojourn.InvalidArgumentError, match=next(iter(bad))):
        client.search_page("refund", **bad)
    with pytest.raises(TypeError, match="order"):
        client.search_page("refund", order="activity")
