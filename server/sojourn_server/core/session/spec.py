"""Pins a session's spec: the configured agent, with what a client may override."""

from sojourn import v1 as pb
from sojourn_server.config import Agent
from sojourn_server.core import checks, schemas
from sojourn_server.core.policy import Policy
from sojourn_server.core.state import State
from sojourn_server.core.units import duration, millis
from sojourn_server.errors import invalid
from sojourn_server.text import quoted


def configured_spec(name: str, agent: Agent) -> pb.AgentSpec:
    return pb.AgentSpec(
        name=name,
        instructions=agent.instructions or None,
        profile=pb.Profile(
            model=agent.model,
            temperature=agent.temperature,
            top_p=agent.top_p,
            top_k=agent.top_k,
            max_output_tokens=agent.max_output_tokens,
            tool_choice=agent.tool_choice,
            reasoning_effort=agent.reasoning_effort,
        ),
        tools=pb.ToolNames(names=agent.tool_names),
        output_schema_json=schemas.as_json(agent.output_schema) or None,
        limits=pb.TurnLimits(
            max_steps=agent.max_steps,
            max_tool_calls=agent.max_tool_calls,
            max_tokens=agent.max_tokens,
            max_active_time=duration(round(agent.max_active_time * 1000)),
        ),
        max_session_tokens=agent.max_session_tokens,
    )


def pin(policy: Policy, wanted: pb.AgentSpec, base: pb.AgentSpec | None = None) -> pb.AgentSpec:
    """Lays `wanted` over `base`, or over the configured agent that it names."""
    name = base.name if base else wanted.name or "default"
    agent = checks.configured_agent(policy, name)
    spec = configured_spec(name, agent)
    if base is None and not overrides(wanted):
        return spec
    _check_overrides(policy, wanted, agent, spec)
    if base is not None:
        spec.CopyFrom(base)
    if wanted.HasField("tools"):
        spec.ClearField("tools")
    if wanted.client_tools:
        spec.ClearField("client_tools")
    if wanted.HasField("checkpoints"):
        spec.ClearField("checkpoints")
    if millis(wanted.limits.max_active_time):
        spec.limits.ClearField("max_active_time")
    spec.MergeFrom(wanted)
    spec.DiscardUnknownFields()
    checks.check_client_tools("agent.client_tools", spec.client_tools, server_names(policy, agent))
    if spec.ByteSize() > checks.MAX_SETTINGS_BYTES:
        raise invalid("agent", "is larger than 512 KiB")
    return spec


def overrides(wanted: pb.AgentSpec) -> bool:
    """Whether it does more than name an agent."""
    return any(field.name != "name" for field, _ in wanted.ListFields())


def server_names(policy: Policy, agent: Agent) -> set[str]:
    """Every name that stands for one or more of the agent's server tools."""
    return {
        *agent.tool_names,
        *(name for name, t in policy.tools.items() if t.source in agent.tools),
    }


def _check_overrides(
    policy: Policy, wanted: pb.AgentSpec, agent: Agent, most: pb.AgentSpec
) -> None:
    checks.check_profile("agent.profile", wanted.profile, agent)
    schemas.check_schema("agent.output_schema_json", wanted.output_schema_json)
    for name in set(wanted.tools.names) - server_names(policy, agent):
        raise checks.not_allowed(f"the agent {most.name!r} has no tool {quoted(name)}")
    if millis(wanted.limits.max_active_time) < 0:
        raise invalid("agent.limits.max_active_time", "must be positive")
    ceilings = limits_of(most)
    for field, asked in limits_of(wanted).items():
        if 0 < ceilings[field] < asked:
            raise checks.not_allowed(f"{field} is higher than the agent {most.name!r} allows")


def limits_of(spec: pb.AgentSpec) -> dict[str, int]:
    return {
        "max_steps": spec.limits.max_steps,
        "max_tool_calls": spec.limits.max_tool_calls,
        "max_tokens": spec.limits.max_tokens,
        "max_active_time": millis(spec.limits.max_active_time),
        "max_session_tokens": spec.max_session_tokens,
    }


def restrictions(state: State, agent: Agent) -> pb.Restrictions:
    """How the session's spec is narrower than its agent's, on top of what was carried to it."""
    found, spec = pb.Restrictions(), state.agent
    found.CopyFrom(state.restrictions)
    removed = {*found.removed_tools, *agent.tool_names} - set(spec.tools.names)
    found.removed_tools[:] = sorted(removed)
    configured = configured_spec(spec.name, agent)
    usual = limits_of(configured)
    _lower(found.overrides, {k: limit for k, limit in limits_of(spec).items() if limit != usual[k]})
    if spec.output_schema_json != configured.output_schema_json:
        found.overrides.output_schema_json = spec.output_schema_json
    return found


def removed(state: State, agent: Agent, policy: Policy) -> set[str]:
    """The session's removed tools, for a deny list. One kept of an MCP server's stays allowed."""
    sources, kept = set(restrictions(state, agent).removed_tools), state.agent.tools.names
    partly = {policy.tools[name].source for name in kept if name in policy.tools} & sources
    singly = {name for name, rule in policy.tools.items() if rule.source in partly}
    return (sources - partly) | (singly - set(kept))


def restrict(spec: pb.AgentSpec, by: pb.Restrictions) -> None:
    spec.tools.names[:] = [name for name in spec.tools.names if name not in by.removed_tools]
    _lower(spec, limits_of(by.overrides))
    if by.overrides.HasField("output_schema_json"):
        spec.output_schema_json = by.overrides.output_schema_json


def _lower(spec: pb.AgentSpec, limits: dict[str, int]) -> None:
    present = limits_of(spec)
    for field, limit in limits.items():
        if not limit or 0 < present[field] <= limit:
            continue
        if field == "max_active_time":
            spec.limits.max_active_time.CopyFrom(duration(limit))
        else:
            setattr(spec if field == "max_session_tokens" else spec.limits, field, limit)


def for_import(policy: Policy, exported: pb.AgentSpec) -> pb.AgentSpec:
    """The exported spec, refused if it names more than this config grants.

    Limits need no check here, since the live config bounds them on every turn.
    """
    wanted = pb.AgentSpec()
    wanted.CopyFrom(exported)
    wanted.ClearField("limits")
    wanted.ClearField("max_session_tokens")
    checks.configured_agent(policy, exported.name)
    pin(policy, wanted)
    if not exported.profile.model:
        raise invalid("agent.profile.model", "is required")
    return exported
