"""Shows what the model would be given next."""

from sojourn import v1 as pb
from sojourn_server.clock import now_ms
from sojourn_server.core import checks, views
from sojourn_server.core.draft import Draft
from sojourn_server.core.state import State
from sojourn_server.core.turns import abandon_call
from sojourn_server.models import Entry
from sojourn_server.runtime.effects.prompt import PromptPlan
from sojourn_server.runtime.effects.scene import Scene
from sojourn_server.runtime.history import History
from sojourn_server.runtime.host import Host
from sojourn_server.runtime.paging import fitting
from sojourn_server.runtime.reads import state_of
from sojourn_server.runtime.receipts import Receipts
from sojourn_server.store import Stored


async def list_tools(host: Host, tenant: str, session_id: str) -> list[pb.ToolDefinition]:
    _, state = await state_of(host, tenant, session_id)
    policy = host.services.policy()
    checks.configured_agent(policy, state.agent.name)
    return fitting(
        policy.offered(state, state.active.options if state.active else pb.TurnOptions())
    )


async def preview_request(
    host: Host, tenant: str, request: pb.PreviewRequestRequest
) -> pb.PreviewRequestResponse:
    stored, state = await state_of(host, tenant, request.session_id)
    policy, history = host.services.policy(), History(host.store.journal, stored.ref.key)
    checks.check_configured(policy, state)
    checks.check_options("options", request.options, policy, state.agent.name)
    sending = request.HasField("input")
    # Calls that are still open need results for the request to be valid. This state is a
    # private copy, and the draft is never committed.
    draft = Draft(state, policy, now_ms())
    for call in list(state.active.calls.values()) if state.active else ():
        abandon_call(draft, call, "this is a preview")
    if sending:
        checks.check_input("input", request.input)
        command, receipts = (
            pb.Command(send=pb.SendCommand(input=request.input)),
            Receipts(host.store.journal),
        )
        await receipts.fetch(stored.ref.key, [command])
        receipts.check_blobs(draft, command)
    elif state.queue and not state.active:
        draft.emit(pb.TurnStarted(), turn=state.queue[0].number)
    history.note(await _as_published(host, stored, state), state)
    history.note(draft.events, state)
    options = state.active.options if state.active and not sending else request.options
    if sending:
        state.active = None
    scene = Scene(host.services, stored.ref, history, pb.Event(turn=state.turn_count + sending))
    more = [Entry(await history.with_data(request.input))] if sending else []
    prompt = await PromptPlan(scene, state, options, [item.seq for item in state.inbox]).build(
        *more
    )
    body_json = host.services.models.render(prompt).decode()
    response = pb.PreviewRequestResponse(model=prompt.profile.model, body_json=body_json)
    response.clipped = views.clip(response, 3 * views.MAX_MESSAGE_BYTES)
    return response


async def _as_published(host: Host, stored: Stored, state: State) -> list[pb.Event]:
    """The context's events, without the reasoning and summaries that no guard has passed."""
    events = await host.store.journal.at(stored.ref.key, state.context.seqs)
    for event in events:
        if not event.assistant_message.reasoning:  # or the provider's state tells nothing new
            views.withhold(event)
        for summary in (event.context_compacted, event.context_reset):
            if summary.sealed:
                summary.summary = "[withheld]"
    return events
