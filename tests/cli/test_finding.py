"""`sojourn sessions find`, and the filters that it shares with `list`."""

import datetime
import time

import click
import pytest

import sojourn
from sojourn_server.cli.filters import session_filters
from sojourn_server.cli.usage import usage
from sojourn_server.testing import Reply


def test_a_conversation_is_found_by_its_words_its_failure_and_its_feedback(cli, client, model):
    model.add("Your refund was \x1b[2Jdenied.", "No refunds: denied.", Reply(finish="refused"))
    client.session("hers", owner="ann").call("Hi.")
    (similar := client.session("similar", agent="default")).call("Hi.")
    similar.give_feedback(1, "bad")
    with pytest.raises(sojourn.TurnFailedError):
        client.session("refused", agent="default").call("Hi.")

    out, _ = cli("sessions", "find", "refund", "was", "--since", "1h", "--role", "assistant")
    heading, text = out.splitlines()
    assert heading.startswith("hers  ") and heading.endswith("  default  ann")
    assert text.endswith(" assistant: Your refund was \\x1b[2Jdenied.")
    out, err = cli("sessions", "find", "refunded", "--limit", "1")
    assert out.startswith("similar  ") and "(similar words)" in out
    token = err.split("--page-token ")[1].split()[0]
    (rest,) = cli.json("sessions", "find", "refunded", "--page-token", token)
    assert rest["session"]["id"] == "hers"
    assert cli("sessions", "find", "refund", "--until", "2d") == ("", "No matches.\n")
    assert [each["id"] for each in cli.json("sessions", "--failure", "refused")] == ["refused"]
    assert "has failed with 'REFUSD'" in cli("sessions", "--failure", "refusd")[1]
    typo = "--agent", "defualt", "--failure", "refused", "--until", "9999-12-31"
    _, err = cli("sessions", "find", "refund", *typo)
    assert "has the agent 'defualt'" in err and "REFUSED" not in err
    assert len(list(client.list_sessions(until=datetime.date.max))) == 3
    assert [each["id"] for each in cli.json("sessions", "--feedback", "BAD")] == ["similar"]


@pytest.fixture
def parsed(monkeypatch):
    """Reads the options in a zone that is two hours ahead of UTC."""
    command = click.command()(session_filters(lambda **filters: filters))
    monkeypatch.setenv("TZ", "EET-2")
    time.tzset()
    yield lambda *args: command.main(args, standalone_mode=False)
    monkeypatch.undo()
    time.tzset()


@pytest.mark.parametrize(
    ("option", "text", "utc"),
    [
        ("since", "2026-03-31", "2026-03-30T22:00"),
        ("until", "2026-03-31", "2026-03-31T22:00"),
        ("until", "2026-03-31 14:05:09", "2026-03-31T12:05:09"),
        ("since", "2026-03-31 9:00", "2026-03-31T07:00"),
        ("until", "2026-03-31 utc", "2026-04-01T00:00"),
        ("since", "2026-03-31 9:00 UTC", "2026-03-31T09:00"),
        ("until", "2026-03-31t09:00z", "2026-03-31T09:00"),
    ],
)
def test_a_time_is_local_unless_it_has_a_zone(parsed, option, text, utc):
    assert parsed(f"--{option}", text)[option] == datetime.datetime.fromisoformat(f"{utc}Z")


def test_usage_reads_a_time_as_the_filters_do(parsed):
    given = ["--since", "2026-03-31", "--until", "yesterday 14:00"]
    read, filters = usage.make_context("usage", [*given]).params, parsed(*given)
    assert (read["since"], read["until"]) == (filters["since"], filters["until"])


def test_yesterday_is_a_local_day(parsed):
    given = parsed("--since", "Yesterday 14:00", "--until", "yesterday")
    assert given["since"].astimezone().hour == 14
    assert datetime.timedelta() < datetime.datetime.now(datetime.UTC) - given["since"]
    assert given["until"].astimezone().time() == datetime.time()


@pytest.mark.parametrize("text", ["", "soon", "14:00", "yesterday noon", "9999999d", "0001-01-01"])
def test_a_bad_time_is_told_the_forms(parsed, text):
    with pytest.raises(click.BadParameter, match="yesterday 14:00"):
        parsed("--since", text)


def test_a_filter_that_is_not_given_is_falsy(parsed):
    assert not any(parsed().values())
