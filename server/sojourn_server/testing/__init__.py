"""Test an agent with everything real but the model.

    async with ScriptedServer([Call("refund", {"amount": 5}), "Done."], "sojourn.toml") as server:
        ...  # connect a client to server.address
        assert server.model.requests[1].results[0].text == "Refunded 5."

`ScriptedModel` is the model alone, for a server that runs as another process. A `Gate` holds a
reply half-way, so that a test can steer, cancel or crash at an exact point:

    gate = Gate()
    model.add(Reply(["Once upon ", gate, "a time."]))
    ...
    await gate.reached  # in a plain test: gate.reached.wait()
    gate.open()

A `Clock` takes a server through a month of schedules at once: `await clock.advance("30d")`.

`replay("complaint.sojourn")` runs a recorded session against the present config, as a test.
"""

from sojourn_server.replay.errors import ReplayError
from sojourn_server.testing.clock import Clock
from sojourn_server.testing.model import ScriptedModel
from sojourn_server.testing.pending import Pending
from sojourn_server.testing.replays import replay, replay_async
from sojourn_server.testing.request import Call, Message, Request
from sojourn_server.testing.script import Gate, Reply, Script
from sojourn_server.testing.server import ScriptedServer

__all__ = [
    "Call",
    "Clock",
    "Gate",
    "Message",
    "Pending",
    "ReplayError",
    "Reply",
    "Request",
    "Script",
    "ScriptedModel",
    "ScriptedServer",
    "replay",
    "replay_async",
]
