"""Makes the pins that a new instance of a workflow needs."""

from sojourn import v1 as pb
from sojourn_server.config import Config
from sojourn_server.errors import Code, Fault
from sojourn_server.providers.base import Participant
from sojourn_server.providers.bindings import Bindings
from sojourn_server.providers.results import ProviderRefused, ProviderUnavailable


async def pins_for(
    bindings: Bindings, config: Config, definition: pb.WorkflowDefinition
) -> list[pb.Pin]:
    """Asks the providers before anything is written, so hanging up leaves nothing."""
    workflow, steps = config.workflows[definition.name], definition.steps
    wanted = [(step.participant, check) for step in steps for check in step.checks]
    wanted += [("", each.evidence) for step in steps for each in step.inputs if each.evidence]
    pins: dict[tuple[str, str], pb.Pin] = {}
    # The list grows as it is walked, by what each check requires.
    for participant, name in wanted:
        if (participant, name) in pins:
            continue
        settings, whose = workflow.participant(participant).settings, None
        if participant:
            whose = Participant(participant, definition.participants[participant], settings)
        try:
            pin = await bindings.pin(name, settings.get(name, {}), whose)
        except ProviderRefused as error:
            raise Fault(Code.FAILED_PRECONDITION, "PROVIDER_REFUSED", str(error)) from None
        except ProviderUnavailable as error:
            raise Fault(Code.FAILED_PRECONDITION, "PROVIDER_MISSING", str(error)) from None
        pin.participant, pins[participant, name] = participant, pin
        wanted += [(participant, required) for required in pin.requires]
        if check := config.checks.get(name):
            pin.evidence.extend(dict.fromkeys(check.evidence))
            wanted += [("", evidence) for evidence in pin.evidence]
    return list(pins.values())
