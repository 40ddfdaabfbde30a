"""Brings a session up to its agent's present revision, unless it is pinned.

This happens only as work begins, so a change of config costs a resting session nothing, and a turn
ends with the spec that it began with. The new spec goes into the journal whole.
"""

from dataclasses import replace

from sojourn import v1 as pb
from sojourn_server.core import overrides
from sojourn_server.core.draft import Draft
from sojourn_server.core.policy import Policy
from sojourn_server.core.session import spec
from sojourn_server.core.state import State
from sojourn_server.core.units import copied, millis

ROLLOUT_MS = 5 * 60 * 1000
"""For so long after a node has loaded a config, nodes with an older one leave its revisions be."""


def is_behind(policy: Policy, agent: pb.AgentSpec) -> bool:
    present = policy.config.agents.get(agent.name)
    return present is not None and present.revision != agent.revision and policy.follows(agent)


def may_be_ahead(policy: Policy, agent: pb.AgentSpec, now_ms: int) -> bool:
    """Whether its revision came lately from a newer config, which a node may still run."""
    present = policy.config.agents.get(agent.name)
    if present is None or present.revision == agent.revision:
        return False
    loaded_ms = millis(agent.revision_time)
    return loaded_ms > policy.loaded_ms and abs(now_ms - loaded_ms) <= ROLLOUT_MS


def is_due(draft: Draft, agent: pb.AgentSpec) -> bool:
    return is_behind(draft.policy, agent) and not draft.facts.is_ahead


def revised(policy: Policy, agent: pb.AgentSpec, restrictions: pb.Restrictions) -> pb.AgentSpec:
    """The present revision, with all that a client has chosen and without all that it took away."""
    overrides.carry(agent, present := spec.present(policy, agent.name))
    if policy.config.agents[agent.name].has_no_model:
        present.profile.model = agent.profile.model
    # A tool that the config has gained must not take the place of the client's own.
    taken = {tool.name for tool in agent.client_tools} - {*agent.tools.names}
    present.tools.names[:] = [name for name in present.tools.names if name not in taken]
    return spec.within(policy, present, restrictions).agent


def settled(policy: Policy, state: State) -> tuple[pb.AgentSpec, pb.Restrictions]:
    """What the session's next turn would have, in a form that shows only real differences."""
    agent, held = copied(state.agent), copied(spec.restrictions_of(state, policy))
    if is_behind(policy, agent):
        agent = revised(policy, agent, held)
    agent.pin = overrides.is_pinned(agent)
    agent.ClearField("revision_time")
    held.overrides.SetInParent()
    return agent, held


def catch_up(draft: Draft) -> None:
    """The caller knows that no turn has asked a model under the present spec and goes on."""
    state, policy = draft.state, draft.policy
    if is_due(draft, state.agent):
        agent = revised(policy, state.agent, state.restrictions)
        draft.emit(pb.AgentUpdated(agent=agent, restrictions=state.restrictions, by_config=True))


def catch_up_between_turns(draft: Draft) -> None:
    """For a summary or a plan, which must not ask a model that the config has left behind."""
    if draft.state.active is None:
        catch_up(draft)


def as_of_next_call(policy: Policy, state: State) -> State:
    """The state with the spec of its next model call. It is for reading only."""
    if state.active or not is_behind(policy, state.agent):
        return state
    return replace(state, agent=revised(policy, state.agent, state.restrictions))
