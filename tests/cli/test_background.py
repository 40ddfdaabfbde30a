"""Background calls and progress, as the commands show them."""

import pytest

from sojourn_server.testing import Call, Gate, Reply
from tests.cli.support import REFUND, Reader, Terminal, finish

CRAWLER = """
from pathlib import Path
from sojourn import Context

def crawl(context: Context) -> str:
    context.progress("Page \\x1b[2Jone", done=1, total=2000)
    while not (Path(__file__).with_name("go").exists() or context.cancelled.wait(0.01)):
        pass
    return "Crawled."
"""
TOOLS = (
    REFUND.replace('["refund"]', '["refund", "crawl", "fetch"]')
    + """
    background = true
    [tools.crawl]
    python = "cli_shop:crawl"
    background = true
    [tools.fetch]
    python = "cli_shop:crawl"
"""
)
PAY, CRAWL = Call("refund", {"amount": 5}), Call("crawl", {})
PROGRESS = "Page \\x1b[2Jone (1 of 2,000)"


@pytest.fixture
def cli(cli):
    shop = cli.folder / "cli_shop.py"
    shop.write_text(shop.read_text() + CRAWLER)
    cli.configure(TOOLS)
    cli.let_go = (cli.folder / "go").touch
    return cli


def test_a_review_in_the_background_takes_no_line_but_answer(cli, server, model):
    model.add(PAY, "I have asked.", "Good.", "It was paid.")
    with Terminal(cli) as terminal:
        terminal.type("Refund me.\r")
        terminal.expect("refund is pending in the background")
        terminal.expect("I have asked.\r")
        terminal.type("y\r")
        terminal.expect("Good.\r")
        assert not cli.refunds
        terminal.type("/answer\r")
        terminal.expect("Approve refund")
        terminal.type("/answer y\r")
        terminal.expect("The agent is told how refund ended.")
        terminal.expect("It was paid.\r")
        terminal.quit()
    assert cli.refunds == ["5"]
    assert b"This is from the server" not in terminal.seen


def test_piped_lines_do_not_wait_for_a_call_that_can_be_listed_and_cancelled(cli, client, model):
    model.add(CRAWL, "Begun.", "Nine.")
    out, err = cli("chat", "--session", "s", "--agent", "default", stdin=b"Go.\nWhen?\n/calls\n")
    (call,) = client.get_session("s").background_calls
    assert out == f"Begun.\nNine.\n{call.id}  crawl {{}}\n"
    assert f"Pending in the background as {call.id}: crawl" in err
    assert cli("sessions", "calls", "s")[0].split()[3:] == [call.id, "running", "crawl", "{}"]
    assert f"background    crawl ({call.id})" in cli("sessions", "show", "s")[0]
    cli("sessions", "cancel-call", "s", call.id)
    assert cli.json("sessions", "calls", "s") == []
    assert "no pending background call" in cli.refused("sessions", "cancel-call", "s", call.id)
    shown = cli("sessions", "show", "s")[0]
    assert "crawl unknown" in shown and "Cancelled." not in shown and "> [" not in shown


@pytest.mark.parametrize("private", [True, False])
def test_run_ends_well_with_a_review_pending_and_says_how_to_answer(cli, model, request, private):
    if not private:
        request.getfixturevalue("server")
    model.add(PAY, "I have asked.", "It was paid.")
    out, err = cli("run", "--session", "s", "--agent", "default", "Refund me.")
    assert out == "I have asked.\n"
    assert "Pending in the background" in err and "sojourn reviews approve|deny s " in err
    assert "waiting (review)" in cli("sessions", "calls", "s")[0]
    assert cli("reviews", "approve", "s")[0] == ("It was paid.\n" if private else "")


def test_run_leaves_a_running_call_to_the_server(cli, server, model):
    model.add(CRAWL, "Begun.")
    summary = cli.json("run", "Go.")
    assert (summary["text"], summary["background_calls"][0]["name"]) == ("Begun.", "crawl")


@pytest.mark.parametrize(
    ("args", "printed"),
    [
        ([], "Begun.\nAll done.\n"),
        (["--no-stream"], "Begun.\n"),
        (["--wait"], "Begun.\nAll done.\n"),
    ],
)
def test_run_sees_a_call_through_on_its_own_server_or_if_asked(cli, model, request, args, printed):
    if "--wait" in args:
        request.getfixturevalue("server")
    model.add(CRAWL, "Begun.", "All done.")
    with cli.start("run", *args, "Go.") as process:
        Reader(process.stderr.fileno()).expect("Waiting for the calls in the background")
        cli.let_go()
        out, err = finish(process)
    assert out == printed
    assert "crawl succeeded: Crawled." in err and "Pending" not in err


def test_progress_is_live_and_puts_no_break_into_the_reply(cli, server, model):
    model.add(Reply(["Let me see."], calls=[Call("fetch", {})]), "Done.")
    with cli.start("run", "Go.") as process:
        Reader(process.stderr.fileno()).expect(f"· fetch: {PROGRESS}\n")
        cli.let_go()
        assert finish(process)[0] == "Let me see.\n\nDone.\n"


def test_a_call_that_ends_during_a_reply_neither_breaks_nor_repeats_it(cli, client, model):
    model.add(CRAWL, Reply(["Once upon ", gate := Gate(), "a time."]))
    with cli.start("chat", "--session", "s", "--agent", "default") as process:
        process.stdin.write(b"Go.\n")
        process.stdin.flush()
        Reader(process.stdout.fileno()).expect("Once upon ")
        client.session("s").cancel_call(client.get_session("s").background_calls[0])
        Reader(process.stderr.fileno()).expect("crawl unknown")
        gate.open()
        assert finish(process)[0].splitlines()[0] == "a time."


def test_progress_stays_text_on_a_terminal(cli, server, model):
    model.add(Call("fetch", {}), "Done.")
    with Terminal(cli) as terminal:
        terminal.type("Go.\r")
        terminal.expect("2,000)")
        cli.let_go()
        terminal.expect("Done.\r")
        terminal.quit()
    assert b"\\x1b[2Jone" in terminal.seen and b"\x1b[2J" not in terminal.seen
