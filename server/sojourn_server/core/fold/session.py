"""Events about the session as a whole."""

from sojourn import v1 as pb
from sojourn_server.core.fold.delegation import sever
from sojourn_server.core.fold.table import transition
from sojourn_server.core.state import Link, State, Vetted


@transition
def session_created(state: State, event: pb.Event, body: pb.SessionCreated) -> None:
    _originate(state, event)
    state.agent = body.agent
    state.metadata = dict(body.metadata)
    state.link = Link(body.parent) if body.HasField("parent") else None


@transition
def session_forked(state: State, event: pb.Event, body: pb.SessionForked) -> None:
    _originate(state, event)
    sever(state)
    state.forked_from = body.parent
    state.metadata = dict(body.metadata)


def _originate(state: State, event: pb.Event) -> None:
    state.created_ms = state.updated_ms
    state.origin = event.command_digest


@transition
def session_imported(state: State, event: pb.Event, body: pb.SessionImported) -> None:
    state.agent = body.agent
    state.origin = b""
    sever(state)
    # Anyone can write a file that says "approved".
    calls = state.active.calls.values() if state.active else ()
    pending: list[Vetted] = [*state.inbox, *calls]
    for item in pending:
        item.verdict, item.approved = pb.VERDICT_UNSPECIFIED, False
    for call in calls:
        call.retry_ordered = False


@transition
def agent_updated(state: State, event: pb.Event, body: pb.AgentUpdated) -> None:
    if body.agent.name != state.agent.name:
        state.restrictions = pb.Restrictions()
    state.agent = body.agent


@transition
def handed_off(state: State, event: pb.Event, body: pb.HandedOff) -> None:
    state.agent, state.restrictions = body.agent, body.restrictions


@transition
def client_tools_set(state: State, event: pb.Event, body: pb.ClientToolsSet) -> None:
    agent = pb.AgentSpec()
    agent.CopyFrom(state.agent)
    del agent.client_tools[:]
    agent.client_tools.extend(body.tools)
    state.agent = agent


@transition
def session_paused(state: State, event: pb.Event, body: pb.SessionPaused) -> None:
    state.pause = body


@transition
def session_resumed(state: State, event: pb.Event, body: pb.SessionResumed) -> None:
    if state.pause is not None and state.pause.checkpoint:
        state.turn.passed_checkpoint = state.pause.call_id
    state.pause = None


@transition
def command_noted(state: State, event: pb.Event, body: pb.CommandNoted) -> None:
    """Only the journal's index of command ids needs it."""


@transition
def anchor_set(state: State, event: pb.Event, body: pb.AnchorSet) -> None:
    """Anchors are read from the journal."""
