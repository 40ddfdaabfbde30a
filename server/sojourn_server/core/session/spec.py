"""Makes a session's spec: the configured agent, with what a client may override or take away."""

from dataclasses import replace
from typing import NamedTuple

from sojourn import v1 as pb
from sojourn_server.config import Agent, provider_of
from sojourn_server.core import checks, schemas
from sojourn_server.core import overrides as chosen
from sojourn_server.core.policy import Policy
from sojourn_server.core.restrictions import (
    BUDGETS,
    LIMITS,
    clear_limits,
    limits_of,
    lower,
    narrow,
    set_limits,
    tool_test,
)
from sojourn_server.core.session import budgets
from sojourn_server.core.state import State
from sojourn_server.core.units import copied, duration, millis, timestamp
from sojourn_server.errors import invalid
from sojourn_server.text import quoted

MAX_RESTRICTIONS_BYTES = 1024 * 1024
MAX_BUDGETS = 32
_RESETTABLE = (*chosen.SETTINGS, "output_schema")


class Pinned(NamedTuple):
    """A spec, and the restrictions that it was made under."""

    agent: pb.AgentSpec
    restrictions: pb.Restrictions


def configured_spec(name: str, agent: Agent) -> pb.AgentSpec:
    return pb.AgentSpec(
        name=name,
        revision=agent.revision,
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
        max_session_cost=agent.max_session_cost,
    )


def present(policy: Policy, name: str) -> pb.AgentSpec:
    """The agent as the config has it now."""
    spec = configured_spec(name, checks.configured_agent(policy, name))
    if policy.loaded_ms:
        spec.revision_time.CopyFrom(timestamp(policy.loaded_ms))
    return spec


def created(policy: Policy, wanted: pb.AgentSpec) -> Pinned:
    plain = Pinned(present(policy, wanted.name or "default"), pb.Restrictions())
    return _overridden(policy, plain, wanted) if overrides(wanted) else plain


def updated(policy: Policy, state: State, update: pb.UpdateAgentCommand) -> Pinned:
    """A restriction stays unless the update sets that very thing, or lifts them all."""
    usual = present(policy, update.agent.name or state.agent.name)
    if update.agent.name and update.keep_overrides:
        spec, held = _moved(policy, state, copied(usual))
    elif update.agent.name:
        spec, held = copied(usual), copied(restrictions_of(state, policy))
        chosen.carry_pin(state.agent, spec)
        held.overrides.ClearField("output_schema_json")
    else:
        spec, held = copied(state.agent), copied(restrictions_of(state, policy))
        if update.agent.HasField("pin"):
            chosen.infer(spec, usual)
        if update.lift_restrictions:
            spec.tools.CopyFrom(usual.tools)
            spec.ClearField("providers")
            clear_limits(spec, LIMITS)
            set_limits(spec, limits_of(usual))
    _reset(Pinned(spec, held), {*update.reset}, usual)
    if spec.revision not in ("", usual.revision) and spec != state.agent:
        # It has parts of two revisions, and must not pass for the first should that come back.
        spec.revision = f"{spec.revision.partition('+')[0]}+{usual.revision}"
    if update.lift_restrictions:
        asked, held = held.overrides, pb.Restrictions()
        if asked.HasField("output_schema_json"):
            held.overrides.output_schema_json = asked.output_schema_json
    return _overridden(policy, Pinned(spec, held), update.agent)


def _moved(policy: Policy, state: State, spec: pb.AgentSpec) -> Pinned:
    """Treats the agent of `spec`, which it uses up, as the session's own under another name."""
    before = copied(state.agent)
    if before.name not in policy.config.agents:
        # A spec of release 0.1.0 must be compared with some agent, to learn what a client did.
        before.name = spec.name
    held = restrictions_of(replace(state, agent=before), policy)
    kept = held.agent_tools.get(state.agent.name)
    same_tools = pb.Restrictions(agent_tools={} if kept is None else {spec.name: kept})
    chosen.infer(before, present(policy, before.name))
    chosen.carry(before, spec)
    return Pinned(spec, narrow(held, same_tools))


def _reset(base: Pinned, names: set[str], usual: pb.AgentSpec) -> None:
    spec, held = base
    for name in names - {*_RESETTABLE}:
        raise invalid("reset", f"names {quoted(name)}, which is none of {', '.join(_RESETTABLE)}")
    chosen.reset(spec, names & {*chosen.SETTINGS}, usual)
    if "output_schema" in names:
        held.overrides.ClearField("output_schema_json")
        spec.ClearField("output_schema_json")
        if usual.output_schema_json:
            spec.output_schema_json = usual.output_schema_json


def _overridden(policy: Policy, base: Pinned, wanted: pb.AgentSpec) -> Pinned:
    """Lays `wanted` over `base`, which it uses up."""
    spec, held = base
    # A client may send back a spec that it has read.
    wanted = copied(wanted)
    for name in chosen.SET_BY_SERVER:
        wanted.ClearField(name)  # type: ignore[arg-type]
    agent = policy.config.agents[spec.name]
    _check_overrides(policy, wanted, agent, configured_spec(spec.name, agent))
    asked = _asked(policy, spec.name, wanted)
    if wanted.HasField("tools"):
        sections = asked.agent_tools[spec.name].names
        held.removed_tools[:] = {*held.removed_tools} - {*sections, *wanted.tools.names}
        held.agent_tools.pop(spec.name, None)
        for section in sections:
            held.section_tools.pop(section, None)
    for field, _ in wanted.ListFields():
        if field.name in ("tools", "client_tools", "checkpoints", "providers"):
            spec.ClearField(field.name)  # type: ignore[arg-type]
    if wanted.HasField("providers"):
        held.overrides.ClearField("providers")
    for replaced in (spec, held.overrides):
        clear_limits(replaced, limits_of(wanted))
    spec.MergeFrom(wanted)
    spec.DiscardUnknownFields()
    chosen.mark(spec, chosen.settings_of(wanted))
    checks.check_client_tools("agent.client_tools", spec.client_tools, server_names(policy, agent))
    if spec.ByteSize() > checks.MAX_SETTINGS_BYTES:
        raise invalid("agent", "is larger than 512 KiB")
    pinned = within(policy, spec, narrow(held, asked))
    checks.check_provider_kept(pinned.restrictions, wanted.profile.model)
    if wanted.HasField("providers"):
        models = spec.profile.model, agent.model, *agent.fallback_models
        if {*wanted.providers.names}.isdisjoint(map(provider_of, models)):
            raise checks.not_allowed(f"the agent {spec.name!r} has no model among these providers")
    return pinned


def _asked(policy: Policy, name: str, wanted: pb.AgentSpec) -> pb.Restrictions:
    """What a client takes away when it asks this of an agent."""
    asked, agent = pb.Restrictions(), policy.config.agents[name]
    lower(asked.overrides, wanted)
    if wanted.HasField("output_schema_json"):
        asked.overrides.output_schema_json = wanted.output_schema_json
    if not wanted.HasField("tools"):
        return asked
    whole = {*wanted.tools.names} & {*agent.tool_names}
    for tool in sorted({*wanted.tools.names} - whole):
        # A name that is unknown may be of any section whose tools are unknown.
        rule = policy.tools.get(tool)
        for section in [rule.source] if rule else [*policy.unlisted, *policy.unoffered]:
            if section in agent.tools and section not in whole:
                asked.section_tools[section].names.append(tool)
    kept = asked.agent_tools[name].names
    kept.extend(sorted({*whole, *asked.section_tools}))
    asked.removed_tools.extend(sorted({*agent.tool_names} - {*kept}))
    return asked


def within(policy: Policy, spec: pb.AgentSpec, restrictions: pb.Restrictions) -> Pinned:
    """The spec without all that the restrictions take away."""
    spec, allows, names = copied(spec), tool_test(restrictions), list[str]()
    kept = restrictions.agent_tools.get(spec.name)
    for name in spec.tools.names:
        section = rule.source if (rule := policy.tools.get(name)) else name
        if kept is None or name in kept.names or section in kept.names:
            part = restrictions.section_tools.get(name)
            pairs = [(tool, name) for tool in part.names] if part else [(name, section)]
            names += [tool for tool, source in pairs if allows(tool, source)]
        elif rule is None:
            # Its section has not listed its tools yet.
            parts = restrictions.section_tools.values()
            names += [name] if any(name in part.names for part in parts) else []
    spec.tools.names[:] = dict.fromkeys(names)
    lower(spec, restrictions.overrides)
    if restrictions.overrides.HasField("output_schema_json"):
        spec.output_schema_json = restrictions.overrides.output_schema_json
    return Pinned(spec, restrictions)


def restrictions_of(state: State, policy: Policy) -> pb.Restrictions:
    """For a session of release 0.1.0, all that its spec lacks counts as taken away."""
    spec = state.agent
    if state.restrictions_stored or (agent := policy.config.agents.get(spec.name)) is None:
        return state.restrictions
    usual, wanted = configured_spec(spec.name, agent), pb.AgentSpec()
    if not {*usual.tools.names} <= {*spec.tools.names}:
        wanted.tools.CopyFrom(spec.tools)
    set_limits(wanted, dict(limits_of(spec).items() - limits_of(usual).items()))
    if spec.output_schema_json != usual.output_schema_json:
        wanted.output_schema_json = spec.output_schema_json
    return narrow(state.restrictions, _asked(policy, spec.name, wanted))


def for_child(
    policy: Policy, session_id: str, state: State, options: pb.TurnOptions
) -> pb.Restrictions:
    """What binds a child for all its life: the session's restrictions, and those of its turn."""
    held = restrictions_of(state, policy)
    passed = narrow(held, pb.Restrictions(removed_tools=options.deny_tools))
    if options.HasField("allow_tools"):
        passed = narrow(passed, _withheld(policy, state, options.allow_tools))
    passed.overrides.ClearField("output_schema_json")
    # A budget is not copied. The child spends from the same one.
    clear_limits(passed.overrides, BUDGETS)
    ceilings = budgets.own_ceilings(state, policy)
    if shared := {name: most for name, most in limits_of(ceilings).items() if name in BUDGETS}:
        set_limits(passed.budgets[budgets.own_id(session_id, state)], shared)
    return passed


def _withheld(policy: Policy, state: State, allowed: pb.ToolNames) -> pb.Restrictions:
    """What a turn's list keeps from the session. A child keeps the tools that this never had."""
    withheld, wanted = pb.Restrictions(), pb.AgentSpec(tools=allowed)
    # The turn may have begun under an agent that has since handed off.
    for name in {*state.earlier_agents, state.agent.name} & policy.config.agents.keys():
        asked = _asked(policy, name, wanted)
        extras = {rule.definition.name for rule in policy.extras_of(name).tools}
        asked.removed_tools.extend(extras.difference(allowed.names))
        withheld = narrow(withheld, asked)
    return withheld


def is_too_large(restrictions: pb.Restrictions) -> bool:
    too_many = len(restrictions.budgets) > MAX_BUDGETS
    return too_many or restrictions.ByteSize() > MAX_RESTRICTIONS_BYTES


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
    for name in set(wanted.providers.names) - policy.config.providers.keys():
        raise checks.not_allowed(f"there is no provider {quoted(name)} in the server's config")
    if millis(wanted.limits.max_active_time) < 0:
        raise invalid("agent.limits.max_active_time", "must be positive")
    if not 0 <= wanted.max_session_cost <= 1e9:
        raise invalid("agent.max_session_cost", "must be from 0 to 1,000,000,000")
    ceilings = limits_of(most)
    for field, asked in limits_of(wanted).items():
        if asked > ceilings.get(field, asked):
            raise checks.not_allowed(f"{field} is higher than the agent {most.name!r} allows")


def for_import(policy: Policy, exported: pb.AgentSpec) -> pb.AgentSpec:
    """The exported spec, refused if it names more than this config grants.

    Limits need no check here, since the live config bounds them on every turn.
    """
    wanted = pb.AgentSpec()
    wanted.CopyFrom(exported)
    wanted.ClearField("providers")
    clear_limits(wanted, LIMITS)
    checks.configured_agent(policy, exported.name)
    created(policy, wanted)
    if not exported.profile.model:
        raise invalid("agent.profile.model", "is required")
    checks.check_name("agent.revision", exported.revision, required=False)
    if sorted({*exported.overridden} & {*chosen.SETTINGS}) != list(exported.overridden):
        raise invalid("agent.overridden", "is no list of settings that a server writes")
    return exported
