"""What a chat product does: pages of a user's conversations, titles and feedback."""

import pytest

import sojourn
from sojourn import v1 as pb


def test_a_users_conversations_come_in_pages(client):
    for name in "abcde":
        client.session(name, owner="ann", annotations={"title": name.upper()}).call("Hi")
    client.session(owner="bob").call("Hi")
    first = client.session_page(owner="ann", page_size=3)
    rest = client.session_page(owner="ann", page_size=3, page_token=first.next_page_token)
    titles = [[each.annotations["title"] for each in page.sessions] for page in (first, rest)]
    assert (titles, rest.next_page_token) == ([["E", "D", "C"], ["B", "A"]], "")
    assert list(client.list_sessions(owner="ann")) == first.sessions + rest.sessions
    whole = client.session_page(owner="ann", agent="default", order="creation", full=True)
    assert [each.last_result.text for each in whole.sessions] == ["You said: Hi"] * 5


@pytest.mark.parametrize("bad", [{"owner": ""}, {"agent": ""}, {"order": "x"}, {"page_size": -1}])
def test_a_bad_filter_is_refused_and_never_lists_everyone(client, bad):
    with pytest.raises(sojourn.InvalidArgumentError, match=next(iter(bad))):
        client.session_page(**bad)
    with pytest.raises(TypeError, match="ownr"):
        client.session_page(ownr="ann")


def test_titles_and_feedback_change(session):
    turn = session.call("Hi").turn
    session.annotate({"ui.folder": "work"}, title="Hello", pinned="yes")
    session.annotate(pinned=None)
    assert session.info().annotations == {"ui.folder": "work", "title": "Hello"}
    session.give_feedback(turn, "bad", comment="Too short.")
    (given,) = (each.feedback for each in session.turns())
    assert (given.rating, given.comment) == (pb.RATING_BAD, "Too short.")
    session.withdraw_feedback(turn)
    assert [each.HasField("feedback") for each in session.turns()] == [False]
    for rating in ("great", None):
        with pytest.raises(sojourn.InvalidArgumentError, match="good"):
            session.give_feedback(turn, rating)
    with pytest.raises(sojourn.NotFoundError, match="no turn 5"):
        session.give_feedback(5, "good")
    assert "Too short." not in session.transcript().markdown()
