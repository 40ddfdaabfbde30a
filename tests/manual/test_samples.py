"""The Python samples run as they are printed, beside their page's config.

Those of sdk.md are run in tests/sdk, and those of tools.md and loops.md in tests/acting.
"""

import sys
import tomllib
from pathlib import Path

import pytest

import sojourn
from sojourn_server.testing import Call, ScriptedServer
from tests.manual.pages import blocks


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("shop", None)


def block(page, language, holding):
    (found,) = [code for code in blocks(page, language) if holding in code]
    return found


def config_of(page, holding):
    return tomllib.loads(block(page, "toml", holding))


def run(code, **names):
    exec(code, names)
    return names


def test_the_readmes_program_streams_a_reply(capsys):
    with ScriptedServer(["A list of events."]) as server:
        run(block("README.md", "python", "Client").replace("127.0.0.1:50051", server.address))
    assert capsys.readouterr().out.strip() == "A list of events."
    assert server.model.requests[0].instructions == "Be brief."


def test_the_readmes_tool_waits_for_approval():
    Path("shop.py").write_text(block("README.md", "python", "# shop.py"))
    script = [Call("refund", {"order": "A-7", "amount": 5}), "Done."]
    with (
        ScriptedServer(script, config_of("README.md", "[tools.refund]")) as server,
        sojourn.Client(server.address) as client,
    ):
        session = client.session()
        (wait,) = session.call("Refund it.").waits
        session.approve(wait.id)
        assert server.model.request(1).wait().results[0].text == "Refunded 5 on A-7."


def test_a_server_runs_inside_a_program(capsys):
    (sample,) = blocks("docs/configuration.md", "python")
    run(sample)
    assert "You said: Hello" in capsys.readouterr().out


def test_a_preview_shows_what_the_context_provider_adds(capsys):
    page = "docs/context.md"
    provider, preview = blocks(page, "python")
    Path("shop.py").write_text(provider)
    with (
        ScriptedServer(None, config_of(page, "shop:account")) as server,
        sojourn.Client(server.address) as client,
    ):
        session = client.session(metadata={"user": "u-1"})
        run(preview, session=session)
        session.call("Where is my order?")
    (request,) = server.model.requests
    assert "The customer is u-1." in request.instructions
    assert capsys.readouterr().out == f"scripted:model {request.raw.decode()}\n"


def test_a_session_is_searched_forked_moved_and_updated(capsys):
    with (
        ScriptedServer(["Done.", "At nine."]) as server,
        ScriptedServer() as other,
        sojourn.Client(server.address) as client,
        sojourn.Client(other.address) as other_client,
    ):
        session = client.session()
        session.call("Refund order 7.")
        move = block("docs/sessions.md", "python", "delete_session")
        samples = "".join(blocks("docs/sessions.md", "python")).replace(move, "")
        names = run(samples, session=session, client=client, other_client=other_client)
        assert [title for _, title in names["sidebar"]] == ["Opening hours"]
        assert (names["title"], len(names["rated"])) == ("Refund for order 7", 1)
        assert names["fork"].info().forked_from.session_id == session.id
        assert names["copy"].info().last_result.text == "Done."
        assert session.info().agent.instructions == ""
        names = run(move, session=names["fork"], client=client, other_client=other_client)
        assert names["copy"].info().last_result.text == "Done."
        assert names["copy"].id not in [each.id for each in client.list_sessions()]
    assert capsys.readouterr().out == "2 user Refund order 7.\n"


def test_turns_are_rewound_and_brought_in():
    with ScriptedServer() as server, sojourn.Client(server.address) as client:
        samples = "".join(blocks("docs/rewinding.md", "python"))
        names = run(samples, session=(first := client.session()), client=client)
        assert [turn.rewound for turn in first.turns()] == [True] * 3
        assert [turn.brought_in for turn in names["session"].turns()] == [True, False]


def test_the_scripted_model_tests_an_agent():
    Path("shop.py").write_text("def refund(amount: int): return 'Refunded.'")
    config = 'agents.default.tools = ["refund"]\ntools.refund.python = "shop:refund"'
    Path("sojourn.toml").write_text(config)

    def talk(address):
        with sojourn.Client(address) as client:
            assert client.session().call("Refund it.").text == "Done."

    (sample,) = blocks("docs/models.md", "python")
    run(sample.replace("...", "talk(server.address)"), talk=talk)


TICKETS = """
from mcp.server import MCPServer

server = MCPServer("tickets")

@server.tool()
def close_ticket(priority: str) -> str:
    return "Closed."

server.run()
"""


def test_the_review_function_holds_only_urgent_mcp_calls():
    sample, _ = blocks("docs/mcp.md", "python")
    tickets = {"command": [sys.executable, "-c", TICKETS], "review": run(sample)["needs_review"]}
    config = {"agents": {"default": {"tools": ["tickets"]}}, "mcp": {"tickets": tickets}}
    script = [Call("tickets_close_ticket", {"priority": each}) for each in ("low", "high")]
    with ScriptedServer(script, config) as server, sojourn.Client(server.address) as client:
        (wait,) = client.session().call("Close both.").waits
        assert server.model.requests[1].results[0].text.startswith("Closed.")
    assert "high" in wait.review.call.arguments_json


def test_the_skill_is_listed_and_loads():
    page = "docs/skills.md"
    Path("skills/refunds").mkdir(parents=True)
    Path("skills/refunds/SKILL.md").write_text(block(page, "markdown", "name: refunds"))
    with (
        ScriptedServer(
            [Call("load_skill", {"name": "refunds"}), "Done."], config_of(page, "skills")
        ) as server,
        sojourn.Client(server.address) as client,
    ):
        client.session().call("I want my money back.")
    first, second = server.model.requests
    assert "How to decide on a refund." in first.instructions
    assert "Look up the order first." in second.results[0].text


def test_the_tokens_have_the_powers_that_they_are_given(monkeypatch):
    monkeypatch.setenv("BACKEND_TOKEN", "the-backend-secret")
    monkeypatch.setenv("WIDGET_TOKEN", "the-widget-secret")
    config = config_of("docs/access.md", "[tokens.backend]")
    with (
        ScriptedServer(None, config, agents={"support": {}}) as server,
        sojourn.Client(server.address, token="the-backend-secret") as backend,
        sojourn.Client(server.address, token="the-widget-secret") as widget,
    ):
        widget.session("s", agent="support").call("Hello.")
        assert [session.id for session in backend.list_sessions()] == ["s"]
        with pytest.raises(sojourn.SojournError) as refused:
            widget.session().call("Hello.")
    assert refused.value.reason == "TOKEN_RESTRICTED"
