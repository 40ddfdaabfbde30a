"""A support agent whose large refunds need your approval.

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
        return Call("find_order", {"order": 7})
    if request.results[0].tool == "find_order":
        return Call("refund", {"order": 7, "amount": 240})
    return request.results[0].text


def approved(question: str) -> bool:
    try:
        return input(f"{question} [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        return False


def talk(session: sojourn.Session) -> None:
    reply = session.call("Order 7 arrived broken. Please refund all of it.")
    while reply.status == "waiting":
        for wait in session.reviews():
            call = wait.review.call
            if approved(f"Approve {call.name} {call.arguments_json}?"):
                session.approve(wait)
            else:
                session.deny(wait, comment="Offer a replacement instead.")
        reply = session.wait(reply.turn)
    print(reply.text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", metavar="PROVIDER:MODEL")
    model = parser.parse_args().model
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(CONFIG, model=model, listen="127.0.0.1:0", store=f"{folder}/sojourn.db")
        if model
        else ScriptedServer(script, CONFIG) as server,
        sojourn.Client(server.address) as client,
    ):
        talk(client.session())


if __name__ == "__main__":
    main()
