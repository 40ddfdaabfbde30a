"""The limits on what an instance stores. Each attempt keeps a copy of its inputs."""

import contextlib

import msgspec

from sojourn_server.core.draft import Draft
from sojourn_server.core.units import utf8_size
from sojourn_server.core.workflows import values
from sojourn_server.core.workflows.state import Step, Workflow
from sojourn_server.errors import Code, Fault

MAX_INPUTS_BYTES = 16 * 2**20
MAX_ALL_INPUTS_BYTES = 128 * 2**20
MAX_ITEMS_OUTPUTS_BYTES = 16 * 2**20
# The workflow's output is one event, which has to fit into a record of an export.
MAX_ALL_OUTPUTS_BYTES = 64 * 2**20
_PASS_LESS = "Pass a name or a path in place of the content"


def too_much_input(flow: Workflow, inputs_json: str, given: str) -> Fault | None:
    """`given` is the task or the arguments that are made of the inputs."""
    if len(inputs_json) > MAX_INPUTS_BYTES:
        problem = "its inputs are larger than 16 MiB"
    elif flow.input_size + utf8_size(given) > MAX_ALL_INPUTS_BYTES:
        problem = f"the inputs of all attempts would be larger than 128 MiB. {_PASS_LESS}"
    else:
        return None
    return Fault(Code.OUT_OF_RANGE, "INPUTS_TOO_LARGE", problem)


def check_shared_inputs(draft: Draft, step: Step, count: int) -> None:
    """Stops a map before its first item, where what they share is too much for all of them."""
    size = 0
    # An input that is absent fails each item.
    with contextlib.suppress(Fault):
        shared = values.own_inputs(draft, step)
        size = len(msgspec.json.encode(shared)) + utf8_size(values.task_of(draft, step, shared))
    if draft.state.flow.input_size + size * count > MAX_ALL_INPUTS_BYTES:
        problem = (
            f"each of its {count:,} items would be given {size:,} bytes, and the inputs of all "
            f"attempts can total 128 MiB. {_PASS_LESS}"
        )
        raise Fault(Code.OUT_OF_RANGE, "INPUTS_TOO_LARGE", problem)


def too_much_output(flow: Workflow, step: Step) -> Fault | None:
    """Why the step must not begin, or its answer must not be accepted."""
    items = flow.step_of(step).items
    if items and not step.answer_json and items.output_size > MAX_ITEMS_OUTPUTS_BYTES:
        problem = "it was not run, since the outputs of the other items are larger than 16 MiB"
    elif flow.output_size + utf8_size(step.answer_json) > MAX_ALL_OUTPUTS_BYTES:
        problem = "the outputs of all steps and items are larger than 64 MiB"
    else:
        return None
    return Fault(Code.OUT_OF_RANGE, "OUTPUTS_TOO_LARGE", problem)
