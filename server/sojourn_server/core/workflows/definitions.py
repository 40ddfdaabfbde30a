"""A workflow's definition as an instance pins it, and the binding of a step's inputs."""

from collections.abc import Mapping
from typing import Any

from sojourn import v1 as pb
from sojourn_server.config import Config
from sojourn_server.config.workflows import Step, source_of
from sojourn_server.core import checks, schemas
from sojourn_server.core.session import spec
from sojourn_server.core.workflows.state import Workflow
from sojourn_server.errors import Code, Fault
from sojourn_server.text import quoted

ABSENT = object()


def configured(config: Config, name: str) -> pb.WorkflowDefinition:
    if (workflow := config.workflows.get(name)) is None:
        known = checks.choices(config, config.workflows)
        message = f"there is no workflow {quoted(name)} in the server's config{known}"
        raise Fault(Code.NOT_FOUND, "WORKFLOW_NOT_FOUND", message)
    agents = {
        s.participant: workflow.participant(s.participant).agent for s in workflow.steps.values()
    }
    return pb.WorkflowDefinition(
        name=name,
        steps=[_step(step, workflow.steps[step]) for step in workflow.order()],
        output=workflow.output,
        max_parallel=workflow.max_parallel,
        max_tokens=workflow.max_tokens,
        participants={
            participant: spec.configured_spec(agent, config.agents[agent])
            for participant, agent in agents.items()
        },
    )


def _step(name: str, step: Step) -> pb.StepDefinition:
    return pb.StepDefinition(
        name=name,
        participant=step.participant,
        task=step.task,
        inputs=[_binding(key, text) for key, text in step.inputs.items()],
        after=step.needs,
        output_schema_json=schemas.as_json(step.output_schema),
        checks=dict.fromkeys(step.checks),
        attempts=step.attempts,
    )


def _binding(name: str, text: str) -> pb.Binding:
    source = source_of(text)
    binding = pb.Binding(name=name, path=source.path, optional=source.optional)
    if source.kind == "input":
        binding.input = True
    else:
        setattr(binding, "step" if source.kind == "steps" else "evidence", source.name)
    return binding


def bind(binding: pb.Binding, value: Any) -> Any:
    """The part of a source's value that the binding names."""
    for key in binding.path:
        if isinstance(value, list) and key.isdecimal() and int(key) < len(value):
            value = value[int(key)]
        else:
            value = value.get(key, ABSENT) if isinstance(value, Mapping) else ABSENT
    if value is not ABSENT:
        return value
    if binding.optional:
        return None
    raise Fault(Code.FAILED_PRECONDITION, "INPUT_ABSENT", f"its input {binding.name!r} is absent")


def own_inputs(flow: Workflow, step: pb.StepDefinition) -> dict[str, Any]:
    """The inputs that come from the instance itself, which is all but evidence."""
    inputs = {}
    for binding in step.inputs:
        if not binding.evidence:
            text = flow.steps[binding.step].answer_json if binding.step else flow.input_json
            inputs[binding.name] = bind(binding, schemas.parse(text) if text else ABSENT)
    return inputs
