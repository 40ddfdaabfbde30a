"""A workflow's definition as an instance pins it."""

from sojourn import v1 as pb
from sojourn_server.config import Config
from sojourn_server.config.workflows import Step, source_of
from sojourn_server.config.workflows import Workflow as Section
from sojourn_server.core import checks, schemas
from sojourn_server.core.session import spec
from sojourn_server.errors import Code, Fault, invalid
from sojourn_server.text import quoted


def configured(config: Config, name: str) -> pb.WorkflowDefinition:
    if (workflow := config.workflows.get(name)) is None:
        known = checks.choices(config, config.workflows)
        message = f"there is no workflow {quoted(name)} in the server's config{known}"
        raise Fault(Code.NOT_FOUND, "WORKFLOW_NOT_FOUND", message)
    return pb.WorkflowDefinition(
        name=name,
        steps=[_step(step, workflow.steps[step]) for step in workflow.order()],
        output=workflow.output,
        max_parallel=workflow.max_parallel,
        max_tokens=workflow.max_tokens,
        strict_placeholders=True,
        participants={
            participant: spec.configured_spec(agent, config.agents[agent])
            for participant, agent in workflow.agents.items()
        },
    )


def check_input(field: str, workflow: Section, input_json: str) -> None:
    schemas.check_json(field, input_json)
    if problem := schemas.problem_with(
        input_json or "null", schemas.as_json(workflow.input_schema)
    ):
        raise invalid(field, f"does not fit the workflow's input_schema: {problem}")


def _step(name: str, step: Step) -> pb.StepDefinition:
    return pb.StepDefinition(
        name=name,
        participant=step.participant,
        task=step.task,
        inputs=[_binding(key, text) for key, text in step.inputs.items()],
        after=step.needs,
        output_schema_json=schemas.as_json(step.output_schema),
        checks=dict.fromkeys(step.checks),
        # A call that has failed may have done half of its work, so only the config repeats one.
        attempts=step.attempts or (3 if step.participant else 1),
        when=_binding("when", step.when) if step.when else None,
        for_each=_binding("for_each", step.for_each) if step.for_each else None,
        max_parallel=step.max_parallel or 0,
        allow_failure=step.allow_failure,
    )


def _binding(name: str, text: str) -> pb.Binding:
    source = source_of(text)
    binding = pb.Binding(name=name, path=source.path, optional=source.optional)
    if source.kind == "input":
        binding.input = True
    else:
        setattr(binding, "step" if source.kind == "steps" else source.kind, source.name)
    return binding
