"""A step is given what its bindings name, and evidence that is fresh unless it is immutable."""

import json

from sojourn import v1 as pb
from tests.simulation.checkers.workflows import Answers
from tests.simulation.configs import INPUT


class Inputs:
    def __init__(self, session):
        self._session = session
        self._cited = {}  # by step and input
        self._given = {}  # by step, unless it has been entered since

    def attempt_entered(self, event, body):
        self._given.pop(body.step, None)

    def attempt_opened(self, event, body):
        steps = self._session.checkers[Answers].steps
        if (result := steps[body.step].result) and body.step in self._given:
            # A call that is to be reconciled keeps the evidence of the one in doubt.
            assert body.inputs_json == self._given[body.step], "an input is not what was bound"
            assert not body.attempt.citations or result.outcome == pb.TOOL_OUTCOME_UNKNOWN
            return
        self._given[body.step] = body.inputs_json
        citations = {citation.input: citation for citation in body.attempt.citations}
        name, _, index = body.step.partition(".")
        wanted = (
            {"item": INPUT[steps[name].definition.for_each.path[0]][int(index)]} if index else {}
        )
        for binding in steps[body.step].definition.inputs:
            if binding.evidence:
                wanted[binding.name] = self._evidence(body.step, binding, citations[binding.name])
            elif binding.step:
                wanted[binding.name] = steps[binding.step].output
                continue
            else:
                wanted[binding.name] = INPUT.get(binding.path[0]) if binding.path else INPUT
            assert binding.optional or wanted[binding.name] is not None, "an input is absent"
        assert json.loads(body.inputs_json) == wanted, "an input is not what was bound"

    def _evidence(self, step, binding, citation):
        if earlier := self._cited.get((step, binding.name)):
            assert (citation == earlier) == earlier.immutable, "evidence is stale, or has changed"
        self._cited[step, binding.name] = citation
        return None if citation.absent else citation.detail
