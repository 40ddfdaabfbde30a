"""The steps that ask a workflow's providers: entering an attempt, and checking an answer."""

import copy

import msgspec

from sojourn import v1 as pb
from sojourn_server.core import definitions, schemas, workflows
from sojourn_server.core.outcomes import Checked, Delayed, Opening, Outcome
from sojourn_server.core.state import Run, State
from sojourn_server.errors import Code, Fault
from sojourn_server.providers import Answer, Assignment, ProviderRefused, ProviderUnavailable
from sojourn_server.runtime.effects.scene import Effect, Scene


def _assignment(scene: Scene, state: State, run: Run, attempt: int) -> Assignment:
    return Assignment(
        workflow=state.flow.definition.name,
        step=run.definition.name,
        participant=run.definition.participant,
        attempt=attempt,
        task=run.definition.task,
        input=schemas.parse(state.flow.input_json or "null"),
        inputs={},
        context=scene.context(state, pb.TurnOptions()),
    )


def prepare_entry(scene: Scene, state: State) -> Effect:
    flow, bindings = state.flow, scene.services.bindings
    run = flow.runs[scene.began.attempt_entered.step]
    step, fresh = run.definition, workflows.fresh_evidence(run)
    assignment = _assignment(scene, state, run, len(run.attempts) + 1)
    inputs = definitions.own_inputs(flow, step)
    assignment.inputs.update(copy.deepcopy(inputs))  # a provider may change what it is given
    citations = [c for c in run.attempts[-1].citations if c.immutable] if run.attempts else []
    earlier = schemas.parse(run.inputs_json) if citations else {}
    inputs |= {citation.input: earlier[citation.input] for citation in citations}

    async def enter() -> Outcome:
        # Once for each provider, so that two parts of one piece of evidence agree.
        acquired: dict[str, tuple[str | None, pb.Citation]] = {}
        for binding in fresh:
            if binding.evidence not in acquired:
                pin = flow.pin("", binding.evidence)
                acquired[binding.evidence] = await bindings.acquire(pin, assignment)
            value_json, citation = acquired[binding.evidence]
            value = definitions.ABSENT if value_json is None else schemas.parse(value_json)
            inputs[binding.name] = definitions.bind(binding, value)
            citations.append(pb.Citation(input=binding.name))
            citations[-1].MergeFrom(citation)
        assignment.inputs.update(inputs)
        inputs_json = msgspec.json.encode({b.name: inputs[b.name] for b in step.inputs}).decode()
        for check in step.checks:
            await bindings.admit(flow.pin(step.participant, check), assignment)
        return Opening(inputs_json, citations)

    return lambda: _asking(enter)


def prepare_check(scene: Scene, state: State) -> Effect:
    flow, started = state.flow, scene.began.check_started
    run = flow.runs[started.step]
    pin = flow.pin(run.definition.participant, started.check)
    required = [flow.pin(run.definition.participant, name) for name in pin.requires]
    assignment = _assignment(scene, state, run, len(run.attempts))
    assignment.inputs.update(schemas.parse(run.inputs_json))
    answer = Answer(schemas.parse(run.answer_json), assignment)

    async def check() -> Outcome:
        judged = await scene.services.bindings.check(pin, answer, required)
        return Checked(judged.verdict, judged.reason, judged.usage)

    return lambda: _asking(check)


async def _asking(ask: Effect) -> Outcome:
    try:
        return await ask()
    except ProviderUnavailable as error:
        return Delayed(error.provider, str(error), error.usage)
    except ProviderRefused as error:
        raise Fault(Code.FAILED_PRECONDITION, "PROVIDER_REFUSED", str(error)) from None
