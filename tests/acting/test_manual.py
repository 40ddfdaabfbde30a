"""The configs and modules on the pages about tools and loops work as they are printed."""

import re

from sojourn_server.testing import Call, ScriptedModel
from tests.acting.support import approve, ended, shown
from tests.harness import Client, ServerProcess, model_config
from tests.loops.support import Loop, start_loop


def save_examples(docs, folder):
    """Writes each module under its name, and gives the TOML, with the agent's keys together."""
    pages = (docs / "tools.md").read_text() + (docs / "loops.md").read_text()
    for code in re.findall(r"```python\n(.*?)```", pages, re.DOTALL):
        (folder / code.split()[1]).write_text(code)
    tables = re.split(
        r"^(?=\[)", "".join(re.findall(r"```toml\n(.*?)```", pages, re.S)), flags=re.M
    )
    agent = "[agents.default]\n"
    tables.sort(key=lambda table: not table.startswith(agent))
    return "\n" + "".join(table.removeprefix(agent) for table in tables)


async def test_the_manuals_examples_work(pytestconfig, tmp_path):
    config = save_examples(pytestconfig.rootpath / "docs", tmp_path)
    script = [Call("refund", {"order": 7, "amount": 240}), '{"urgent": false}', "1" * 16]
    with (
        ScriptedModel([*script, "one ready", "all ready"]) as model,
        ServerProcess(tmp_path, model_config(model) + config) as server,
    ):
        async with Client(server.address) as client:
            (wait,) = (await client.run("Refund.", metadata={"customer": "c-1"})).session.waits
            await client.submit(approve(wait))
            assert (await ended(client)).output_json == '{"urgent": false}'
            assert shown(model) == ["Refunded 240 of order 7 to c-1."]
            for text, cause in [("A lawsuit?", "legal advice"), ("My card?", "card number")]:
                assert cause in (await client.run(text)).turn.result.failure.message

            await client.submit(start_loop(planner="patient", options={"output_schema_json": ""}))
            loop = Loop(client, model, None)
            await loop.signal("deployed")
            assert (await loop.settled()).plan.output_json == '{"checks":2}'
