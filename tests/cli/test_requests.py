"""`sojourn sessions request`."""

from tests.change.support import positions


def test_a_pipe_gets_the_bytes_that_were_sent(cli, client, model):
    model.add("Fine.")
    (session := client.session("s", agent="default")).call("Grüße \x9b2J")
    seq, raw = str(*positions(session, "assistant_message")), model.requests[-1].raw
    out, err = cli("sessions", "request", "s", seq)
    assert out.encode() == raw and err.endswith("(reply) is exact.\n")
    shown = cli.json("sessions", "request", "s", seq, "--number", "1")
    assert (shown["body"].encode(), shown["exact"], shown["gaps"]) == (raw, True, [])
    assert "no model call" in cli.refused("sessions", "request", "s", "1")
