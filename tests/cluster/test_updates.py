"""`sojourn sessions update` reaches a session wherever it is held."""

import asyncio

from tests.cli.support import Cli
from tests.cluster.support import holders


async def test_an_update_changes_each_session_once(nodes, model, store, tmp_path):
    a, b = await nodes("hibernate_after = 0\n")
    await a.client.CreateSession(session_id="asleep")
    await a.client.CreateSession(session_id="done", agent={"instructions": "Mine."})
    streams = await a.client.attach("on-a", agent={}), await b.client.attach("on-b", agent={})
    assert {"on-a": a.address, "on-b": b.address}.items() <= holders(store).items()
    (cli := Cli(tmp_path, model)).env["SOJOURN_SERVER"] = a.address
    (tmp_path / "mine.md").write_text("Mine.")

    def update(*change):
        return asyncio.to_thread(cli.json, "sessions", "update", "--all", *change)

    changed = await update("--set-instructions", "mine.md")
    assert changed == {"updated": 3, "unchanged": 1, "refused": 0}
    for stream in streams:
        assert (await stream.next("agent_updated")).agent.instructions == "Mine."
    assert await update("--reset", "model") == {"updated": 0, "unchanged": 4, "refused": 0}
