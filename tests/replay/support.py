"""Records sessions on a real server, and replays them with another script."""

import contextlib
import io
import re

import sojourn
from sojourn_server.config import load
from sojourn_server.testing import ScriptedModel, ScriptedServer, replay


class Shop:
    """Tools that note each time they really run."""

    def __init__(self):
        self.runs = []

        def refund(order: str, amount: float = 5) -> str:
            """Pays an amount back."""
            self.runs.append(("refund", order))
            return f"Refunded {amount:g} on {order}."

        def look(order: str) -> str:
            """Says where an order is."""
            self.runs.append(("look", order))
            return f"{order} is at stop {len(self.runs)}."

        self.refund, self.look = refund, look

    def config(self, refund=(), **agent):
        tools = {"refund": {"python": self.refund, **dict(refund)}, "look": {"python": self.look}}
        return {"agents": {"default": {"tools": list(tools), **agent}}, "tools": tools}


@contextlib.contextmanager
def serving(script, config=None):
    with ScriptedServer(script, config) as server, sojourn.Client(server.address) as client:
        yield client, server.model


def exported(session):
    session.export(file := io.BytesIO())
    return file.getvalue()


def record(script, config, *messages, **settings):
    with serving(script, config) as (client, _):
        session = client.session("chat", **{"agent": "default", **settings})
        for message in messages or ["Hello."]:
            with contextlib.suppress(sojourn.TurnFailedError):
                session.call(message)
        return exported(session)


def scripted(model, config=None, api="openai-chat"):
    config = dict(config or {})
    agents = config.get("agents") or {"default": {}}
    config["agents"] = {name: {"model": "scripted:model", **each} for name, each in agents.items()}
    given = config.get("providers", {})
    config["providers"] = given | {"scripted": model.provider(api) | given.get("scripted", {})}
    return load(config)


def replayed(recording, script, config=None, **options):
    """Gives the report, and the requests that the model got."""
    with ScriptedModel(script) as model:
        report = replay(recording, config=scripted(model, config), check=False, **options)
    return report, model.requests


def statuses(report):
    return [turn.status for turn in report.turns]


def details(report):
    return [each.detail for turn in report.turns for each in turn.differences]


def bodies(requests):
    """What the model was sent, but for the ids of calls, which count positions in a journal."""
    ids = r"""(id': )'\w+'|(?<=the tool call )\w+|call_\d+_"""
    return [re.sub(ids, r"\1", str(each.body["messages"])) for each in requests]
