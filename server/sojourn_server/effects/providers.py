"""Asks a workflow's providers for evidence and for verdicts."""

from dataclasses import replace
from typing import Any

from sojourn import v1 as pb
from sojourn_server.core import schemas
from sojourn_server.core.workflows import placeholders, values
from sojourn_server.core.workflows.providers import (
    CheckAnswer,
    Checked,
    Delayed,
    EnterAttempt,
    Entered,
)
from sojourn_server.effects.scene import Scene
from sojourn_server.errors import Code, Fault
from sojourn_server.hooks import Assignment
from sojourn_server.models.tabs import TAB
from sojourn_server.providers import Bindings, ProviderRefused, ProviderUnavailable


async def enter(bindings: Bindings, entry: EnterAttempt, scene: Scene) -> Entered | Delayed:
    try:
        await _acquire_evidence(bindings, entry)
        entry.assignment.inputs.update(entry.inputs)
        inputs_json = schemas.as_json(entry.inputs)
        records = [await bindings.admit(pin, entry.assignment) for pin in entry.checks]
    except ProviderUnavailable as error:
        return _delayed(error)
    except ProviderRefused as error:
        raise Fault(Code.FAILED_PRECONDITION, "PROVIDER_REFUSED", str(error)) from None
    return Entered(inputs_json, entry.citations, [record for record in records if record])


async def _acquire_evidence(bindings: Bindings, entry: EnterAttempt) -> None:
    # Each provider is asked once, so that two parts of one piece of evidence agree.
    acquired: dict[str, tuple[str | None, pb.Citation]] = {}
    for binding, pin in entry.evidence:
        if pin.provider not in acquired:
            names = tuple(each.name for each, _ in entry.evidence if each.evidence == pin.provider)
            assignment = replace(entry.assignment, acquiring=names)
            acquired[pin.provider] = await bindings.acquire(pin, assignment)
        value_json, citation = acquired[pin.provider]
        value = placeholders.ABSENT if value_json is None else schemas.parse(value_json)
        entry.inputs[binding.name] = values.bind(binding, value)
        entry.citations.append(pb.Citation(input=binding.name))
        entry.citations[-1].MergeFrom(citation)


async def check(bindings: Bindings, asked: CheckAnswer, scene: Scene) -> Checked | Delayed:
    taken, assignment = {}, asked.answer.assignment
    try:
        for pin in asked.evidence:
            taken[pin.provider] = await _take(bindings, pin, assignment)
        evidence_json = schemas.as_json(taken) if taken else ""
        assignment.inputs.update(taken)
        judged = await bindings.check(asked.pin, asked.answer, asked.required)
    except ProviderUnavailable as error:
        return _delayed(error)
    _count(judged.usage)
    return Checked(judged.verdict, judged.reason, evidence_json)


async def _take(bindings: Bindings, pin: pb.Pin, assignment: Assignment) -> Any:
    """Acquires a check's evidence. Whatever goes wrong, the answer is kept."""
    try:
        value_json, _ = await bindings.acquire(pin, replace(assignment, acquiring=(pin.provider,)))
    except ProviderRefused as refusal:
        raise ProviderUnavailable(pin.provider, str(refusal)) from None
    return schemas.parse(value_json or "null")


def _delayed(error: ProviderUnavailable) -> Delayed:
    _count(error.usage)
    return Delayed(error.provider, str(error))


def _count(reported: pb.Usage | None) -> None:
    """A provider that asks a model by itself says what that cost."""
    if reported is not None and reported.ByteSize() and (tab := TAB.get()):
        tab.add(reported)
