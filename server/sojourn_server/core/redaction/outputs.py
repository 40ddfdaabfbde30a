"""Follows a step's answer into the later inputs and the output that its workflow made of it."""

from sojourn import v1 as pb
from sojourn_server.core.state import State


class Outputs:
    def __init__(self) -> None:
        self._steps: set[str] = set()
        """Those whose latest answer has been redacted. An earlier answer went nowhere."""

    def note(self, event: pb.Event, *, changed: bool) -> None:
        if step := event.answer_given.step:
            (self._steps.add if changed else self._steps.discard)(step)

    def are_in(self, event: pb.Event, before: State) -> bool:
        if not self._steps:
            return False
        flow, sources = before.flow, {*map(_defined_as, self._steps)}
        if event.HasField("attempt_opened"):
            definition = flow.steps[_defined_as(event.attempt_opened.step)].definition
            return any(each.step in sources for each in (*definition.inputs, definition.for_each))
        is_output = event.turn == flow.turn and bool(event.turn_finished.result.output_json)
        return is_output and flow.definition.output in ("", *sources)


def _defined_as(step: str) -> str:
    """An item has its step's name, and then its index."""
    return step.partition(".")[0]
