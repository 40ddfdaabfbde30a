"""An agent that checks a deployment until it is healthy.

It runs offline on a scripted model, or on a real one with --model PROVIDER:MODEL.
"""

import argparse
import tempfile
from pathlib import Path

import sojourn
from sojourn_server import Server
from sojourn_server.testing import Call, Request, ScriptedServer

CONFIG = Path(__file__).with_name("sojourn.toml")


def script(request: Request) -> Call | str:
    if not request.results:
        return Call("check_deployment")
    result = request.results[0]
    if result.text.startswith("3 of 3"):
        return Call("stop_loop", {"reason": "the deployment is healthy"})
    return "All replicas are ready." if result.tool == "stop_loop" else result.text


def watch(session: sojourn.Session, every: str) -> None:
    session.start_loop("Check the deployment.", every=every, max_iterations=12, agent_can_stop=True)
    # The loop needs no client. This only shows what it does.
    for event in session.events(follow=True):
        if event.HasField("turn_finished"):
            result = event.turn_finished.result
            print(f"Check {event.turn}: {result.failure.message or result.text}")
        elif event.HasField("loop_interrupted"):
            raise SystemExit("The loop failed too often.")
        elif event.HasField("loop_finished"):
            print(f"The loop ended: {event.loop_finished.reason}")
            return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", metavar="PROVIDER:MODEL")
    parser.add_argument("--every", default="1s", help="the pause between checks, such as 5m")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(CONFIG, model=options.model, listen="127.0.0.1:0", store=f"{folder}/sojourn.db")
        if options.model
        else ScriptedServer(script, CONFIG) as server,
        sojourn.Client(server.address) as client,
    ):
        watch(client.session(), options.every)


if __name__ == "__main__":
    main()
