"""`sojourn sessions update`."""

import gzip
from pathlib import Path

import sojourn
from sojourn_server.testing import ScriptedServer
from tests.compatibility.agents import CONFIG

FIRST_RELEASE = Path(__file__).parents[1] / "compatibility/fixtures/format-1/store.sqlite.gz"


def test_sessions_are_pinned_and_changed_by_filter(cli, client):
    for number in range(20):
        client.session(f"red-{number}", metadata={"team": "red"}).info()
    client.session("blue", agent="default").info()
    client.session("red-0").update(pin=True)
    red = ("sessions", "update", "--metadata", "team=red")
    out, _ = cli(*red, "--pin", "--dry-run")
    assert "red-1  default  " in out
    assert out.endswith("Sessions: 19 would be updated, 1 needed no change.\n")
    assert not client.get_session("red-1").agent.pin
    assert cli.json(*red, "--pin") == {"updated": 19, "unchanged": 1, "refused": 0}
    assert [each.id for each in client.list_sessions() if not each.agent.pin] == ["blue"]
    assert "(pinned)" in cli("sessions", "show", "red-1")[0]

    (cli.folder / "mine.md").write_bytes(b"\xef\xbb\xbfMine.\r\n")
    cli("sessions", "update", "blue", "--set-instructions", "mine.md", "--set-model", "scripted:b")
    agent = client.get_session("blue").agent
    assert (agent.instructions, agent.profile.model) == ("Mine.", "scripted:b")


def test_a_session_with_nothing_to_change_is_not_counted_or_written_to(cli, tmp_path):
    def serving(instructions):
        agents = {"default": {"instructions": instructions}}
        return ScriptedServer(None, {"agents": agents}, store=str(tmp_path / "db"))

    with serving("Old.") as server, sojourn.Client(server.address) as client:
        client.session("behind", agent="default").info()
        client.session("pinned", pin=True).info()
        client.session("own", instructions="Mine.", max_session_tokens=99).info()
    with serving("New.") as server, sojourn.Client(server.address) as client:
        cli.env["SOJOURN_SERVER"] = server.address
        client.session("plain", agent="default").info()

        def updated(*change):
            update = ("sessions", "update", "--all", *change)
            named = cli.json(*update, "--dry-run")["dry_run"]
            counts = {"updated": len(named), "unchanged": 4 - len(named), "refused": 0}
            assert cli.json(*update) == counts
            return sorted(named)

        assert updated("--reset", "model", "--reset", "output_schema") == []
        assert updated("--reset", "instructions", "--unpin") == ["own", "pinned"]
        assert updated("--reset", "instructions") == updated("--set-agent", "default") == []
        assert (updated("--lift-restrictions"), updated("--lift-restrictions")) == (["own"], [])
        assert client.get_session("behind").last_seq == client.get_session("plain").last_seq == 1


def test_mistakes_change_nothing_and_are_named(cli, client):
    client.session("s", agent="default").info()
    update = ("sessions", "update")
    assert "in one way" in cli.refused(*update, "--pin", status=2)
    assert "what to change" in cli.refused(*update, "--all", status=2)
    unset = ("--agent", "default", "--owner", "")
    assert "--owner cannot be empty" in cli.refused(*update, *unset, "--pin", status=2)
    both = ("--set-model", "scripted:b", "--reset", "model")
    assert "does not go with --reset model" in cli.refused(*update, "s", *both, status=2)
    assert "typo" in cli.refused(*update, "s", "typo", "--pin")
    for how in ((), ("--dry-run",)):
        out, err = cli(*update, "--all", "--set-agent", "nobody", *how, status=1)
        assert "s: there is no agent 'nobody'" in err
        assert out.startswith("Sessions: 0 ") and "1 refused" in out
    assert "has the agent 'defualt'" in cli(*update, "--agent", "defualt", "--pin")[1]
    assert client.get_session("s").last_seq == 1


def test_a_pin_of_the_agent_is_shown(cli):
    with ScriptedServer(None, {"agents": {"default": {"pin": True}}}) as server:
        with sojourn.Client(server.address) as client:
            client.session("s", agent="default").info()
        cli.env["SOJOURN_SERVER"] = server.address
        assert "(pinned by its agent)" in cli("sessions", "show", "s")[0]


def test_sessions_of_the_first_release_follow_once_they_are_unpinned(cli, tmp_path):
    (store := tmp_path / "old.db").write_bytes(gzip.decompress(FIRST_RELEASE.read_bytes()))

    def instructions(client, model, session_id):
        client.session(session_id).call("Hello.")
        return model.requests[-1].instructions

    with ScriptedServer(None, CONFIG, store=str(store)) as server:
        cli.env["SOJOURN_SERVER"] = server.address
        cli("sessions", "update", "imported", "--unpin")
    fixed = {"default": {"instructions": "Fixed."}}
    with (
        ScriptedServer(None, CONFIG, store=str(store), agents=fixed) as server,
        sojourn.Client(server.address) as client,
    ):
        cli.env["SOJOURN_SERVER"] = server.address
        assert instructions(client, server.model, "imported") == "Fixed."
        assert instructions(client, server.model, "tools") == "Be brief."
        workflow = client.get_session("workflow")
        _, err = cli("sessions", "update", "--all", "--unpin")
        assert "keep their own instructions" in err
        assert client.get_session("workflow").last_seq == workflow.last_seq
        assert instructions(client, server.model, "conversation") == "Be kind."
        cli("sessions", "update", "tools", "--reset", "instructions")
        assert instructions(client, server.model, "tools") == "Fixed."
        assert cli.json("sessions", "update", "--all", "--unpin")["updated"] == 0
