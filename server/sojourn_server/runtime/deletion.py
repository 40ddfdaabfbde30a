"""Erases a session, and all the sessions under it."""

from sojourn import v1 as pb
from sojourn_server.core.advance import advance
from sojourn_server.core.state import State
from sojourn_server.errors import Code, Fault, moved
from sojourn_server.runtime.faults import not_found
from sojourn_server.runtime.host import Host
from sojourn_server.runtime.jobs import Job
from sojourn_server.runtime.loading import load_state
from sojourn_server.runtime.session import LiveSession
from sojourn_server.runtime.watch import pinned
from sojourn_server.store import StoreError


async def delete(
    host: Host, tenant: str, session_id: str, *, by_parent: bool = False, at_seq: int = 0
) -> None:
    """Erases a session after all that is under it, so that a crash leaves no orphan.

    With `at_seq`, only if that is still its newest event.
    """
    directory = host.store.directory
    session = host.session(tenant, session_id)
    with pinned(session):
        readable = await _woken_for_deletion(session, by_parent=by_parent)
        async with host.exclusive(tenant, session_id):
            stored = await host.find(tenant, session_id)
            if at_seq and stored.last_seq != at_seq:
                raise Fault(Code.ABORTED, "SESSION_CHANGED", "the session has changed")
            session.forget()
            await session.steps.cleaned_up()
            try:
                state = await load_state(host.store.journal, stored) if readable else State()
                for child_id in {*state.children, *await directory.children(tenant, session_id)}:
                    await _delete_child(host, tenant, child_id)
                if session.retired:
                    raise moved()
                await directory.erase(stored.ref)
            except Fault:
                session.post(Job(advance))  # it lives on, so its work must too
                raise
            session.deleted = True
            session.dismiss(not_found(session_id, deleted=True))
    try:
        await directory.sweep(stored.ref.key, scrub=not by_parent)
    except StoreError:
        host.upkeep.sweep_later([stored.ref.key])
        raise


async def _woken_for_deletion(session: LiveSession, *, by_parent: bool) -> bool:
    """False for a damaged journal, which can be deleted all the same."""
    try:
        await session.ask(lambda draft: None if by_parent else _check_released(draft.state))
    except Fault as fault:
        if fault.code != Code.INTERNAL:
            raise
        return False
    return True


def _check_released(state: State) -> None:
    link = state.link
    if link and (
        link.report_step
        or not link.reported.HasField("result")
        or link.reported.order != link.order
    ):
        message = f"it is at work for {link.parent.ancestors[-1]!r}: cancel it, or delete that"
        raise Fault(Code.FAILED_PRECONDITION, "SESSION_BUSY", message)


async def _delete_child(host: Host, tenant: str, child_id: str) -> None:
    try:
        await host.services.deliver(
            pb.DeliverRequest(tenant=tenant, session_id=child_id, delete=True)
        )
    except Fault as fault:
        if fault.code != Code.NOT_FOUND:
            raise
