"""Gives a session that is nobody's to an end user. An owner never changes."""

from sojourn import v1 as pb
from sojourn_server.core import checks
from sojourn_server.core.commands import Starts, command
from sojourn_server.core.draft import Draft
from sojourn_server.core.fold import transition
from sojourn_server.core.state import State
from sojourn_server.errors import Code, Fault
from sojourn_server.text import quoted


def check_may_have(state: State, owner: str) -> None:
    checks.check_name("owner", owner)
    if owner == state.owner:
        return
    if state.owner:
        why = "it is another user's, and neither it nor a fork of it can change hands"
    elif state.link is not None:
        why = f"it is a child, so give its parent {quoted(state.parent_id or '')} instead"
    else:
        return
    message = f"the session cannot be given to {quoted(owner)}: {why}"
    raise Fault(Code.FAILED_PRECONDITION, "SESSION_MISMATCH", message)


def give(draft: Draft, owner: str) -> None:
    if owner and not draft.state.owner:
        draft.emit(pb.OwnerSet(owner=owner), turn=0)


@command("configure", starts=Starts.NOTHING)
def set_owner(draft: Draft, body: pb.SetOwnerCommand) -> None:
    """It works on a full store too, since it may be the way to an erasure."""
    check_may_have(draft.state, body.owner)
    give(draft, body.owner)


@transition
def owner_set(state: State, event: pb.Event, body: pb.OwnerSet) -> None:
    assert not state.owner, "a second owner"
    state.owner = body.owner
