import pytest

import sojourn


def test_commands_never_reach_the_model(client, model):
    def weather(city: str):
        """Gives the forecast."""

    session = client.session(tools=[weather])
    assert session.chat("apples").reply.text == "You said: apples"
    for line, shown in {
        "/help": "/handoff [LABEL]",
        "/tools": "weather  Gives the forecast.",
        "/tool weather": '"city"',
        "/usage": "output tokens",
        "/search apples": "user: apples",
        " /INFO ": session.id,
        "/anchor first fruit": "Anchor first fruit is at",
        "/anchors": "first fruit",
        "/model scripted:other": "scripted:other",
        "/model": "scripted:other",
        "/loop": "No loops.",
        "/reset": "The context was reset.",
    }.items():
        answer = session.chat(line)
        assert shown in answer.text
        assert (answer.quit, answer.reply) == (False, None)
    assert session.chat("/quit").quit
    assert len(model.requests) == 1


@pytest.mark.parametrize(
    ("line", "sent"),
    [("/usr/bin is full", "/usr/bin is full"), ("//help", "/help"), ("// note", "// note")],
)
def test_other_lines_are_messages(session, line, sent):
    assert session.slash(line) is None
    assert session.chat(line).text == f"You said: {sent}"


def test_fork_and_new_move_the_chat(client):
    session = client.session("first", instructions="Be brief.")
    session.chat("one")
    forked = session.chat("/fork").session_id
    assert (session.id, session.chat("two").reply.turn) == (forked, 2)
    fresh = session.chat("/new").session_id
    assert (session.id, session.chat("three").reply.turn) == (fresh, 1)
    assert session.info().agent.instructions == "Be brief."
    assert len({"first", forked, fresh}) == 3
    assert len(list(client.session("first").turns())) == 1


def test_handoff_shows_the_summary(session, model):
    session.chat("one")
    model.add("We began.")
    assert session.chat("/handoff start").text.endswith("We began.")
    assert [anchor.label for anchor in session.anchors()] == ["start"]


def test_compact_shows_the_summary(session, model):
    for _ in range(6):
        session.chat("words " * 400)
    model.add("Many words.")
    assert session.chat("/compact").text.endswith("Many words.")


def test_loop(session):
    session.chat("/loop 5m check the\ndeployment")
    [loop] = session.loops()
    assert (loop.spec.every.seconds, loop.spec.input.text) == (300, "check the\ndeployment")
    session.chat("/loop stop 1")
    assert session.chat("/loop").text.startswith("1  stopped")


def test_every_command_is_in_the_manual(pytestconfig):
    manual = (pytestconfig.rootpath / "docs/sdk.md").read_text()
    assert [usage for usage in sojourn.SLASH_COMMANDS if f"`{usage.split()[0]}" not in manual] == []
