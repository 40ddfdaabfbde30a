import json
import signal

from sojourn_server.testing import Call, Reply
from tests.cli.support import REFUND, Reader, finish


def test_a_session_is_searched_forked_moved_and_deleted(cli, client):
    session = client.session("s", metadata={"team": "red"})
    session.call("About walruses.")
    session.anchor("here")
    session.call("About seals.")
    hits = cli.json("sessions", "search", "s", "walruses")
    assert [hit["role"] for hit in hits] == ["assistant", "user"]
    assert cli("sessions", "fork", "s", "--at", "here", "--id", "f")[0] == "f\n"
    with cli.start("sessions", "export", "f") as export:
        exported = export.stdout.read()
    assert cli("sessions", "import", "-", "--id", "copy", stdin=exported)[0] == "copy\n"
    markdown, _ = cli("sessions", "transcript", "copy")
    assert "> About walruses." in markdown
    assert "seals" not in markdown
    assert "typo" in cli.refused("sessions", "delete", "s", "typo")
    cli("sessions", "delete", "f")
    assert [each["id"] for each in cli.json("sessions", "--metadata", "team=red")] == ["copy", "s"]


def test_tail_follows_until_ctrl_c(cli, client):
    session = client.session("s", agent="default")
    session.call("Old.")
    process = cli.start("sessions", "tail", "s")
    reader = Reader(process.stdout.fileno())
    reader.expect("You said: Old.\n")
    session.call("New.")
    reader.expect("> New.\nYou said: New.\n")
    process.send_signal(signal.SIGINT)
    assert finish(process, status=130) == ("", "")
    out, _ = cli("sessions", "tail", "s", "-n", "2", "--no-follow", "--json")
    assert "turn_finished" in [json.loads(line) for line in out.splitlines()][1]


def test_reviews_are_listed_whole_then_edited_or_denied(cli, client, model):
    model.add(Call("refund", {"amount": 5}), Call("refund", {"amount": 6}))
    session = client.session("s", agent="default")
    (wait,) = session.call("Refund me.").waits
    assert wait.review.call.arguments_json in cli("reviews")[0]
    assert "not JSON" in cli.refused("reviews", "edit", "s", wait.id, "{", status=2)
    cli("reviews", "edit", "s", wait.id, '{"amount": 2}')
    assert session.wait().status == "waiting"
    cli("reviews", "deny", "s", "--comment", "Once is enough.")
    assert session.wait().status == "completed"
    assert "Once is enough." in model.requests[-1].results[-1].text
    assert cli.refunds == ["2"]


def test_a_call_that_a_crash_left_in_doubt_takes_a_result(cli, model):
    model.add(Call("refund", {"amount": 13}), "Noted.")
    session_id = cli.json("run", "Refund me.", status=3)["session_id"]
    cli("reviews", "approve", session_id, status=9)
    assert "Did this take effect?" in cli("chat", "--session", session_id, status=3)[1]
    (pending,) = cli.json("reviews", "list")
    assert cli("reviews", "result", session_id, pending["wait"]["id"], "Paid.")[0] == "Noted.\n"
    assert cli.refunds == ["13"]


def test_the_reviews_of_a_subagent_are_shown_once_and_answered_in_its_parent(cli, model):
    cli.configure('subagents = ["clerk"]\n[agents.clerk]\ninput_guards = ["cli_shop:ask"]' + REFUND)
    model.add(Call("clerk", {"task": "Pay five."}), Call("refund", {"amount": 5}), "Paid.", "Done.")
    session_id = cli.json("run", "Refund me.", status=3)["session_id"]
    (pending,) = cli.json("reviews")
    assert (pending["session_id"], pending["subject"]) == (session_id, "the message: Pay five.")
    assert "Waiting" in cli("reviews", "approve", session_id)[1]
    assert cli("chat", "--session", session_id, stdin=b"y\n")[0] == "Done.\n"
    assert cli.refunds == ["5"]


def test_a_loop_is_started_signalled_and_stopped(cli, client):
    assert "limit" in cli.refused("loops", "start", "Check.", "--every", "1h")
    assert not list(client.list_sessions())
    start = ("loops", "start", "Check.", "--every", "1h", "--unlimited", "--signal-key", "go")
    session_id, number = cli(*start)[0].split()
    session = client.session(session_id)
    cli("loops", "signal", session_id, "go", '{"build": 7}')
    assert '"build"' in session.wait(2).text
    assert "the signal go" in cli("loops")[0]
    assert "revision" in cli.refused("loops", "pause", session_id, number, "--revision", "999")
    cli("loops", "stop", session_id, number, "--reason", "Healthy.")
    shown = cli("loops", "show", session_id, number)[0]
    assert "stopped" in shown
    assert "Healthy." in shown


def test_a_loop_started_with_no_server_runs_once_and_says_so(cli):
    out, err = cli("loops", "start", "Check.", "--every", "1h", "--max-iterations", "3")
    assert out.split()[1:] == ["1"]
    assert "You said: Check." in err
    assert "sojourn serve" in err


def test_usage_is_totalled_and_an_unknown_price_is_not_zero(cli, model):
    cli.configure('[prices."scripted:model"]\ninput = 1000\noutput = 10000')
    assert cli.json("usage") == []
    model.add(*[Reply("Hi.", usage=(7, 3))] * 2)
    cli("run", "one")
    cli("run", "two", "--model", "scripted:other")
    rows = cli.json("usage", "--by", "Model,day", "--since", "2026-01-01")
    assert [(r["model"], r["input_tokens"], r["output_tokens"], r["cost"]) for r in rows] == [
        ("scripted:model", 7, 3, 0.037),
        ("scripted:other", 7, 3, None),
    ]
    (whole,) = cli.json("usage", "--until", f"{rows[-1]['day']} UTC")
    assert (whole["calls"], whole["cost"], whole["known_cost"]) == (2, None, 0.037)
    assert "at least $0.0370" in cli("usage")[0]
    assert "for the agent 'defualt'" in cli("usage", "--agent", "defualt")[1]


def test_memories_are_listed_and_erased(cli, model):
    cli.configure('memory = "agent"')
    model.add(Call("remember", {"text": "Likes tea."}), "Noted.")
    cli("run", "I like tea.")
    (memory,) = cli.json("memories")
    assert memory["text"] == "Likes tea."
    assert cli.json("memories", "delete", memory["id"]) == {"deleted": 1}
    assert "no memory" in cli.refused("memories", "delete", memory["id"])


def test_a_users_sessions_are_titled_rated_and_paged(cli, client):
    for name in "abc":
        client.session(name, owner="ann").call("Hi.")
    client.session("other", owner="bob").call("Hi.")
    cli("sessions", "annotate", "c", "title=a=b", "draft=1")
    assert cli.json("sessions", "annotate", "c", "--remove", "draft") == {"title": "a=b"}
    out, err = cli("sessions", "--owner", "ann", "--agent", "default", "--limit", "2")
    assert "a=b: You said: Hi." in out
    token = err.split("--page-token ")[1].split()[0]
    rest = cli.json("sessions", "--owner", "ann", "--page-token", token)
    assert [each["id"] for each in rest] == ["a"]

    cli("sessions", "feedback", "a", "1", "BAD", "--comment", "Too short.")
    out, _ = cli("sessions", "feedback", "a")
    assert "bad" in out and "Too short." in out
    assert cli.json("sessions", "feedback", "a", "1", "--withdraw") == []
    assert "no turn 2" in cli.refused("sessions", "feedback", "a", "2", "good")
