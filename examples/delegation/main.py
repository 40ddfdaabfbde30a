"""A desk hands a trip to a planner, whose subagents compare cities and book with your approval.

It runs offline on a scripted model, or on a real one with --model PROVIDER:MODEL.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import sojourn
from sojourn_server import Server
from sojourn_server.testing import Call, Reply, Request, ScriptedServer

CONFIG = Path(__file__).with_name("sojourn.toml")


def script(request: Request) -> Call | Reply | str:
    if "handoff" in request.tools:
        return Call("handoff", {"agent": "planner", "reason": "It is a trip."})
    if "scout" in request.tools:
        return plan(request)
    tool = next(iter(request.tools))
    return request.results[0].text if request.results else Call(tool, {"city": request.text})


def plan(request: Request) -> Call | Reply | str:
    answers = [result.text for result in request.results]
    if request.results[0].tool == "handoff":
        return Reply(calls=[Call("scout", {"task": city}) for city in ("Oslo", "Bergen", "Tromsø")])
    if request.results[0].tool == "scout":
        cheapest = min(answers, key=lambda answer: int(answer.split()[0]))
        return Call("booker", {"task": cheapest.split()[-1]})
    return answers[0]


def talk(client: sojourn.Client) -> None:
    session = client.session()
    reply = session.call("Book me the cheapest night in Oslo, Bergen or Tromsø.")
    while reply.status == "waiting":
        for wait in session.reviews():
            child, call = client.get_session(wait.child_session_id), wait.review.call
            print(f"May the {child.agent.name} {call.name} {call.arguments_json}? [y/N]")
            if sys.stdin.readline().strip().lower() in ("y", "yes"):
                session.approve(wait)
            else:
                session.deny(wait, comment="Do not book anything.")
        reply = session.wait(reply.turn)
    for child in reversed(list(client.list_sessions(parent=session.id))):
        print(f"  {child.agent.name}: {child.last_result.text}")
    print(f"{session.info().agent.name}: {reply.text}")
    print(f"Together they wrote {reply.usage.output_tokens} tokens.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", metavar="PROVIDER:MODEL")
    model = parser.parse_args().model
    with tempfile.TemporaryDirectory() as folder:
        settings = {"listen": "127.0.0.1:0", "store": f"{folder}/sojourn.db", "model": model}
        server = Server(CONFIG, **settings) if model else ScriptedServer(script, CONFIG)
        with server, sojourn.Client(server.address) as client:
            talk(client)


if __name__ == "__main__":
    main()
