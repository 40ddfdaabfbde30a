"""Which of a round's events webhooks are told of, and in what words.

A notification holds ids and names, and nothing that anyone said. So a redaction need not find it.
"""

import json
from collections.abc import Iterator

from sojourn import v1 as pb
from sojourn_server.config.webhooks import Topic
from sojourn_server.core import waits
from sojourn_server.core.calls.state import call_of
from sojourn_server.core.machine import Round
from sojourn_server.core.state import State
from sojourn_server.text import shorten

# An imported journal can bring names of any length.
_LONGEST_NAME = 256


def news_of(tenant: str, decided: Round) -> Iterator[tuple[Topic, pb.Event]]:
    state = decided.state
    flow = state.workflow
    names = (None, flow.definition.name) if flow else (state.agent.name, None)
    for event in decided.events:
        if event.HasField("session_forked"):
            # The rest of this round only ends what the original had begun.
            return
        if event_type := _type_of(state, event):
            yield Topic(event_type, tenant, *names), event


def _type_of(state: State, event: pb.Event) -> str | None:
    """A parent shows the waits and the outcome of a child, which tells only of a workflow's end."""
    link, flow = state.link, state.workflow
    if event.HasField("wait_started") and (link is None or link.result is not None):
        wait = event.wait_started.wait
        if waits.kind_of(wait).scope and state.shown_wait(wait.id):
            return f"wait.{wait.WhichOneof('kind')}"
    elif event.HasField("turn_finished"):
        status = pb.TurnStatus.Name(event.turn_finished.result.status)
        ending = status.removeprefix("TURN_STATUS_").lower()
        if flow and flow.first_turn <= event.turn <= flow.turn:
            return f"workflow.{ending}"
        if link is None or event.turn > link.turn:
            return f"turn.{ending}"
    return None


def body_of(session_id: str, topic: Topic, event: pb.Event) -> str:
    data = {
        "tenant": topic.tenant,
        "session_id": session_id,
        "agent": topic.agent,
        "workflow": topic.workflow,
        "turn": event.turn,
        "seq": event.seq,
    }
    if event.HasField("wait_started"):
        wait = event.wait_started.wait
        data |= {
            "wait_id": wait.id,
            "tool": _name(call_of(wait).name),
            "step": _name(wait.step),
            "child_session_id": wait.child_session_id or None,
            "expire_time": wait.expire_time.ToJsonString() if wait.expire_time.seconds else None,
        }
    else:
        data["reason"] = _name(event.turn_finished.result.failure.reason)
    body = {"type": topic.type, "timestamp": event.time.ToJsonString(), "data": data}
    return json.dumps(body, separators=(",", ":"))


def topic_in(body: str) -> Topic:
    told = json.loads(body)
    return Topic(told["type"], *(told["data"][key] for key in ("tenant", "agent", "workflow")))


def _name(text: str) -> str | None:
    return shorten(text, _LONGEST_NAME) or None
