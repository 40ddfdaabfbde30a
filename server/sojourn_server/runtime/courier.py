"""Carries messages between sessions: orders, reports, and answers to a child's waits."""

import asyncio
import contextlib

from sojourn import v1 as pb
from sojourn_server.core import delegation, lifecycle
from sojourn_server.core.draft import Draft
from sojourn_server.core.state import State
from sojourn_server.core.waits import not_pending
from sojourn_server.errors import Code, Fault
from sojourn_server.runtime.actor import Actor
from sojourn_server.runtime.deletion import delete
from sojourn_server.runtime.faults import not_found
from sojourn_server.runtime.host import Host
from sojourn_server.runtime.session import LiveSession
from sojourn_server.runtime.watch import Until

_ANSWERS = ("review", "claim_tool", "tool_result", "retry_tool")
_ECHO_TIMEOUT = 5


async def deliver(host: Host, request: pb.DeliverRequest) -> pb.Ack:
    """Hands a message to a session that this server holds, or can take."""
    session = host.session(request.tenant, request.session_id, internal=True)
    match request.WhichOneof("kind"):
        case "order":
            order, sender = request.order, request.sender
            await session.ask(
                lambda draft: delegation.take_order(draft, sender, order), creates=True
            )
        case "report":
            await session.ask(lambda draft: delegation.take_report(draft, request.report))
        case "answer":
            return await session.ask(lambda d: _answer(d, session, request), command=request.answer)
        case "tick":
            await session.ask(lifecycle.tick)
        case "delete":
            await delete(host, request.tenant, request.session_id, by_parent=True)
    return pb.Ack()


def _answer(draft: Draft, session: LiveSession, request: pb.DeliverRequest) -> pb.Ack:
    if draft.state.link is None or request.sender not in draft.state.link.parent.ancestors:
        raise not_found(request.session_id)
    if request.repeat_only and not session.receipts.is_repeat(request.answer):
        raise not_found(request.session_id)
    return session.decide_command(
        draft, request.answer, Actor(request.tenant, request.actor, barred_wait=request.barred_wait)
    )


def child_wait_id(command: pb.Command) -> str | None:
    """The id of the wait that a command answers, where that wait is a descendant's."""
    if (kind := command.WhichOneof("kind")) not in _ANSWERS:
        return None
    wait_id: str = getattr(command, kind).wait_id
    return wait_id if "/" in wait_id else None


async def answer_child(
    session: LiveSession, actor: Actor, command: pb.Command, wait_id: str
) -> pb.Ack:
    """The child decides, since only it knows who answered first."""
    *_, child_id, own_id = wait_id.split("/")
    request = pb.DeliverRequest(
        tenant=session.ref.tenant,
        session_id=child_id,
        sender=session.ref.id,
        actor=actor.name,
        barred_wait=actor.barred_wait,
        answer=command,
    )
    getattr(request.answer, command.WhichOneof("kind") or "").wait_id = own_id

    def shown(state: State) -> pb.Wait | None:
        return next((wait for wait in state.all_waits if wait.id == wait_id), None)

    def look(draft: Draft) -> pb.Wait | None:
        actor.permit(draft.state, None)
        return shown(draft.state)

    def is_news(state: State) -> bool:
        wait = shown(state)
        return wait is None or (command.HasField("claim_tool") and wait.client_tool.claimed)

    with Until(session, lambda _, state: is_news(state) or None) as echo:
        before = await session.ask(look)
        request.repeat_only = before is None  # or an approval could overtake a cancel
        try:
            ack = await session.services.deliver(request)
        except Fault as fault:
            no_such_child = fault.code in (Code.NOT_FOUND, Code.INVALID_ARGUMENT)
            raise not_pending(wait_id) if no_such_child else fault from None
        if not ack.HasField("failure"):
            # So that a client which reads the parent next does not find the wait still there.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_ECHO_TIMEOUT):
                    await echo.wait()
    ack.turn = ack.seq = 0
    return ack
