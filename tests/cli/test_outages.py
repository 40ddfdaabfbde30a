"""What the commands say about outages, retries, sources and faults of the server."""

import pytest

from sojourn_server.core.turn import failures, progress, turns
from sojourn_server.testing import Call, Reply
from tests.cli.support import REFUND, Terminal
from tests.sdk.support import until

DOWN = Reply(status=503, error="Down\x1b[2J for repairs.", headers={"x-request-id": "req-7"})
BACK = "The model is answering again."


@pytest.fixture
def cli(cli):
    without_quick_retries(cli)
    return cli


def without_quick_retries(cli, more=REFUND):
    cli.configure(more)
    config = cli.config.replace("[providers.scripted]", "[providers.scripted]\nretries = 0")
    (cli.folder / "sojourn.toml").write_text(config)


def test_a_private_server_waits_out_an_outage_and_says_so_once(cli, model):
    for command, stdin in ((("run", "hi"), b""), (("chat",), b"hi\n")):
        model.add(DOWN, DOWN, "Hello.")
        out, err = cli(*command, stdin=stdin)
        assert out == "Hello.\n"
        assert err.count("is down. Waiting until") == err.count("repairs") == err.count(BACK) == 1
        assert "\x1b" not in err
        assert "Expired" not in err


def test_a_failure_names_its_request_and_can_be_retried(cli, model):
    without_quick_retries(cli, "patience = 0")
    model.add(DOWN, "Hello.", DOWN, "Again.")
    err = cli.refused("run", "--session", "s", "--agent", "default", "hi")
    assert "provider request id: req-7" in err
    assert cli("sessions", "retry", "s")[0] == "Hello.\n"
    out, err = cli("chat", "--session", "s", stdin=b"more\n/retry\n", status=1)
    assert out.endswith("Again.\n")
    assert "Turn 4 goes on from turn 3." in err


def test_an_outage_shows_in_the_views_but_is_no_review(cli, client, model, monkeypatch):
    monkeypatch.setattr(failures, "outage_pause_ms", lambda *_: 120_000)
    model.add(DOWN, "Healthy.")
    session = client.session()
    session.start_loop("Check.", every="1h", max_iterations=1)
    until(session.outage)
    assert "next try" in cli("sessions", "show", session.id)[0]
    assert "for as long as it takes" in cli("loops", "show", session.id, "1")[0]
    assert cli("reviews", "list") == ("", "No reviews.\n")
    assert cli("sessions", "retry", session.id)[0] == "Healthy.\n"


def test_a_question_is_withdrawn_when_the_server_drops_its_work(cli, client, model, monkeypatch):
    def broken(*_, **__):
        raise RuntimeError("a bug")

    model.add(Call("refund", {"amount": 5}), "Taken as a message.\n")
    session = client.session()
    assert session.call("Refund.").status == "waiting"
    with Terminal(cli, "--session", session.id) as terminal:
        terminal.expect("Approve refund")
        with monkeypatch.context() as patch:
            patch.setattr(turns, "end_turn", broken)
            patch.setattr(progress, "advance_turn", broken)
            session.anchor("here")
        terminal.expect("fault of its own")
        assert any(event.session_faulted.dropped for event in session.events())
        terminal.type("y\r")
        terminal.expect("Taken as a message.")
        terminal.quit()


def test_sources_follow_a_reply_as_plain_text(cli, client, model, monkeypatch):
    record = turns.record_reply

    def citing(draft, reply):
        reply.model_version = "model-7"
        for _ in range(2):
            reply.sources.add(title="A\x1b[2J\npage", url="https://example.invalid/a")
        record(draft, reply)

    monkeypatch.setattr(turns, "record_reply", citing)
    out, err = cli("run", "--session", "s", "--agent", "default", "hi")
    assert (out, err) == ("You said: hi\n", "· Source: A\\x1b[2J page https://example.invalid/a\n")
    assert err in cli("sessions", "show", "s")[0]
    reply = client.session("s").wait()
    assert (reply.model_version, len(reply.sources)) == ("model-7", 2)


def test_a_workflow_tells_of_an_outage_once(cli, model):
    without_quick_retries(cli, '[workflows.w.steps.a]\nparticipant = "default"\ntask = "Write."')
    model.add(DOWN, DOWN, "Written.")
    out, err = cli("workflows", "run", "w")
    assert "Written." in out
    assert err.count("is down. Waiting for as long as it takes.") == 1
