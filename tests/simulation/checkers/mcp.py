"""After a restart, the calls of an MCP server that has not listed its tools wait for it."""

from sojourn_server.core.calls.state import CallPhase
from tests.simulation.configs import MCP_SERVER, MCP_TOOL

# These give up a call, or change what the session's tools are.
_UPHEAVALS = {"turn_finished", "turn_steered", "agent_updated", "handed_off"}


class Unlisted:
    def __init__(self, session):
        self._session, self._world = session, session.world
        self._calls = set()

    def assistant_message(self, event, body):
        self._calls.update(call.id for call in body.tool_calls if call.name == MCP_TOOL)

    def _misses_the_server(self, state):
        policy = self._world.policy
        if not policy.unlisted or not state.last_seq or policy.missing(state):
            return False
        return MCP_SERVER in policy.agent(state).tools and MCP_SERVER in state.agent.tools.names

    def committed(self, decided):
        if not self._misses_the_server(decided.state):
            return
        kinds = [event.WhichOneof("kind") for event in decided.events]
        for event, previous in zip(decided.events, ["", *kinds], strict=False):
            call_id = event.tool_finished.result.call_id
            if call_id in self._calls and f"guard of {call_id}" not in self._session.culprits:
                answered = previous == "wait_ended"
                assert answered or _UPHEAVALS & set(kinds), "a call is lost with its MCP server"

    def rested(self, state):
        if not (state.active and self._misses_the_server(state)):
            return
        reconciles = self._world.policy.config.mcp[MCP_SERVER].on_crash == "reconcile"
        for call_id, call in state.active.calls.items():
            if call_id in self._calls and call.started and reconciles:
                self._world.trace.append("a cut call of an unlisted server")
                asked = call.phase is CallPhase.WAITING or call.retry_ordered
                assert asked, "nobody is asked to reconcile a cut call"
