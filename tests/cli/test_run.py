import signal
import subprocess
import sys

from sojourn import v1 as pb
from sojourn_server.testing import Call, Gate, Reply
from tests.cli.support import REFUND, Reader, finish
from tests.harness import PATIENCE


def test_stdin_and_attachments_reach_the_model_and_only_the_reply_is_printed(cli, client, model):
    (cli.folder / "dot.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    model.add("A dot.")
    piped = "naïve\r\ntext\r\n".encode("utf-8-sig")
    assert cli("run", "Read:", "-", "--attach", "dot.png", stdin=piped) == ("A dot.\n", "")
    (state,) = client.list_sessions()
    (turn,) = client.session(state.id).turns()
    assert turn.input.text == "Read: naïve\ntext"
    assert turn.input.attachments[0].media_type == "image/png"


def test_an_attached_file_can_state_its_charset(cli, client, model):
    (cli.folder / "x.csv").write_bytes("Müller;Köln".encode("cp1252"))
    assert "--attach 'FILE;charset=" in cli.refused("run", "Read.", "--attach", "x.csv")
    assert "'y.csv' does not" in cli.refused("run", "--attach", "y.csv;charset=cp1252", status=2)
    model.add("Read.")
    cli("run", "Read.", "--attach", "x.csv; charset=windows-1252")
    assert model.requests[-1].text.endswith('"x.csv" (text/plain, 11 bytes)]\nMüller;Köln')


def test_a_reply_that_reaches_the_output_limit_says_so(cli, client, model):
    model.add(*[Reply("Once upon", finish="length")] * 2)
    assert cli("run", "A story.", status=4) == (
        "Once upon\n",
        "The reply reached its output limit.\n",
    )
    assert client.session().call("A story.").finish_reason == "length"


def test_text_streams_and_ctrl_c_cancels_the_turn(cli, client, model):
    model.add(Reply(["Once upon", gate := Gate()]))
    process = cli.start("run", "A story.")
    Reader(process.stdout.fileno()).expect("Once upon")
    process.send_signal(signal.SIGINT)
    finish(process, status=130)
    gate.aborted.wait()
    (state,) = client.list_sessions()
    assert state.last_result.status == pb.TURN_STATUS_CANCELLED


def test_a_closed_pipe_cancels_the_turn_in_silence(cli, server, model):
    model.add(Reply(["one", first := Gate(), "two", second := Gate()]))
    with cli.start("run", "Count.") as process:
        Reader(process.stdout.fileno()).expect("one")
        process.stdout.close()
        first.open()
        second.aborted.wait()
        assert (process.wait(PATIENCE), process.stderr.read()) == (1, b"")


def test_withdrawn_text_is_set_apart_from_the_retry(cli, server, model):
    model.add(Reply(["Wrong", gate := Gate()], drop=True), "Right.")
    process = cli.start("run", "Hi.")
    Reader(process.stdout.fileno()).expect("Wrong")
    gate.open()
    out, err = finish(process)
    assert out == "\nRight.\n"
    assert "withdrawn" in err


def test_a_failed_turn_gives_its_cause_and_exits_with_one(cli, server, model):
    model.add(Reply(status=401, error="bad \x1b[31mkey"))
    out, err = cli("run", "--json", "Hi.", status=1)
    assert '"status": "failed"' in out
    assert "key" in err
    assert "\x1b" not in out + err


def test_no_escape_sequence_is_printed_and_json_keeps_the_text(cli, server, model):
    hostile = "a\x1b]0;title\x07\x9b2J\rb"
    model.add(hostile)
    shown = "a\\x1b]0;title\\x07\\x9b2Jb"
    assert cli("run", "--session", "s", "--agent", "default", hostile)[0] == shown + "\n"
    for command in (["list"], ["show", "s"], ["transcript", "s"], ["show", "s", "--json"]):
        out, _ = cli("sessions", *command)
        assert "title" in out
        assert not set(out) & set("\x1b\x07\x9b\r")
    assert cli.json("sessions", "show", "s")["last_result"]["text"] == hostile


def test_a_review_stops_the_run_and_a_bare_approval_sees_the_turn_through(cli, model):
    model.add(Call("refund", {"amount": 5}), "All done.")
    err = cli.refused("run", "Refund me.", status=3)
    assert 'refund {"amount"' in err
    session_id, wait_id = err.split()[-2:]
    out, err = cli("reviews", "approve", session_id, wait_id)
    assert out == "All done.\n"
    assert "chatter" in err
    assert cli.refunds == ["5"]


def test_bad_input_is_named(cli, server):
    assert "nothing to send" in cli.refused("run", status=2)
    assert "stdin is not UTF-8 text: see byte 4" in cli.refused("run", stdin=b"caf\xe9")
    assert "TEXT is not UTF-8" in cli.refused("run", b"caf\xe9")
    assert "--agent default" in cli.refused("run", "--session", "typo", "Hi.")
    assert "nobody" in cli.refused("run", "--agent", "nobody", "Hi.")


def test_closed_standard_streams_do_no_harm(cli, server, model):
    script = '"$0" -m sojourn_server run Hi. - <&- >&-'
    done = subprocess.run(["sh", "-c", script, sys.executable], env=cli.env, capture_output=True)
    assert (done.returncode, done.stderr, len(model.requests)) == (0, b"", 1)


def test_secrets_come_from_the_environment(cli, model):
    cli.configure(REFUND + 'secrets = ["SHOP_TOKEN"]')
    assert "hush" not in cli.refused("run", "Hi.", "--secret", "SHOP_TOKEN=hush", status=2)
    cli.env["SHOP_TOKEN"] = "Refunded"
    model.add(Call("refund", {"amount": 5}), "Done.")
    waiting = cli.json("run", "Refund.", "--secret", "SHOP_TOKEN", status=3)
    cli("reviews", "approve", waiting["session_id"], "--secret", "SHOP_TOKEN")
    assert model.requests[-1].results[0].text == "[secret] 5."
