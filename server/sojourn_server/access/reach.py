"""Tokens that reach only part of their tenant: some agents' sessions."""

from google.protobuf.message import Message

from sojourn import v1 as pb
from sojourn_server.config import Config
from sojourn_server.config.tenancy import for_tenant
from sojourn_server.core.authority import Actor, beyond_token
from sojourn_server.core.checks import check_name
from sojourn_server.errors import not_found
from sojourn_server.store import Store


def may_create(request: Message) -> bool:
    """Whether the request makes the session that it names, should that not exist."""
    if isinstance(request, pb.Attach | pb.RunTurnRequest):
        return request.HasField("agent") or not request.session_id
    return isinstance(request, pb.CreateSessionRequest | pb.StartWorkflowRequest)


async def exists(store: Store, tenant: str, session_id: str) -> bool:
    """An id is never used again, so a request that finds its session cannot go on to make it."""
    check_name("session_id", session_id, required=False)
    return bool(session_id and (await store.directory.find(tenant, session_id))[0])


def successors(config: Config, agents: frozenset[str]) -> frozenset[str]:
    """These agents, and all that they can hand a session to."""
    reached = agents.union(*(config.agents[name].handoffs for name in agents & {*config.agents}))
    return agents if reached == agents else successors(config, reached)


async def check_reach(config: Config, store: Store, actor: Actor, request: Message) -> None:
    if isinstance(
        request, pb.ListSessionsRequest | pb.SearchSessionsRequest | pb.WatchSessionsRequest
    ):
        # These leave out whatever the actor does not reach.
        return
    session_id: str | None = getattr(request, "session_id", None)
    if session_id is None or isinstance(request, pb.ImportSessionRequest):
        raise beyond_token("this call needs a token for the whole tenant, not for some agents")
    if may_create(request) and not await exists(store, actor.tenant, session_id):
        actor.check_agents(_agents_of_new(for_tenant(config, actor.tenant), request))
    elif actor.agents is not None:
        _, state = await store.read(actor.tenant, session_id)
        if not actor.reaches(state):
            raise not_found(session_id)


def _agents_of_new(config: Config, request: Message) -> list[str]:
    """The agents of the session that a request would create."""
    if isinstance(request, pb.Attach | pb.RunTurnRequest | pb.CreateSessionRequest):
        return [request.agent.name or "default"]
    assert isinstance(request, pb.StartWorkflowRequest)
    if (workflow := config.workflows.get(request.name)) is None:
        return []
    if not workflow.agents:
        raise beyond_token("a workflow with no participants needs a token for the whole tenant")
    return list(workflow.agents.values())
