"""Plans changes to a scratch git repository, tests each in its own worktree, and merges them.

It runs offline on a scripted model.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import sojourn
from sojourn_server.testing import Request, ScriptedServer

HERE = Path(__file__).parent
REQUEST = "Round totals to cents, and trim names."
CHANGES = [
    {"name": "round", "file": "prices.py", "change": "Round totals to cents."},
    {"name": "trim", "file": "names.py", "change": "Trim names."},
]


def script(request: Request) -> str:
    """Plays the planner, and a coder whose first rounding loses the cents."""
    if request.text.startswith(REQUEST):
        return json.dumps({"changes": CHANGES})
    if request.text.startswith("Trim"):
        return 'def greet(name):\n    return f"Hello, {name.strip()}"\n'
    digits = 2 if "failed the check" in request.text else 0
    return f"def total(prices):\n    return round(sum(prices), {digits})\n"


def make_repository(repo: Path) -> None:
    shutil.copytree(HERE / "project", repo, ignore=shutil.ignore_patterns("__pycache__"))
    identity = ["config user.name Example", "config user.email example@example.com"]
    for words in ["init -q", *identity, "add --all", "commit -qm Begin"]:
        subprocess.run(["git", *words.split()], cwd=repo, check=True)


def approved(question: str) -> bool:
    try:
        return input(f"{question} [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        return False


def review(workflow: sojourn.Workflow) -> None:
    for info in workflow.follow():
        for wait in (wait for wait in info.waits if wait.HasField("review")):
            print(json.loads(wait.review.evidence_json)["diff"])
            if approved(wait.reason):
                workflow.approve(wait)
            else:
                workflow.deny(wait, comment="Find another way.")


def main() -> None:
    # The check finds pytest beside this Python, even if its environment is not activated.
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with tempfile.TemporaryDirectory() as folder:
        make_repository(Path(folder, "repo"))
        shutil.copy(HERE / "plans.py", folder)
        config = shutil.copy(HERE / "sojourn.toml", folder)
        with ScriptedServer(script, config) as server, sojourn.Client(server.address) as client:
            review(workflow := client.start_workflow("change", REQUEST))
            try:
                print("Merged:", *workflow.wait(), sep="\n")
            except sojourn.WorkflowFailedError as error:
                print(f"Nothing more is merged: {error}")


if __name__ == "__main__":
    main()
