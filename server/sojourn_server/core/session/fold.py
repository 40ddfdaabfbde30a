"""Events about the session as a whole."""

from sojourn import v1 as pb
from sojourn_server.core.calls.fold import keep_agent
from sojourn_server.core.calls.state import Vetted
from sojourn_server.core.delegation.fold import sever
from sojourn_server.core.delegation.state import Link
from sojourn_server.core.fold import transition
from sojourn_server.core.state import State
from sojourn_server.core.units import copied, subtract_usage


@transition
def session_created(state: State, event: pb.Event, body: pb.SessionCreated) -> None:
    state.created_ms, state.origin = state.updated_ms, event.command_digest
    state.agent, state.metadata, state.owner = body.agent, dict(body.metadata), body.owner
    state.annotations, state.for_message = dict(body.annotations), body.for_message
    if body.HasField("parent"):
        state.born_under, state.link = body.parent, Link(body.parent)
    _take_restrictions(state, body)


def _take_restrictions(
    state: State, body: pb.SessionCreated | pb.SessionForked | pb.AgentUpdated
) -> None:
    if body.HasField("restrictions"):
        state.restrictions, state.restrictions_stored = body.restrictions, True


@transition
def session_forked(state: State, event: pb.Event, body: pb.SessionForked) -> None:
    state.created_ms, state.origin = state.updated_ms, event.command_digest
    state.forked_from, state.metadata = body.parent, dict(body.metadata)
    state.inherited_usage = body.inherited_usage if body.HasField("inherited_usage") else None
    state.budget_id, state.spent_elsewhere = body.budget_id, subtract_usage(body.spent, state.usage)
    _take_restrictions(state, body)
    # Going back must not bring back the context or the model that an earlier turn was given.
    state.last_started = state.outset = None
    state.for_message, state.imported_keys = False, {}
    if body.budget_id:
        state.retryable = None
    sever(state)


@transition
def session_imported(state: State, event: pb.Event, body: pb.SessionImported) -> None:
    state.agent, state.origin = body.agent, b""
    state.imported_keys = dict(sorted(body.idempotency_keys.items()))
    # A file could hold any request options, so its turn takes those of this server's config.
    state.outset = None
    sever(state, set(body.child_session_ids), with_parent=body.with_parent)
    state.counted = state.own_effects
    # Anyone can write a file that says "approved", so every approval is void.
    calls = state.open_calls
    pending: list[Vetted] = [*state.inbox, *calls]
    for item in pending:
        item.verdict, item.approved = pb.VERDICT_UNSPECIFIED, False
    for call in calls:
        call.retry_ordered = False


@transition
def agent_updated(state: State, event: pb.Event, body: pb.AgentUpdated) -> None:
    if body.agent.name != state.agent.name:
        state.restrictions = pb.Restrictions()
        keep_agent(state)
    state.agent = body.agent
    _take_restrictions(state, body)


@transition
def client_tools_set(state: State, event: pb.Event, body: pb.ClientToolsSet) -> None:
    state.agent = copied(state.agent)
    del state.agent.client_tools[:]
    state.agent.client_tools.extend(body.tools)


@transition
def session_paused(state: State, event: pb.Event, body: pb.SessionPaused) -> None:
    state.pause = body


@transition
def session_resumed(state: State, event: pb.Event, body: pb.SessionResumed) -> None:
    if state.active and state.pause is not None and state.pause.checkpoint:
        state.turn.passed_checkpoint = state.pause.call_id
    state.pause = None


@transition
def command_noted(state: State, event: pb.Event, body: pb.CommandNoted) -> None:
    """Only the journal's index of command ids needs this event."""


@transition
def history_brought_in(state: State, event: pb.Event, body: pb.HistoryBroughtIn) -> None:
    """Its turns have been folded already."""


@transition
def anchor_set(state: State, event: pb.Event, body: pb.AnchorSet) -> None:
    """Anchors are read from the journal."""


@transition
def annotated(state: State, event: pb.Event, body: pb.Annotated) -> None:
    state.annotations.update(body.values)
    for key in body.removed:
        state.annotations.pop(key, None)


@transition
def feedback_given(state: State, event: pb.Event, body: pb.FeedbackGiven) -> None:
    """Feedback is read from the journal, since it grows with the number of turns."""
