"""The SDK and the CLI with an end user's token, against a server process."""

import asyncio
import re

import pytest

import sojourn
from sojourn_server.testing import Call, Gate, Reply, ScriptedModel
from tests.cli.support import Cli
from tests.harness import ServerProcess, lasting_port

CODE = """
from sojourn_server import Context

def crm(context: Context) -> str:
    return "PRIVATE" if context.secrets["crm"] else ""

def refund() -> str:
    return "PRIVATE"
"""
AGENTS = """
    instructions = "PRIVATE"
    tools = ["ask_user", "crm", "refund", "later"]
    subagents = ["helper"]
    [agents.helper]
    model = "scripted:model"
    [tools]
    crm = { python = "desk:crm", secrets = ["crm"] }
    refund = { python = "desk:refund", review = "always" }
    later = { python = "desk:refund", background = true }
    [workflows.flow]
    output = "only"
    steps.only = { participant = "helper", task = "Do it." }
    [tokens.backend]
    token_env = "BACKEND_TOKEN"
    tenant = "acme"
    scopes = ["chat", "review", "configure", "admin"]
    [jwt]
    issuer = "the-issuer"
    audience = "sojourn"
"""
CALLS = {
    "ask": Call("ask_user", {"question": "Which colour?"}),
    "delegate": Call("helper", {"task": "locate"}),
    "fail": Reply(status=400, error="PRIVATE"),
    **{name: Call(name, {}) for name in ("crm", "refund", "later", "locate")},
}


def obedient(request):
    return "Done." if request.results else CALLS.get(request.text, "Hello there.")


@pytest.fixture
def serve(tmp_path, issuer):
    def serve(model):
        cli = Cli(tmp_path, model)
        cli.configure(AGENTS + f'jwks = "{issuer.config()["jwks"]}"')
        (tmp_path / "desk.py").write_text(CODE)
        server = ServerProcess(tmp_path, cli.config, {"BACKEND_TOKEN": "backend"})
        cli.env["SOJOURN_SERVER"] = server.address = f"127.0.0.1:{lasting_port()}"
        return server, cli

    return serve


@pytest.fixture
def site(serve):
    with ScriptedModel(obedient) as model:
        server, cli = serve(model)
        with server:
            yield server.address, cli


def test_the_sdk_holds_a_whole_conversation(site, user):
    def locate(context: sojourn.Context) -> str:
        located.append(context.idempotency_key)
        return "here"

    address, located = site[0], []
    with (
        sojourn.Client(address, token="backend") as backend,
        sojourn.Client(address, token=user()) as ann,
    ):
        backend.session("s", owner="ann", tools=[sojourn.Tool(locate, for_user=True)]).info()
        session = ann.session("s", tools=[locate])
        assert "".join(session.stream("hi")) == "Hello there."
        assert [session.call(text).text for text in ("locate", "delegate")] == ["Done."] * 2
        assert len(set(located)) == 2
        session.answer(session.call("ask").waits[0], "Red.")
        assert session.wait().text == "Done."
        (review,) = session.call("refund").waits
        backend.session("s").approve(review.id)
        assert session.wait().text == "Done."
        session.call("later")
        assert session.outcome().done
        with pytest.raises(sojourn.TurnFailedError) as failed:
            session.call("fail")
        assert "PRIVATE" not in f"{failed.value} {session.transcript().markdown()}"
        said = [entry.text for entry in session.transcript() if entry.role == "user"]
        assert said == ["hi", "locate", "delegate", "ask", "refund", "later", "fail"]
        assert [hit.turn for hit in session.search("delegate")] == [3]
        fork, new = session.fork(), ann.session()
        assert new.call("hi").text == "Hello there."
        session.delete()
        assert {each.id for each in ann.list_sessions()} == {fork.id, new.id}
        for create in (backend.session, lambda **given: backend.start_workflow("flow", **given)):
            with pytest.raises(sojourn.InvalidArgumentError, match="owner cannot be empty"):
                create(owner="")


async def test_a_stream_outlives_a_kill_and_brings_its_secrets_again(serve, user):
    cut, call = Gate(), Call("crm", {})
    script = [Reply(["Let me ", cut]), Reply("Let me see.", calls=[call]), "Done."]
    with ScriptedModel(script) as model:
        server, _ = serve(model)
        with server:
            async with sojourn.AsyncClient(server.address, token=user()) as ann:
                stream = ann.session().stream("crm", secrets={"crm": "ann's own"})
                text = await anext(stream)
                server.kill()
                await asyncio.to_thread(server.start)
                text += "".join([chunk async for chunk in stream])
                assert (text, stream.reply.status) == ("Let me see.\n\nDone.", "completed")


def test_the_cli_chats_and_reads_with_an_end_users_token(site, user):
    cli = site[1]
    cli.env["SOJOURN_TOKEN"] = "backend"
    cli("run", "--session", "s", "--agent", "default", "--owner", "ann", "hi")
    assert "does not belong" in cli.refused("run", "--session", "s", "--owner", "bob", "hi")
    assert "cannot be empty" in cli.refused("run", "--owner", "", "hi")
    cli("workflows", "run", "flow", "--id", "w", "--owner", "ann")
    cli.env["SOJOURN_TOKEN"] = user()
    lines = b"ask\nRed.\nlater\n/info\n/search colour\n/new\nhi\n"
    out, err = cli("chat", "--session", "s", stdin=lines)
    assert "Done." in out and out.endswith("Hello there.\n") and "Which colour?" in err
    shown = [out, err, *cli("run", "--session", "s", "refund", status=3)]
    shown += cli("sessions", "show", "s") + cli("sessions", "transcript", "s")
    shown += cli("workflows", "show", "w") + cli("sessions", "list")
    assert "PRIVATE" not in "".join(shown)
    listed = cli.json("sessions", "list")
    assert len(listed) == 3 and {"s", "w"} < {session["id"] for session in listed}


def test_an_end_user_rewinds_and_is_not_shown_the_notice(site, user):
    address, _ = site
    history = [{"role": "user", "content": "Earlier."}, {"role": "assistant", "content": "Yes."}]
    with sojourn.Client(address, token="backend") as backend:
        backend.session("moved", owner="ann", history=history).info()
    with sojourn.Client(address, token=user("ann")) as client:
        session = client.session("moved")
        session.call("crm", secrets={"crm": "key"})
        assert session.regenerate(secrets={"crm": "key"}).text
        assert session.edit("Hello.").turn == 4
        turns = [(turn.input.text, turn.brought_in) for turn in session.turns() if not turn.rewound]
        assert turns == [("Earlier.", True), ("Hello.", False)]
        assert [entry.text for entry in session.transcript().present()][:2] == ["Earlier.", "Yes."]
        assert not list(session.search("PRIVATE"))
        assert not any(b"PRIVATE" in event.SerializeToString() for event in session.events())
        with pytest.raises(sojourn.PermissionDeniedError):
            client.session(history=history).info()


def test_the_cli_tells_an_end_user_what_is_not_theirs(site, user):
    address, cli = site
    cli.env["SOJOURN_TOKEN"] = user()
    cli("run", "--session", "s", "--agent", "default", "hi")
    assert re.search(r"\d\d:\d\d +Hello there", cli("sessions", "list")[0])
    assert "Waiting for someone else" in cli("run", "--session", "s", "refund", status=3)[1]
    out, err = cli("chat", "--session", "s", stdin=b"/usage\ny\n", status=1)
    assert "Usage is hidden" in out + err and "nothing was sent" in err
    assert "Waiting for someone else" in err
    with sojourn.Client(address, token="backend") as backend:
        assert len(backend.session("s").reviews()) == 1
    cli("chat", "--session", "s", stdin=b"steer: never mind\n")


def test_a_user_brings_a_secret_that_was_forgotten_during_a_review(serve, user):
    with ScriptedModel([Call("refund", {}), Call("crm", {}), "Done."]) as model:
        server, _ = serve(model)
        with (
            server,
            sojourn.Client(server.address, token="backend") as backend,
            sojourn.Client(server.address, token=user()) as ann,
        ):
            session, secrets = ann.session(), {"crm": "ann's own"}
            (review,) = session.call("hi", secrets=secrets).waits
            server.kill()
            server.start()
            backend.session(session.id).approve(review.id)
            assert session.wait().waits[0].secret.names == ["crm"]
            assert session.wait(secrets=secrets).text == "Done."


@pytest.mark.parametrize("way", ["call", "cast", "steer"])
def test_a_refused_first_message_leaves_nothing_in_the_list(site, user, way):
    with sojourn.Client(site[0], token=user()) as ann:
        session = ann.session()
        with pytest.raises(sojourn.InvalidArgumentError):
            getattr(session, way)("")
        assert not [*ann.list_sessions(), *ann.list_sessions(order="creation")]
        session.call("hi")
        assert [each.id for each in ann.list_sessions()] == [session.id]


def test_the_cli_gives_sessions_to_the_users_in_their_labels(site, user):
    address, cli = site
    cli.env["SOJOURN_TOKEN"] = "backend"
    with sojourn.Client(address, token="backend") as backend:
        backend.session("a", metadata={"user": "ann"}, tools=[]).call("delegate")
        backend.session("b", metadata={"user": "ann"}, owner="bob").info()
        for name in "cd":
            backend.session(name, agent="default").info()
    for given in (1, 0):
        out, err = cli("sessions", "set-owner", "--from-label", "user", status=1)
        assert out.endswith(f": {given}\n") and err.count("cannot be given") == 1
    cli("sessions", "set-owner", "c", "ann")
    cli("sessions", "fork", "d", "--id", "e", "--owner", "ann")
    with sojourn.Client(address, token=user()) as ann:
        assert {each.id for each in ann.list_sessions()} == {"a", "c", "e"}
