"""The values that a step's bindings name: its inputs, its condition and its list."""

import contextlib
from typing import Any

from sojourn import v1 as pb
from sojourn_server.config.workflows import FAILED_ITEMS, ITEM
from sojourn_server.core import schemas
from sojourn_server.core.draft import Draft
from sojourn_server.core.workflows import placeholders
from sojourn_server.core.workflows.placeholders import ABSENT, part_of
from sojourn_server.core.workflows.state import Step, Workflow
from sojourn_server.errors import Code, Fault
from sojourn_server.slices import paced
from sojourn_server.text import start_and_end

_ITEM_ERROR_CHARACTERS = 1000
_KINDS = {str: "text", int: "a number", float: "a number", list: "a list", dict: "an object"}


def bind(binding: pb.Binding, value: Any) -> Any:
    """The part of a source's value that the binding names."""
    if (value := part_of(value, binding.path)) is not ABSENT:
        return value
    if binding.optional:
        return None
    raise Fault(Code.FAILED_PRECONDITION, "INPUT_ABSENT", f"its input {binding.name!r} is absent")


def _parsed(draft: Draft, step: Step, source: str, text: str) -> Any:
    """All the items of a step share one reading, or each would pay for the whole list."""
    return schemas.parse(text) if step.index is None else draft.parsed(source, text)


def workflow_input(draft: Draft, step: Step, reader: str = "") -> Any:
    """Users' code may change what it is given, so it names itself as another `reader`."""
    return _parsed(draft, step, f"{reader}.input", draft.state.flow.input_json or "null")


def _value(draft: Draft, step: Step, binding: pb.Binding) -> Any:
    flow = draft.state.flow
    if binding.status:
        status = _status(flow, source := flow.steps[binding.status])
        if source.definition.HasField("for_each") and binding.path[:1] in ([], [FAILED_ITEMS]):
            items = list_of(draft, source) if source.items and source.items.failed else []
            status[FAILED_ITEMS] = _failed_items(flow, source, items)
        return bind(binding, status)
    if not binding.step:
        return bind(binding, workflow_input(draft, step) if flow.input_json else ABSENT)
    if (source := flow.steps[binding.step]).failure or source.skip_reason:
        return None
    return bind(binding, _parsed(draft, step, source.name, source.answer_json))


def _status(flow: Workflow, step: Step) -> dict[str, Any]:
    failure = step.failure or items_failure(flow, step)
    return {
        "completed": not (failure or step.skip_reason),
        "skipped": bool(step.skip_reason),
        "failed": bool(failure),
        "error": failure.message if failure else None,
    }


def _failed_items(flow: Workflow, step: Step, items: list[Any]) -> list[dict[str, Any]]:
    found = []
    for index in paced(sorted(step.items.failed) if step.items else ()):
        failure = flow.item(step, index).failure
        assert failure is not None
        error = start_and_end(failure.message, _ITEM_ERROR_CHARACTERS)
        found.append({"index": index, "item": items[index], "error": error})
    return found


def items_failure(flow: Workflow, step: Step) -> pb.Failure | None:
    if not (step.items and (failed := step.items.failed)):
        return None
    first = flow.item(step, min(failed))
    assert first.failure is not None
    problem = f"{len(failed)} of its {step.items.count} items failed. The first, {first.name}"
    message = f"{problem}: {first.failure.message}"
    return pb.Failure(code=first.failure.code, reason=first.failure.reason, message=message)


def _as_data(draft: Draft, value: Any) -> Any:
    """A model or a program with no output schema gives its list or its verdict as text."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return draft.parsed(".text", value, _read_json)
    return value


def _read_json(text: str) -> Any:
    """Python and PowerShell print a verdict with a capital."""
    text = schemas.unfenced(text)
    return schemas.parse(text.lower() if text.strip().lower() in ("true", "false") else text)


def _spelled(binding: pb.Binding) -> str:
    kind = "steps" if binding.step else "status" if binding.status else "input"
    return ".".join(filter(None, [kind, binding.step or binding.status, *binding.path]))


def _described(binding: pb.Binding, value: Any) -> str:
    """It names no content, so a redaction has nothing to find here."""
    what = "absent" if value is ABSENT else _KINDS.get(type(value)) or placeholders.as_text(value)
    return f"{_spelled(binding)} is {what}"


def _steering(draft: Draft, step: Step, binding: pb.Binding) -> Any:
    try:
        return _as_data(draft, _value(draft, step, binding))
    except Fault:
        return ABSENT


def skip_reason(draft: Draft, step: Step) -> str:
    """Why the step must not run, if so."""
    definition = step.definition
    value = _steering(draft, step, definition.when) if definition.HasField("when") else True
    if value is not True:
        return _described(definition.when, value) + (", not true" if type(value) in _KINDS else "")
    if definition.HasField("for_each") and _steering(draft, step, definition.for_each) is None:
        source = draft.state.flow.steps.get(definition.for_each.step)
        if definition.for_each.optional or (source and (source.failure or source.skip_reason)):
            return _described(definition.for_each, None)
    return ""


def list_of(draft: Draft, step: Step) -> list[Any]:
    binding = step.definition.for_each
    if not isinstance(value := _steering(draft, step, binding), list):
        reason = "INPUT_ABSENT" if value is ABSENT else "NOT_A_LIST"
        problem = f"for_each needs a list, and {_described(binding, value)}"
        raise Fault(Code.FAILED_PRECONDITION, reason, problem)
    return value


def own_inputs(draft: Draft, step: Step) -> dict[str, Any]:
    """The inputs that come from the instance itself, which is all but evidence."""
    inputs = {} if step.index is None else {ITEM: list_of(draft, step)[step.index]}
    for binding in step.definition.inputs:
        if not binding.evidence:
            inputs[binding.name] = _value(draft, step, binding)
    return inputs


def absent_in_task(draft: Draft, step: Step, inputs_json: str) -> Fault | None:
    if draft.state.flow.definition.strict_placeholders and "{input" in step.definition.task:
        look_up = placeholders.among(workflow_input(draft, step), schemas.parse(inputs_json))
        try:
            placeholders.check_text(step.definition.task, look_up)
        except placeholders.Unfit as error:
            return Fault(Code.FAILED_PRECONDITION, "INPUT_ABSENT", f"in its task, {error}")
    return None


def task_of(draft: Draft, step: Step, inputs: dict[str, Any]) -> str:
    if "{input" not in (task := step.definition.task):
        return task
    return placeholders.fill_text(task, placeholders.among(workflow_input(draft, step), inputs))
