"""What an end user may ask for, and which sessions are theirs."""

import contextlib

from google.protobuf.message import Message

from sojourn import v1 as pb
from sojourn_server.access import reach
from sojourn_server.config import Config
from sojourn_server.core.authority import Actor, beyond_token
from sojourn_server.core.checks import check_name
from sojourn_server.core.state import State
from sojourn_server.errors import already_exists, not_found
from sojourn_server.store import Damaged, Store, Stored
from sojourn_server.text import quoted

_PAGE = "page_size page_token"
_PAGED = f"session_id {_PAGE}"
_FILTERS = "owner agent status with_loops workflows start_time end_time failure feedback"
# A field that is added to a request is refused until it is listed here.
_SETTABLE = {
    "Attach": "session_id agent owner annotations for_message after_seq",
    "GetSessionRequest": "session_id expected",
    "WatchSessionRequest": "session_id after_seq",
    "SubmitRequest": "session_id command",
    "RunTurnRequest": "session_id agent owner annotations input options command_id secrets",
    "CreateSessionRequest": "session_id agent owner annotations for_message",
    "ForkSessionRequest": "session_id seq new_session_id",
    "ListSessionsRequest": f"{_PAGE} {_FILTERS} order full",
    "SearchSessionsRequest": f"{_PAGE} {_FILTERS} query role",
    "ListEventsRequest": "session_id after_seq page_size",
    "ReadBlobRequest": "session_id blob_id",
    "SearchSessionRequest": f"{_PAGED} query",
    "ListTurnsRequest": _PAGED,
    "ListAnchorsRequest": _PAGED,
    "ListLoopsRequest": _PAGED,
}
_OF_MANY = pb.ListSessionsRequest | pb.SearchSessionsRequest
_WHOLE_SESSIONS = _OF_MANY | pb.ForkSessionRequest | pb.DeleteSessionRequest


def confine(actor: Actor, request: Message) -> None:
    """Refuses what is not an end user's to set, and makes them the owner of what they create."""
    if actor.session_id and (
        isinstance(request, _WHOLE_SESSIONS)
        or getattr(request, "session_id", None) != actor.session_id
    ):
        raise beyond_token(_only_one(actor))
    settable = _SETTABLE.get(request.DESCRIPTOR.name, "session_id").split()
    for field, _ in request.ListFields():
        if field.name not in settable:
            actor.require(f"setting {field.name}", "configure")
    if "owner" in settable and actor.owner:
        if getattr(request, "owner") not in ("", actor.owner):  # noqa: B009
            raise beyond_token("an end user cannot name another owner")
        if reach.may_create(request) or isinstance(request, _OF_MANY):
            setattr(request, "owner", actor.owner)  # noqa: B010


async def check_reach(config: Config, store: Store, actor: Actor, request: Message) -> None:
    """Another's session gets the same answer as one that was deleted, whatever is asked of it."""
    if isinstance(request, _OF_MANY):
        return
    session_id: str = getattr(request, "session_id", "")
    check_name("session_id", session_id, required=not reach.may_create(request))
    stored, deleted = await store.directory.find(actor.tenant, session_id)
    if stored is None and not deleted and reach.may_create(request):
        _check_new(config, actor, request)
    elif stored is None or not await _is_theirs(store, actor, stored):
        is_creation = isinstance(request, pb.CreateSessionRequest)
        raise already_exists(session_id) if is_creation else not_found(session_id)
    elif isinstance(request, pb.ForkSessionRequest):
        _check_fork(actor, await store.journal.state(stored))


def _check_fork(actor: Actor, original: State) -> None:
    # A fork is not paused, so it would be a way around the pause.
    if original.pause is not None and not original.pause.by_user:
        actor.require("forking a session that an operator has paused", "chat", "configure")
    # From before the workflow opened, it would be a chat with an agent that nobody gave them.
    if original.workflow:
        actor.require("forking a workflow's instance", "chat", "configure")


def _check_new(config: Config, actor: Actor, request: Message) -> None:
    if actor.session_id:
        raise beyond_token(_only_one(actor))
    assert isinstance(request, pb.Attach | pb.RunTurnRequest | pb.CreateSessionRequest)
    actor.check_agents([name := request.agent.name or "default"])
    offered = config.jwt.user_agents if config.jwt else None
    if offered is not None and name not in offered:
        raise beyond_token(f"this token is not for the agent {quoted(name)}")


async def _is_theirs(store: Store, actor: Actor, stored: Stored) -> bool:
    """The first event also tells a child's fork, which holds what its parent told it."""
    with contextlib.suppress(Damaged):
        for first in await store.journal.at(stored.ref.key, [1]):
            created = first.session_created
            owner = created.owner or await store.directory.owner(stored.ref)
            if not actor.is_shut_out(owner, is_child=created.HasField("parent")):
                return actor.agents is None or actor.reaches(await store.journal.state(stored))
    return False


def _only_one(actor: Actor) -> str:
    return f"this token is only for talking in the session {quoted(actor.session_id)}"
