import json
import re
import signal

import pytest

from sojourn_server.testing import Call, Gate, Reply
from tests.cli.support import REFUND, Reader, Terminal, finish
from tests.harness import PATIENCE

WORKFLOWS = """
    [checks.editor]
    approval = "Is it fit to print?"
    [evidence.notes]
    file = "notes.txt"
    [workflows.story.steps.draft]
    participant = "default"
    task = "Write."
    inputs = {notes = "evidence.notes"}
    checks = ["editor"]
    attempts = 2
    [workflows.plain]
    output = "a"
    steps.a = {participant = "default", task = "Write.", inputs = {topic = "input.topic?"}}
    [checks.reader]
    approval = "Is it true?"
    evidence = ["notes"]
    [workflows.proof.steps]
    a = {participant = "default", task = "Write.", checks = ["reader"]}
    [workflows.files.steps]
    read = {command = ["cat", "{inputs.item}"], for_each = "input"}
    extra = {participant = "default", task = "Write.", when = "input.extra"}
    [workflows.wide.steps]
""" + "".join(f's{n} = {{participant = "default", task = "Write."}}\n' for n in range(100))


@pytest.fixture
def cli(cli):
    (cli.folder / "notes.txt").write_text("A fact.")
    cli.configure(REFUND + WORKFLOWS)
    return cli


def test_in_a_pipe_steps_are_lines_on_stderr_and_the_output_is_alone_on_stdout(cli, model):
    model.add("Once upon a time.")
    out, err = cli("workflows", "run", "plain", "-", "--id", "w", stdin=b'{"topic": "owls"}')
    assert out == "Once upon a time.\n" and "owls" in model.requests[0].text
    assert err.splitlines() == ["Workflow w (plain)", "a: attempt 1 by default", "a: completed"]
    assert cli.json("workflows", "run", "--id", "w")["output"] == "Once upon a time."
    assert cli("workflows")[0].splitlines()[1].split()[:3] == ["w", "plain", "completed"]


def test_a_loop_starts_one_on_each_signal(cli, server, client, model):
    model.add("Once upon a time.")
    start = ("loops", "start", "--workflow", "plain", "--on-signal", "go", "--unlimited")
    assert "either TEXT or --workflow" in cli(*start, "Check.", status=2)[1]
    assert "fresh_context" in cli.refused(*start, "--fresh-context")
    session_id, number = cli(*start, "--input", '{"topic": "owls"}')[0].split()
    cli("loops", "signal", session_id, "go")
    client.session(session_id).wait()
    shown = cli("loops", "show", session_id, number)[0]
    assert "plain" in shown and "on the signal go" in shown
    instance, name, status = cli("workflows")[0].splitlines()[1].split()[:3]
    assert (name, status) == ("plain", "completed") and "owls" in model.requests[0].text
    assert "completed" in cli("workflows", "show", instance)[0]


def test_an_approval_stops_a_pipe_and_is_answered_with_reviews(cli, server, model):
    model.add("One.\nTwo\x07.", "Three.")
    out, err = cli("workflows", "run", "story", "--id", "w", status=3)
    assert not out and "draft: attempt 1 cites notes as notes (live): notes.txt" in err
    assert "sojourn reviews approve|deny w wait_" in err
    assert "the answer of draft: One.\n  │ Two\\x07." in cli("reviews")[0]
    follower = cli.start("workflows", "show", "w", "--follow")
    Reader(follower.stdout.fileno()).expect("draft: waits: Is it fit to print?\n")
    cli("workflows", "steer", "w", "draft", "Shorter.")
    assert "Approve the answer of draft: Three." in cli("chat", "--session", "w", stdin=b"y\n")[1]
    assert finish(follower)[0].endswith("passed editor\ndraft: completed\nEnded as completed.\n")
    shown = cli("workflows", "show", "w")[0]
    assert "✓ draft (default) completed" in shown and "ended: Shorter." in shown


def test_a_terminal_asks_inline_and_a_spent_step_fails_the_command(cli):
    with Terminal(cli, command=("workflows", "run", "story")) as terminal:
        for comment in ("Dull.", "Still dull."):
            terminal.expect("y approves")
            terminal.type(f"yes, but\rn: {comment}\r")
            terminal.expect("not one of the answers")
        terminal.expect("✗ draft (default) failed")
        terminal.expect("failed editor: Dull.")
        terminal.expect("Error: the step 'draft' failed")
        assert terminal.process.wait(PATIENCE) == 1


def test_a_hundred_steps_fit_a_terminal_and_each_scrolls_by_once(cli, model):
    model.add(*[Reply("Done.", hold=(gate := Gate()))] * 100)
    with Terminal(cli, command=("workflows", "run", "wide")) as terminal:
        terminal.expect("and 81 more")
        gate.open()
        terminal.expect('"s99": "Done."')
    assert terminal.seen.count(b"(default) completed") == 100


def test_ctrl_d_leaves_an_instance_to_go_on_with(cli, model):
    model.add(Reply(hold=(gate := Gate())), "Done.")
    with Terminal(cli, command=("workflows", "run", "plain", "--id", "w")) as terminal:
        gate.reached.wait()
        terminal.type("\x04")
        terminal.expect("sojourn workflows run --id w")
        assert terminal.process.wait(PATIENCE) == 3
    assert cli("workflows", "run", "--id", "w")[0] == "Done.\n"


@pytest.mark.parametrize("how", ["key", "signal", "command"])
def test_a_cancel_stops_the_participant(cli, server, model, how):
    model.add(Reply(hold=(gate := Gate())))
    run = ("workflows", "run", "plain", "--id", "w")
    if how == "key":
        with Terminal(cli, command=run) as terminal:
            gate.reached.wait()
            terminal.type("\x03")
            assert terminal.process.wait(PATIENCE) == 130
    else:
        process = cli.start(*run)
        Reader(process.stderr.fileno()).expect("attempt 1")
        gate.reached.wait()
        process.send_signal(signal.SIGINT) if how == "signal" else cli("workflows", "cancel", "w")
        finish(process, status=130 if how == "signal" else 1)
    gate.aborted.wait()
    (line,) = cli("workflows", "show", "w", "--follow", "--json")[0].splitlines()
    assert json.loads(line)["status"] == "TURN_STATUS_CANCELLED"


def test_mistakes_are_named(cli, server):
    assert "NAME" in cli.refused("workflows", "run", status=2)
    assert "not JSON" in cli.refused("workflows", "run", "plain", "owls", status=2)
    assert "nonsense" in cli.refused("workflows", "run", "nonsense")
    assert "private server" in cli.refused("workflows", "run", "plain", "--model", "a:b", status=2)


def test_a_chat_shows_handoffs_and_subagents_and_asks_their_reviews(cli, model):
    agents = 'handoffs = ["lead"]\n[agents.lead]\nsubagents = ["clerk"]\n[agents.clerk]'
    cli.configure(agents + REFUND)
    handoff = Call("handoff", {"agent": "lead", "reason": "Money."})
    model.add(handoff, Call("clerk", {"task": "Pay."}), Call("refund", {"amount": 5}), "No.", "Ok.")
    out, err = cli("chat", stdin=b"Refund me.\nn\n")
    assert out == "Ok.\n" and not cli.refunds
    lines = ["default handed off to lead. Money.", "clerk works in child-", "Approve refund"]
    assert [line for line in (*lines, "Denied.", "clerk succeeded: No.") if line not in err] == []


def test_a_failed_instance_stays_failed_after_a_message_and_is_retried(cli, server, model):
    (cli.folder / "a").write_text("first")
    err = cli("workflows", "run", "files", '["a", "b"]', "--id", "w", status=1)[1]
    assert "read.0: completed" in err and "sojourn workflows retry w" in err
    cli("run", "--session", "w", "Why did it fail?")
    assert cli("workflows")[0].splitlines()[1].split()[:3] == ["w", "files", "failed"]
    shown = cli("workflows", "show", "w")[0]
    assert "✗ read failed, 1 of 2 items completed" in shown and "✗ read.1 failed" in shown
    assert "- extra (default) skipped: input.extra is absent" in shown
    assert re.search(r"status:? +failed", shown)
    (cli.folder / "a").rename(cli.folder / "b")
    assert json.loads(cli("workflows", "retry", "w")[0])["read"] == ["first", "first"]
    assert "it has completed" in cli("workflows", "retry", "w", status=1)[1]


def test_an_approver_is_shown_the_checks_evidence_and_edits_the_answer(cli, server, model):
    model.add("Teh end.")
    assert (
        "Teh end.\n  │ notes:\n  │ A fact."
        in cli("workflows", "run", "proof", "--id", "w", status=3)[1]
    )
    cli("reviews", "approve", "w", "--answer", '"The end."')
    assert cli.json("workflows", "run", "--id", "w")["output"] == {"a": "The end."}
