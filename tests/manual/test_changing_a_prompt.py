"""Runs the guide: each `sh` block must print the `text` block that follows it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import sojourn
from sojourn_server.testing import Call, ScriptedModel
from tests.harness import ServerProcess
from tests.manual.pages import blocks

PAGE = "docs/changing-a-prompt.md"


def obedient(request):
    """A model that refunds within whatever period its instructions state."""
    (period,) = re.findall(r"(\d+) days", request.instructions)
    ((order, age),) = re.findall(r"refund (\S+)\. .* (\d+) days", request.messages[0].text)
    if (last := request.messages[-1]).role == "tool":
        return f"I have refunded {order}." if "Refunded" in last.text else "The refund has failed."
    if int(age) > int(period):
        return f"I cannot refund {order}, since it is over {period} days old."
    return Call("refund", {"order": order})


def without_what_varies(text):
    return re.sub(r"\d{4}-\d\d-\d\d [\d:]+|127\.0\.0\.1:\d+|\$[\d.]+", "", text)


def test_every_step_prints_what_the_guide_shows(tmp_path):
    (config,), (prompt,), (shop,) = (blocks(PAGE, kind) for kind in ("toml", "markdown", "python"))
    (tmp_path / "support.md").write_text(prompt)
    (tmp_path / "shop.py").write_text(shop)
    with ScriptedModel(obedient) as model:
        url = model.provider("openai-chat")["base_url"]
        config += f'[providers.openai]\napi = "openai-chat"\nbase_url = "{url}"\n'
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        env = {"OPENAI_API_KEY": "a-key-for-the-script", "PATH": path}
        with ServerProcess(tmp_path, config, env) as server:
            if server.stand_ins:
                env["SOJOURN_SERVER"] = server.address
            with sojourn.Client(server.address) as client:
                for number, age in (3, 2), (7, 20):
                    session = client.session(f"chat-{number}", agent="support", owner=f"u-{number}")
                    session.call(f"Please refund A-{number}. I bought it {age} days ago.")
            statuses = []
            for step, shown in zip(blocks(PAGE, "sh"), blocks(PAGE, "text"), strict=True):
                done = subprocess.run(
                    ["bash", "-ec", step],
                    cwd=tmp_path,
                    env=os.environ | env,
                    capture_output=True,
                    text=True,
                    check=False,
                )
                printed = done.stdout + done.stderr
                assert without_what_varies(printed) == without_what_varies(shown), step
                statuses.append(done.returncode)
    assert statuses == [0, 0, 0, 1, 0, 0, 0]
