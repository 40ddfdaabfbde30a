"""The commands that act on the session as a whole."""

from sojourn import v1 as pb
from sojourn_server.core import checks, waits
from sojourn_server.core.bounds import bound
from sojourn_server.core.calls import lost_tools, workers
from sojourn_server.core.commands import Starts, check_storage, command
from sojourn_server.core.delegation import narrowing
from sojourn_server.core.draft import Draft
from sojourn_server.core.session import following, spec
from sojourn_server.core.state import State


@command("chat", starts=Starts.NOTHING)
def anchor(draft: Draft, body: pb.AnchorCommand) -> None:
    check_storage(draft, draft.actor)
    draft.emit(pb.AnchorSet(label=body.label), turn=0)


@bound
def anchor_set(state: State, body: pb.AnchorSet) -> None:
    checks.check_name("anchor.label", body.label)


@command("chat", "configure", "user", starts=Starts.NOTHING)
def pause(draft: Draft, body: pb.PauseCommand) -> None:
    """An end user's pause gives way to anyone else's, and takes the place of none."""
    paused, by_user = draft.state.pause, draft.actor.is_end_user
    gives_way = paused is not None and (paused.checkpoint or paused.by_user or paused.by_parent)
    if paused is None or (gives_way and not by_user):
        with_children = paused is not None and paused.with_children
        draft.emit(pb.SessionPaused(by_user=by_user, with_children=with_children))


@command("chat", "review", "configure", "user", starts=Starts.MORE)
def resume(draft: Draft, body: pb.ResumeCommand) -> None:
    if (paused := draft.state.pause) is not None:
        if paused.checkpoint:
            draft.actor.require("passing a checkpoint", "review", "configure")
        elif not paused.by_user:
            draft.actor.require("ending an operator's pause", "chat", "review", "configure")
        draft.emit(pb.SessionResumed())


@command("configure", starts=Starts.NOTHING)
def set_client_tools(draft: Draft, body: pb.SetClientToolsCommand) -> None:
    agent = checks.configured_agent(draft.policy, draft.state.agent.name)
    checks.check_client_tools("tools", body.tools, spec.server_names(draft.policy, agent))
    _change_tools(draft, pb.ClientToolsSet(tools=body.tools))


@command("configure", starts=Starts.NOTHING)
def update_agent(draft: Draft, body: pb.UpdateAgentCommand) -> None:
    state, name = draft.state, body.agent.name
    draft.actor.check_agents([name] if name else [])
    pinned = spec.updated(draft.policy, state, body)
    if pinned.agent.name != state.agent.name and state.effects:
        # A running effect is judged by the guards of the agent that began it.
        checks.check_idle(state, "change to another agent")
    before, (agent, restrictions) = narrowing.for_children(draft), pinned
    # To lift restrictions is to ask for what the config has now, even in the midst of a turn.
    if (body.lift_restrictions or not state.active) and following.is_due(draft, agent):
        agent = following.revised(draft.policy, agent, restrictions)
    _change_tools(draft, pb.AgentUpdated(agent=agent, restrictions=restrictions))
    narrowing.tell_children(draft, before)


def _change_tools(draft: Draft, change: pb.ClientToolsSet | pb.AgentUpdated) -> None:
    """Also withdraws the unclaimed calls of tools that changed, so that they are checked again."""
    check_storage(draft, draft.actor)
    before = list(draft.state.agent.client_tools)
    draft.emit(change)
    changed = {tool.name for tool in before if tool not in draft.state.agent.client_tools}
    for wait in list(draft.state.waits.values()):
        if wait.client_tool.call.name in changed and not wait.client_tool.claimed:
            waits.withdraw(draft, wait.id)
    workers.withdraw_stale(draft)
    lost_tools.end_their_reviews(draft)
