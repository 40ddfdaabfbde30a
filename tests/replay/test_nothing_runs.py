"""A replay runs no tool of any kind, and touches no store."""

import re
import sys
import threading

import sojourn
from sojourn import v1 as pb
from sojourn_server.replay.player import Player
from sojourn_server.testing import Call, ScriptedModel, ScriptedServer, replay
from tests.replay.support import (
    Shop,
    details,
    exported,
    record,
    replayed,
    scripted,
    statuses,
)

MCP_SERVER = """
import sys
from mcp.server.mcpserver import MCPServer

server = MCPServer("bank", instructions="Amounts are in cents.")

@server.tool()
def pay(amount: int) -> str:
    with open(sys.argv[1], "a") as ledger:
        print(amount, file=ledger)
    return f"Paid {amount}."

server.run()
"""


def test_an_mcp_server_lists_its_tools_and_is_not_called(tmp_path):
    ledger = tmp_path / "ledger"
    bank = {"command": [sys.executable, "-c", MCP_SERVER, str(ledger)], "review": "never"}
    config = {"agents": {"default": {"tools": ["bank"]}}, "mcp": {"bank": bank}}
    pay, other = Call("bank_pay", {"amount": 5}), Call("bank_pay", {"amount": 6})
    recording = record([pay, "Paid."], config)
    report, requests = replayed(recording, [pay, other, "Paid."], config)
    assert details(report) == ['not recorded: bank_pay {"amount": 6}']
    assert "Amounts are in cents." in requests[0].instructions
    assert requests[1].results[0].text == "Paid 5." and ledger.read_text() == "5\n"

    bank["command"] = [sys.executable, "-c", "pass"]
    report, requests = replayed(recording, [], config)
    assert "mcp.bank has not listed its tools" in report.turns[0].error and not requests


def test_a_workers_tools_are_named_and_not_called(tmp_path):
    shop, script = Shop(), [Call("look", {"order": "A"}), "Found."]
    config = {"agents": {"default": {"tools": ["shop"]}}, "workers": {"shop": {}}}
    with ScriptedServer(script, config) as server, sojourn.Client(server.address) as client:
        worker = sojourn.Worker("shop", [shop.look], server.address)
        (thread := threading.Thread(target=worker.run, daemon=True)).start()
        session = client.session()
        session.call("Where is A?", until_done=True)
        worker.drain()
        thread.join()
        recording = exported(session)
    report, requests = replayed(recording, script, config, workers={"shop": [shop.look]})
    assert report.passed and requests[0].body == server.model.requests[0].body
    (file := tmp_path / "tools.json").write_text('[{"name": "look"}]', "utf-8-sig")
    assert replayed(recording, script, config, workers={"shop": [file]})[0].passed
    assert len(shop.runs) == 1
    report, _ = replayed(recording, [], config)
    assert statuses(report) == ["error"] and "--worker shop=" in str(report)


def test_memories_and_the_original_stay_as_they_are(tmp_path):
    config = {"agents": {"default": {"memory": "agent"}}, "store": str(tmp_path / "sojourn.db")}
    note, recall = Call("remember", {"text": "Likes tea."}), Call("recall", {"query": "tea"})
    script = [note, recall, "Noted."]
    with (
        ScriptedServer(script, config, store=config["store"]) as server,
        sojourn.Client(server.address) as client,
    ):
        session = client.session()
        session.call("I like tea.")
        before = exported(session), list(client.memories()), list(client.usage())
        script = [Call("remember", {"text": "Likes gin."}), recall, "Noted."]
        report, requests = replayed(session, script, config)
        assert statuses(report) == ["differs"] and "Likes tea." in requests[2].results[-1].text
        assert (exported(session), list(client.memories()), list(client.usage())) == before
        assert len(list(client.list_sessions())) == 1


def test_the_configured_store_is_never_opened(tmp_path):
    replayed(record(["Hi."], {}), None, {"store": str(tmp_path / "sojourn.db")})
    assert list(tmp_path.iterdir()) == []


def test_a_provider_is_offered_none_of_its_own_tools():
    remote = {"type": "mcp", "server_label": "bank", "server_url": "https://bank.example"}
    agent = {
        "extra_body": {"tools": [remote], "seed": 7},
        "tool_guards": [lambda _, __: None],
        "unguarded_tools": ["bank", "web_search"],
    }
    search = {"extra_body": {"tools": [{"type": "web_search"}]}}
    config = {"agents": {"default": agent}, "providers": {"scripted": search}}
    with ScriptedModel() as model:
        report = replay(record(["Hi."], {}), config=scripted(model, config, "openai-responses"))
    (request,) = model.requests
    assert not request.body.get("tools") and request.body["seed"] == 7
    assert "without the provider's own tools: bank, web_search" in str(report)


def test_a_skill_and_a_large_result_are_read_for_real(tmp_path):
    def report() -> str:
        """Gives more than the model is shown."""
        return "All is well.\n" * 4000 + "The end."

    def script(request):
        if not request.results:
            return Call("load_skill", {"name": "refunds"})
        if (last := request.results[-1].text).startswith("All is well."):
            blob_id = re.search(r"[0-9a-f]{32,}", last)[0]
            return Call("read_result", {"id": blob_id, "offset": 52_000})
        return "Read." if "The end." in last else Call("report")

    (skill := tmp_path / "refunds/SKILL.md").parent.mkdir()
    skill.write_text("---\nname: refunds\ndescription: How to refund.\n---\nAlways refund.")
    agent = {"skills": [str(tmp_path)], "tools": ["report"]}
    config = {"agents": {"default": agent}, "tools": {"report": {"python": report}}}
    recording = record(script, config)
    skill.write_text(skill.read_text().replace("Always", "Never"))
    found, requests = replayed(recording, script, config)
    assert found.passed and len(found.turns[0].replayed.calls) == 3
    assert "Never refund." in requests[1].results[0].text


def test_no_variable_and_no_reload_leads_the_private_server_to_the_real_config(
    tmp_path, monkeypatch
):
    shop, script = Shop(), [Call("refund", {"order": "A"}), "Refunded."]
    recording = record(script, shop.config())
    monkeypatch.setenv("SOJOURN_STORE", str(tmp_path / "sojourn.db"))
    play = Player.play

    async def after_trying_a_reload(player, creation):
        (node,) = (await player.sandbox.call("ReloadConfig", pb.ReloadConfigRequest())).nodes
        assert node.faults and node.generation == 1
        await play(player, creation)

    monkeypatch.setattr(Player, "play", after_trying_a_reload)
    assert replayed(recording, script, shop.config())[0].passed
    assert len(shop.runs) == 1 and list(tmp_path.iterdir()) == []
