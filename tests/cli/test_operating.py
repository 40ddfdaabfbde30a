"""Cancelling a turn, and telling reviewers what waits and what became of it."""

import re

import sojourn
from sojourn_server.testing import Call, Gate, Reply
from tests.cli.support import REFUND
from tests.harness import ServerProcess

PAY = Call("refund", {"amount": 5})


def test_a_cancel_ends_the_turn_that_is_meant_and_says_what_is_left(cli, client, model):
    model.add(Reply("One.", hold=Gate()), Reply("Two.", hold=Gate()))
    session = client.session("s", agent="default")
    for text in ("One?", "Two?", "Three?", "Four?"):
        session.cast(text)
    model.request(0).wait()
    assert cli.json("sessions", "cancel", "s", "--turn", "3") == {"cancelled_turns": [3]}
    out, err = cli("sessions", "cancel", "s")
    assert out == "Cancelled turn 1.\n" and "Turns still open: 2, 4." in err
    assert cli("sessions", "cancel", "s", "--clear-queue") == (
        "Cancelled turn 2.\nCancelled turn 4.\n",
        "",
    )
    assert cli("sessions", "cancel", "s") == ("", "No turn was active.\n")
    assert "there is no session" in cli.refused("sessions", "cancel", "absent")


def test_sessions_are_cancelled_by_filter(cli, client, model):
    model.add(*(Reply("Held.", hold=Gate()) for _ in range(3)))
    for number, owner in enumerate(("ann", "ann", "bob")):
        client.session(f"s{number}", owner=owner).cast("Go.")
        model.request(number).wait()
    client.session("s0").cast("And then?")
    client.session("idle", owner="ann").info()
    anns = ("sessions", "cancel", "--owner", "ann")
    out, err = cli(*anns, "--dry-run")
    assert out.endswith(
        "s0  default  turns 1\nSessions: 2 would be cancelled, 1 needed no change.\n"
    )
    assert "with queued turns: 1" in err
    assert "one session" in cli.refused(*anns, "--turn", "1", status=2)
    assert "in one way" in cli.refused("sessions", "cancel", status=2)
    assert cli.json(*anns, "--clear-queue") == {"cancelled": 2, "unchanged": 1, "refused": 0}
    assert [each.id for each in client.list_sessions() if each.active_turn] == ["s2"]
    assert cli.json("sessions", "cancel", "s0", "s2")["cancelled"] == 1
    assert not client.get_session("s2").active_turn


def test_a_cancel_with_no_server_withdraws_a_review_and_a_late_approver_is_told(cli, model):
    model.add(PAY)
    cli("run", "--session", "s", "--agent", "default", "Refund me.", status=3)
    assert cli("sessions", "cancel", "s")[0] == "Cancelled turn 1.\n"
    assert "it was withdrawn at 20" in cli.refused("reviews", "approve", "s")
    assert (cli.refunds, len(model.requests)) == ([], 1)


def test_a_turn_that_a_crash_cut_is_cancelled_without_going_on_first(cli, model):
    model.add(Reply("One.", hold=Gate()))
    with ServerProcess(cli.folder, cli.config) as server, sojourn.Client(server.address) as client:
        client.session("s", agent="default").cast("One?")
        model.request(0).wait()
        server.kill()
    assert cli("sessions", "cancel", "s")[0] == "Cancelled turn 1.\n"
    assert len(model.requests) == 1


def test_reviews_are_listed_oldest_first_with_whose_they_are_and_their_age(cli, client, model):
    model.add(PAY, PAY)
    older = client.session("older", owner="ada", metadata={"plan": "pro"})
    older.call("Refund me.")
    client.session("newer", agent="default").call("Refund me.")
    first, second = cli.json("reviews", "list")
    begun = next(event for event in older.events() if event.HasField("wait_started"))
    assert (first["session_id"], first["start_time"]) == ("older", begun.time.ToJsonString())
    assert (first["metadata"], second["owner"], second["agent"]) == ({"plan": "pro"}, "", "default")
    assert first["age_seconds"] >= second["age_seconds"] >= 0
    origin = r"  waiting \w+, owner ada, agent default, metadata plan=pro"
    assert re.fullmatch(origin, cli("reviews")[0].splitlines()[1])


def test_a_subagents_review_has_its_age_and_its_reviewer(cli, model):
    cli.configure(f'subagents = ["clerk"]\n[agents.clerk]{REFUND}')
    model.add(Call("clerk", {"task": "Refund."}), PAY, "Refused.", "Sorry.")
    cli("run", "--session", "s", "--agent", "default", "Refund me.", status=3)
    (listed,) = cli.json("reviews")
    assert listed["wait"]["child_session_id"] and listed["age_seconds"] >= 0
    cli("reviews", "deny", "s", "--reviewer", "desk-4")
    assert "it was denied by 'desk-4' at 20" in cli.refused("reviews", "approve", "s")
