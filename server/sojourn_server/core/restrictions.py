"""What was taken from a session: tools, providers, limits and budget, as one value.

`narrow` is the one way to combine two such values, and it reads no config. Whatever a session
begets starts from that session's value, so it can have less and never more. Only an update, which
needs the scope `configure`, gives anything back.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from google.protobuf.duration_pb2 import Duration

from sojourn import v1 as pb
from sojourn_server.core.costs import dollars
from sojourn_server.core.units import copied, duration, millis, tokens

BUDGETS: dict[str, Callable[[pb.Usage], float]] = {
    "max_session_tokens": tokens,
    "max_session_cost": dollars,
}
"""The limits on a session's whole life, each with how much of it some usage takes."""
LIMITS = (*pb.TurnLimits.DESCRIPTOR.fields_by_name, *BUDGETS)
"""Every limit that a client can lower. Each is named as in the spec and in the config."""


def _holder(spec: pb.AgentSpec, name: str) -> Any:
    return spec if name in BUDGETS else spec.limits


def limits_of(spec: pb.AgentSpec) -> dict[str, float]:
    """The limits that are set. A time is in milliseconds."""
    values = ((name, getattr(_holder(spec, name), name)) for name in LIMITS)
    numbers = ((name, millis(v) if isinstance(v, Duration) else v) for name, v in values)
    return {name: number for name, number in numbers if number > 0}


def set_limits(spec: pb.AgentSpec, limits: Mapping[str, float]) -> None:
    for name, limit in limits.items():
        if isinstance(present := getattr(holder := _holder(spec, name), name), Duration):
            present.CopyFrom(duration(int(limit)))
        else:
            setattr(holder, name, limit)


def clear_limits(spec: pb.AgentSpec, names: Iterable[str]) -> None:
    for name in names:
        _holder(spec, name).ClearField(name)


def lower(spec: pb.AgentSpec, to: pb.AgentSpec) -> None:
    """Leaves the spec no higher limit than the other has, and no provider that the other lacks."""
    if not to.ByteSize():
        return
    present = limits_of(spec)
    set_limits(spec, {k: min(v, present.get(k, v)) for k, v in limits_of(to).items()})
    if to.HasField("providers"):
        before = spec.providers.names if spec.HasField("providers") else to.providers.names
        spec.providers.CopyFrom(pb.ProviderNames(names=sorted({*before} & {*to.providers.names})))


def narrow(first: pb.Restrictions, second: pb.Restrictions) -> pb.Restrictions:
    """The restrictions that allow only what both allow."""
    both = copied(first)
    both.removed_tools[:] = sorted({*first.removed_tools, *second.removed_tools})
    lists = (both.agent_tools, second.agent_tools), (both.section_tools, second.section_tools)
    for kept, others in lists:
        for key, other in others.items():
            before = kept[key].names if key in kept else other.names
            kept[key].names[:] = sorted({*before} & {*other.names})
    for budget_id, ceilings in second.budgets.items():
        lower(both.budgets[budget_id], ceilings)
    lower(both.overrides, second.overrides)
    if second.overrides.HasField("output_schema_json"):
        both.overrides.output_schema_json = second.overrides.output_schema_json
    return both


def tool_test(restrictions: pb.Restrictions) -> Callable[[str, str], bool]:
    """Says of a tool's name and its section's whether any agent of the session may have it."""
    removed = set(restrictions.removed_tools)
    kept = {section: set(tools.names) for section, tools in restrictions.section_tools.items()}

    def allows(name: str, section: str) -> bool:
        return removed.isdisjoint((name, section or name)) and name in kept.get(section, (name,))

    return allows


def allows_provider(restrictions: pb.Restrictions, name: str) -> bool:
    overrides = restrictions.overrides
    return not overrides.HasField("providers") or name in overrides.providers.names
