"""Draft, check, revise: a release announcement that is held to the release notes."""

import json
from pathlib import Path

import sojourn
from sojourn import v1 as pb
from sojourn_server.testing import Request, ScriptedServer

CONFIG = Path(__file__).with_name("sojourn.toml")


def script(request: Request) -> str:
    """Plays the judge, the editor, and a writer who needs telling twice."""
    if request.model == "judge":
        hype = "amazing" in json.loads(request.text)["answer"]
        return json.dumps({"passed": not hype, "feedback": 'Drop "amazing".' if hype else ""})
    if "headlines" in request.instructions:
        return "Faster exports in 2.4"
    drafts = [
        "Version 2.4 is amazing. Exports take 5 seconds.",
        "Version 2.4 is amazing. Exports take 12 seconds.",
        "Version 2.4 is out. Exporting a million rows takes 12 seconds, down from 40.",
    ]
    return drafts[sum(message.role == "assistant" for message in request.messages)]


def show(step: pb.Step) -> None:
    for attempt in step.attempts:
        print(f"{step.name}, attempt {attempt.number}")
        for citation in attempt.citations:
            print(f"  cites {citation.detail}")
        for verdict in attempt.verdicts:
            outcome = "passed" if verdict.passed else f"failed: {verdict.feedback}"
            print(f"  check {verdict.check} {outcome}")


def main() -> None:
    with ScriptedServer(script, CONFIG) as server, sojourn.Client(server.address) as client:
        workflow = client.start_workflow("announce", {"version": "2.4"})
        output = workflow.wait()
        for step in workflow.info().steps:
            show(step)
    print(f"\n{output['headline']}\n{output['draft']}")


if __name__ == "__main__":
    main()
