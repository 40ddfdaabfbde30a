"""A run in which one workflow is moved again and again, and retried whenever it fails.

A storm of every action seldom moves an instance at a moment when something could be repeated.
"""

import json

from sojourn import v1 as pb
from sojourn_server.core import inputs
from tests.simulation import configs
from tests.simulation.world import World

KIND = "workflows"
_MOVES = 6


class Travels(World):
    def __init__(self, seed):
        super().__init__(seed)
        self._moves_left, self.runners.call_rate = _MOVES, 0.6
        self.models.heal()
        self.providers.heal()

    def _weigh_actions(self):
        return {
            self.work: 40,
            self._answer: 25,
            self._retry: 10,
            self._travel: 6,
            self.list_tools: 4,
            self.fleet.act: 5,
            self.next_due_time: 3,
            self.crash_during_a_tool: 1,
            self.network.repeat: 1,
        }

    def storm(self, actions=None):
        self._add(self._open_workflow())
        super().storm(actions)

    def _any_policy(self, *, complete=False):
        return super()._any_policy(complete=True)

    def _open_workflow(self):
        while True:
            definition, pins = self.providers.any_workflow(self.policy.config.agents)
            steps = definition.steps
            maps_calls = any("list" in s.for_each.path and not s.participant for s in steps)
            if maps_calls and any(s.participant for s in steps):
                request = pb.StartWorkflowRequest(input_json=json.dumps(configs.INPUT))
                return inputs.OpenWorkflow(self.network.actor(), request, definition, pins)

    def _answer(self):
        if self._newest.view.waits:
            self.clients.view = self._newest.view
            self.network.submit(self._newest, self.clients.answer())

    def _retry(self):
        if self._newest.view.workflow_status == pb.TURN_STATUS_FAILED:
            self.network.submit(self._newest, pb.Command(retry_workflow={}))

    def _travel(self):
        if self._moves_left and self._newest.view.workflow_status != pb.TURN_STATUS_COMPLETED:
            self._moves_left -= 1
            self.moves.move(self._newest)
