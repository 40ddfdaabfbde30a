"""`sojourn reviews list` under a token that may only review."""

import sojourn
from sojourn_server import Review
from sojourn_server.testing import Reply, ScriptedServer
from tests.access.support import secret_of, with_variables

TOKENS = {"app": {"scopes": ["chat"]}, "desk": {"scopes": ["review"]}}


def test_a_reviewer_finds_what_waits_and_reads_all_of_a_long_reply(cli, monkeypatch):
    text, tokens = "word " * 220_000 + "The end.", with_variables(TOKENS, monkeypatch)
    agents = {"default": {"output_guards": [lambda said: Review("Hm.") if said == text else None]}}
    with (
        ScriptedServer(["Short.", Reply([text])], agents=agents, tokens=tokens) as server,
        sojourn.Client(server.address, token=secret_of("app")) as client,
    ):
        for name in "done", "held":
            client.session(name, agent="default").call("Go.")
        cli.env |= {"SOJOURN_SERVER": server.address, "SOJOURN_TOKEN": secret_of("desk")}
        (listed,) = cli.json("reviews", "list")
    assert (listed["session_id"], listed["subject"]) == ("held", f"the reply: {text}")
