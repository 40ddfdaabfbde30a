"""Who may import an instance. Anyone can write a journal in which its steps have passed."""

from sojourn import v1 as pb
from sojourn_server.config import Config
from sojourn_server.core.authority import Actor
from sojourn_server.core.state import State
from sojourn_server.text import quoted


def check_importer(actor: Actor, config: Config, state: State) -> None:
    definitions = [
        event.order_given.order.assignment.workflow
        for given in state.outboxes.values()
        for event in given
    ]
    # An instance that an agent or a loop started cannot be retried.
    if (flow := state.workflow) and flow.may_go_on and not (flow.result and state.born_under):
        definitions.append(flow.definition)
    for definition in definitions:
        _check(actor, config, definition)


def _check(actor: Actor, config: Config, definition: pb.WorkflowDefinition) -> None:
    """An importer can give any agent a task anyway, but only an instance reaches a step's call."""
    if all(step.participant for step in definition.steps):
        return
    what = f"importing an open instance of {quoted(definition.name)}, whose steps make calls,"
    actor.require(what, "configure")
    # The file could leave the checks out, so only the config can say that there are none.
    section = config.workflows.get(definition.name)
    if section is None or any(step.checks for step in section.steps.values()):
        actor.require(f"{what} vouches for its checks and approvals, and so", "review")
