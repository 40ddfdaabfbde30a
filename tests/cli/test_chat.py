from sojourn_server.testing import Call, Gate, Reply
from tests.cli.support import Terminal
from tests.harness import ServerProcess

CTRL_C = "\x03"


def conversation(client):
    (state,) = client.list_sessions()
    return [entry.text for entry in client.session(state.id).transcript()]


def test_typing_steers_and_ctrl_c_cancels(cli, client, model):
    model.add(Reply(["Once upon\n", first := Gate()]), Reply(["A dragon\n", second := Gate()]))
    with Terminal(cli) as terminal:
        terminal.type("A story.\r")
        terminal.expect("Once upon")
        terminal.type("With dragons.\r")
        first.aborted.wait()
        terminal.expect("A dragon")
        terminal.type(CTRL_C)
        second.aborted.wait()
        terminal.expect("Cancelled.")
        terminal.type("\x1b[200~Bye\x07.\x1b[201~\r")
        terminal.expect("You said: Bye\\x07.\r")
        terminal.quit()
    assert b"\x07" not in terminal.seen
    assert conversation(client)[:5] == [
        "A story.",
        "Once upon\n",
        "With dragons.",
        "A dragon\n",
        "The turn was cancelled.",
    ]


def test_a_chat_outlives_a_killed_server_and_repeats_no_text(cli, model):
    model.add(Reply(["Once upon\n", Gate()]), "Once upon\na time.\n")
    with ServerProcess(cli.folder, cli.config) as server, Terminal(cli) as terminal:
        terminal.type("A story.\r")
        terminal.expect("Once upon")
        server.kill()
        server.start()
        terminal.expect("a time.")
        terminal.quit()
    assert terminal.seen.count(b"Once upon") == 1


def test_a_review_is_asked_inline_and_a_loop_runs_on_a_private_server(cli, model):
    model.add(Call("refund", {"amount": 5}), "Done.")
    with Terminal(cli) as terminal:
        terminal.type("Refund me.\r")
        terminal.expect("? Approve refund")
        terminal.type("y\r")
        terminal.expect("refund succeeded: Refunded 5.")
        terminal.expect("Done.\r")
        terminal.type("/loop 1s Check.\r")
        terminal.expect("Loop 1: Check.")
        terminal.expect("Loop 1: Check.")
        terminal.quit()
    assert cli.refunds == ["5"]


def test_piped_lines_wait_their_turn_and_commands_never_reach_the_model(cli, client, model):
    lines = b"\xef\xbb\xbfone\r\n\n/nope\ncaf\xe9\n/new\n//help\n/quit\nnever\n"
    out, err = cli("chat", stdin=lines, status=1)
    newest, _ = client.list_sessions()
    assert out == f"You said: one\nNow in session {newest.id}.\nYou said: /help\n"
    assert "no command /nope" in err
    assert "not UTF-8" in err
    assert len(model.requests) == 2


def test_only_an_exact_answer_approves(cli, server, model):
    call = Call("refund", {"amount": 5})
    model.add(call, call, call)
    lines = b'Refund me.\nyes, but later\nn: too much\ne: {"amount": 2}\n'
    cli("chat", stdin=lines, status=1)
    assert cli.refunds == ["2"]
    assert "too much" in model.requests[1].results[-1].text
