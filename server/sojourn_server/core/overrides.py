"""What a client chose for a session in place of the config: some settings, and a pin.

A spec says so itself, and so keeps these wherever it goes: into a fork, an export or a rewind.
What a client took away is in `restrictions.py`.
"""

from collections.abc import Iterable
from typing import Any

from sojourn import v1 as pb

SETTINGS = ("instructions", *pb.Profile.DESCRIPTOR.fields_by_name)
"""The names that `AgentSpec.overridden` can hold."""
SET_BY_SERVER = ("revision", "revision_time", "overridden")


def _holder(spec: pb.AgentSpec, name: str) -> Any:
    return spec if name == "instructions" else spec.profile


def settings_of(spec: pb.AgentSpec) -> dict[str, Any]:
    """Those of the settings that are set."""
    found = {field.name: value for field, value in spec.profile.ListFields()}
    return found | ({"instructions": spec.instructions} if spec.HasField("instructions") else {})


def mark(spec: pb.AgentSpec, names: Iterable[str]) -> None:
    spec.overridden[:] = sorted({*spec.overridden, *names})


def reset(spec: pb.AgentSpec, names: Iterable[str], usual: pb.AgentSpec) -> None:
    """Gives these settings the values that they have in the config."""
    configured = settings_of(usual)
    for name in names:
        if name in configured:
            setattr(_holder(spec, name), name, configured[name])
        else:
            _holder(spec, name).ClearField(name)
        spec.overridden[:] = [each for each in spec.overridden if each != name]


def is_unrecorded(spec: pb.AgentSpec) -> bool:
    """Whether release 0.1.0 made it, which did not record what a client had overridden."""
    return not spec.revision and not spec.HasField("pin")


def is_pinned(spec: pb.AgentSpec) -> bool:
    return spec.pin or is_unrecorded(spec)


def infer(spec: pb.AgentSpec, usual: pb.AgentSpec) -> None:
    """Where nothing says who set them, the settings that differ from the config's are a client's.

    A wrong guess of this kind can be reset. The opposite one would lose a client's instructions.
    """
    if is_unrecorded(spec):
        mark(spec, dict(settings_of(spec).items() - settings_of(usual).items()))


def carry_additions(source: pb.AgentSpec, target: pb.AgentSpec) -> None:
    """Copies what a client added, which any agent of the session has."""
    target.client_tools.extend(source.client_tools)
    if source.HasField("checkpoints"):
        target.checkpoints.CopyFrom(source.checkpoints)
    carry_pin(source, target)


def carry_pin(source: pb.AgentSpec, target: pb.AgentSpec) -> None:
    if is_pinned(source):
        target.pin = True


def carry(source: pb.AgentSpec, target: pb.AgentSpec) -> None:
    """Copies all that a client chose to a spec that has just come from the config."""
    carry_additions(source, target)
    for name, value in settings_of(source).items():
        if name in source.overridden:
            setattr(_holder(target, name), name, value)
            mark(target, [name])
