"""Tokens that reach only part of their tenant: some agents' sessions, or one session."""

from collections.abc import Collection, Iterable

from google.protobuf.message import Message

from sojourn import v1 as pb
from sojourn_server.config import Config
from sojourn_server.core.checks import check_name, quoted
from sojourn_server.core.state import State
from sojourn_server.errors import Code, Fault
from sojourn_server.runtime import reads
from sojourn_server.runtime.faults import not_found
from sojourn_server.runtime.host import Host

# The commands that set a session's own agent to work.
_PROMPTS = ("send", "steer", "start_loop")


def may_create(request: Message) -> bool:
    """Whether the request makes the session that it names, should that not exist."""
    if isinstance(request, pb.Attach | pb.RunTurnRequest):
        return request.HasField("agent") or not request.session_id
    return isinstance(request, pb.CreateSessionRequest | pb.StartWorkflowRequest)


async def exists(host: Host, tenant: str, session_id: str) -> bool:
    """An id is never used again, so a request that finds its session cannot go on to make it."""
    check_name("session_id", session_id, required=False)
    return bool(session_id and (await host.store.directory.find(tenant, session_id))[0])


class Reach:
    def __init__(self, config: Config, agents: Collection[str] | None, session_id: str) -> None:
        self._config = config
        self._agents = agents
        self._session_id = session_id
        # A conversation stays the caller's when its agent hands it off.
        self._successors = list(agents or ())
        for name in self._successors:  # which grows
            handoffs = config.agents[name].handoffs if name in config.agents else ()
            self._successors += [other for other in handoffs if other not in self._successors]

    async def check(self, host: Host, tenant: str, request: Message) -> None:
        session_id: str | None = getattr(request, "session_id", None)
        if session_id is None or isinstance(request, pb.ImportSessionRequest):
            part = "one session" if self._session_id else "some agents"
            raise _beyond(f"this call needs a token for the whole tenant, not for {part}")
        if self._session_id and (
            session_id != self._session_id or isinstance(request, pb.ForkSessionRequest)
        ):
            raise self._only_one()
        if not may_create(request):
            if self._agents is not None:
                await self._check_stored(host, tenant, session_id)
        elif await exists(host, tenant, session_id):
            await self._check_stored(host, tenant, session_id)
        elif self._session_id:
            raise self._only_one()
        else:
            self._check_agents(self._wanted(request))

    def check_state(self, state: State, command: pb.Command | None) -> None:
        """Asked again at each command, since a session's agent can change."""
        if not self._covers(state):
            raise _beyond("the session has passed to an agent that this token is not for")
        if command is None:
            return
        if command.update_agent.agent.name:
            self._check_agents([command.update_agent.agent.name])
        if state.workflow and command.WhichOneof("kind") in _PROMPTS:
            self._check_agents([state.agent.name])

    async def _check_stored(self, host: Host, tenant: str, session_id: str) -> None:
        if not self._covers((await reads.state_of(host, tenant, session_id))[1]):
            raise not_found(session_id)

    def _covers(self, state: State) -> bool:
        if self._agents is None:
            return True
        if state.workflow is None:
            return state.agent.name in self._successors
        return all(
            spec.name in self._agents for spec in state.flow.definition.participants.values()
        )

    def _wanted(self, request: Message) -> list[str]:
        """The agents of the session that a request would create."""
        if isinstance(request, pb.Attach | pb.RunTurnRequest | pb.CreateSessionRequest):
            return [request.agent.name or "default"]
        assert isinstance(request, pb.StartWorkflowRequest)
        if (workflow := self._config.workflows.get(request.name)) is None:
            return []
        return [workflow.participant(step.participant).agent for step in workflow.steps.values()]

    def _check_agents(self, names: Iterable[str]) -> None:
        for name in names:
            if self._agents is not None and name not in self._agents:
                raise _beyond(f"this token is not for the agent {quoted(name)}")

    def _only_one(self) -> Fault:
        return _beyond(f"this token is for the session {quoted(self._session_id)}, and makes none")


def _beyond(message: str) -> Fault:
    return Fault(Code.PERMISSION_DENIED, "TOKEN_RESTRICTED", message)
