"""Calls that lack a secret. Each command has its own server, which forgets the secrets."""

import pytest

from sojourn_server.testing import Call, ScriptedModel
from tests.cli.support import REFUND, Terminal
from tests.sdk.support import until

PAY = Call("refund", {"amount": 5})
SESSION = ("--session", "s", "--agent", "default")
NEEDS = 'secrets = ["TOK"]\n'
UNREVIEWED = REFUND.replace('"always"', '"never"') + NEEDS


def by_agent(request):
    """A parent and its child in the background ask for their replies in either order."""
    if len(request.messages) > 1:
        return "Done."
    return PAY if "refund" in request.tools else Call("kid", {"task": "Pay."})


@pytest.fixture
def script():
    return None


@pytest.fixture
def model(script):
    with ScriptedModel(script) as model:
        yield model


@pytest.fixture
def cli(cli):
    cli.env |= {"TOK": "hush-hush", "PIN": "hush-1234"}
    return cli


@pytest.mark.parametrize("background", ["true", "false"])
def test_an_approval_tells_of_a_missing_secret_which_is_listed_and_given(cli, model, background):
    cli.configure(REFUND + f'secrets = ["PIN", "TOK"]\nbackground = {background}')
    model.add(PAY, "Asked.", "Paid.")
    cli("run", *SESSION, "Refund.", "--secret", "TOK", status=0 if background == "true" else 3)
    _, err = cli("reviews", "approve", "s", status=3)
    (listed,) = cli.json("reviews", "list")
    advice = f"sojourn reviews give-secrets s {listed['wait']['id']} --secret PIN --secret TOK"
    assert advice in err and advice in cli("reviews", "list")[0]
    assert advice in cli.refused("reviews", "approve", "s", "--secret", "TOK")
    assert "--secret NAME" in cli.refused("reviews", "give-secrets", "s", status=2)
    assert "--secret PIN" in cli("reviews", "give-secrets", "s", "--secret", "TOK", status=3)[1]
    assert not cli.refunds
    cli("reviews", "give-secrets", "s", "--secret", "TOK", "--secret", "PIN")
    assert cli.refunds == ["5"]


@pytest.mark.parametrize("script", [by_agent])
def test_a_servers_approval_tells_of_a_missing_secret_in_a_subagent(cli, request):
    cli.configure('subagents = ["kid"]\n[agents.kid]\nbackground = true' + REFUND + NEEDS)
    client = request.getfixturevalue("client")
    client.session("s", agent="default").call("Refund.")
    until(lambda: client.get_session("s").waits)
    assert "waiting (review)" in cli("sessions", "calls", "s")[0]
    assert "reviews give-secrets s" in cli("reviews", "approve", "s", status=3)[1]
    assert "waiting (secret)" in cli("sessions", "calls", "s")[0]
    cli("reviews", "give-secrets", "s", "--secret", "TOK")
    until(lambda: cli.refunds)


def test_runs_advice_leads_to_a_chat_that_gives_the_secret_on_a_yes(cli, model):
    cli.configure(UNREVIEWED)
    model.add(PAY, "Paid.")
    _, err = cli("run", *SESSION, "Refund.", status=3)
    assert "Go on with: sojourn chat --session s --secret TOK" in err
    assert "reviews give-secrets s" in cli("chat", *SESSION, stdin=b"y\n", status=1)[1]
    cli("chat", *SESSION, "--secret", "TOK", status=3)
    assert not cli.refunds
    assert cli("chat", *SESSION, "--secret", "TOK", stdin=b"y\n")[0] == "Paid.\n"
    assert cli.refunds == ["5"]


def test_a_chat_sends_its_secrets_with_messages(cli, model):
    cli.configure(UNREVIEWED)
    model.add(PAY, "Paid.")
    with Terminal(cli, "--secret", "TOK") as terminal:
        terminal.type("Refund.\r")
        terminal.expect("Paid.\r")
        terminal.quit()
    assert cli.refunds == ["5"]


def test_a_chat_sends_its_secrets_with_approvals(cli, model):
    cli.configure(REFUND + NEEDS)
    model.add(PAY, "Paid.")
    cli("run", *SESSION, "Refund.", status=3)
    cli("chat", *SESSION, "--secret", "TOK", stdin=b"y\n")
    assert cli.refunds == ["5"]


def test_a_later_message_gives_a_background_call_no_secret_but_an_answer_does(cli, model):
    cli.configure(UNREVIEWED + "background = true")
    model.add(PAY, "Asked.", "Hello.", "Paid.")
    assert "reviews give-secrets s" in cli("run", *SESSION, "Refund.")[1]
    cli("chat", *SESSION, "--secret", "TOK", stdin=b"y\n")
    assert not cli.refunds
    cli("chat", *SESSION, "--secret", "TOK", stdin=b"/answer y\n")
    assert cli.refunds == ["5"]
