"""Follows a step's answer or failure into the later inputs and the output that were made of it."""

from sojourn import v1 as pb
from sojourn_server.config.workflows import FAILED_ITEMS
from sojourn_server.core.state import State


class Outputs:
    def __init__(self) -> None:
        self._steps: set[str] = set()
        """Those whose latest answer has been redacted. An earlier answer went nowhere."""
        self._unedited: dict[str, bool] = {}
        """By step, whether that holds for the answer which is back if an edit is undone."""
        self._failures: set[str] = set()
        """The steps whose latest failure has lost its message."""

    def note(self, event: pb.Event, before: State, *, changed: bool) -> None:
        if finished := event.step_finished.step:
            (self._failures.add if changed else self._failures.discard)(finished)
        name = event.answer_given.step or event.check_decided.step
        if (step := before.workflow.steps.get(name) if before.workflow else None) is None:
            return
        if event.HasField("answer_given"):
            if step.unedited is None:
                self._unedited[name] = name in self._steps
        elif step.unedited and not event.check_decided.verdict.passed:
            changed = self._unedited.get(name, False)
        else:
            return
        (self._steps.add if changed else self._steps.discard)(name)

    def are_in(self, event: pb.Event, before: State) -> bool:
        if not (self._steps or self._failures):
            return False
        flow, sources = before.flow, {*map(_defined_as, self._steps)}
        if event.HasField("attempt_opened"):
            definition = flow.steps[_defined_as(event.attempt_opened.step)].definition
            failed = {*map(_defined_as, self._failures)}
            if any(_error_in(each) in failed for each in (*definition.inputs, definition.for_each)):
                return True
            # A map's status has the items that failed.
            maps = (flow.steps[each.status].definition for each in definition.inputs if each.status)
            lists = (each.for_each for each in (definition, *maps))
            return any(each.step in sources for each in (*definition.inputs, *lists))
        is_output = event.turn == flow.turn and bool(event.turn_finished.result.output_json)
        return is_output and bool(sources) and flow.definition.output in ("", *sources)


def _error_in(binding: pb.Binding) -> str:
    """The step whose failure's message the binding gives, if any."""
    return binding.status if binding.path[:1] in ([], ["error"], [FAILED_ITEMS]) else ""


def _defined_as(step: str) -> str:
    """An item has its step's name, and then its index."""
    return step.partition(".")[0]
