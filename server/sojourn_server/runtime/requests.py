"""What clients do to live sessions: create, attach, submit, run a turn."""

import functools
from collections.abc import Mapping

from sojourn import v1 as pb
from sojourn_server.core import checks, commands, lifecycle, views
from sojourn_server.core.draft import Draft, digest
from sojourn_server.core.state import State
from sojourn_server.errors import Code, Fault, invalid, shutting_down
from sojourn_server.runtime import courier
from sojourn_server.runtime.actor import Actor
from sojourn_server.runtime.faults import already_exists, no_blob
from sojourn_server.runtime.feed import Feed
from sojourn_server.runtime.host import Host
from sojourn_server.runtime.jobs import Job
from sojourn_server.runtime.reads import turns_between
from sojourn_server.runtime.session import LiveSession
from sojourn_server.runtime.watch import Until


def _create(draft: Draft, agent: pb.AgentSpec, metadata: Mapping[str, str]) -> None:
    if not draft.state.last_seq:
        lifecycle.create(draft, agent, metadata, _origin(agent, metadata))


def _origin(agent: pb.AgentSpec, metadata: Mapping[str, str]) -> bytes:
    request = pb.CreateSessionRequest(agent=agent, metadata=metadata)
    request.agent.name = agent.name or "default"
    return digest(request)


def _view(session: LiveSession, state: State) -> pb.Session:
    return views.session_view(session.ref.id, state, hibernated=False)


async def create(host: Host, actor: Actor, request: pb.CreateSessionRequest) -> pb.Session:
    session = host.session_or_new(actor.tenant, request.session_id)

    def decide(draft: Draft) -> pb.Session:
        if draft.state.last_seq and draft.state.origin != _origin(request.agent, request.metadata):
            raise already_exists(session.ref.id)
        _create(draft, request.agent, request.metadata)
        return _view(session, draft.state)

    try:
        return await session.ask(decide, creates=True)
    except Fault as fault:
        raise (
            already_exists(session.ref.id) if fault.reason == "SESSION_DELETED" else fault
        ) from None


def _open(
    host: Host, actor: Actor, request: pb.Attach | pb.RunTurnRequest
) -> tuple[LiveSession, bool]:
    """The session that a request names, and whether the request may create it."""
    may_create = request.HasField("agent") or not request.session_id
    return host.session_or_new(actor.tenant, request.session_id), may_create


def attach(host: Host, actor: Actor, request: pb.Attach) -> Feed:
    """The caller must release the feed. Commands can follow at once, and share the commit."""
    session, may_create = _open(host, actor, request)
    feed = Feed(session)

    def decide(draft: Draft) -> pb.Session:
        checks.check_cursor("after_seq", request.after_seq, draft.state.last_seq or 1)
        if draft.state.last_seq:
            actor.permit(draft.state, None)
        _create(draft, request.agent, request.metadata)
        feed.admitted = True
        return _view(session, draft.state)

    def begin(view: pb.Session) -> None:
        feed.begin(view, request.after_seq if request.HasField("after_seq") else view.last_seq)

    session.post(Job(decide, begin, feed.refuse, creates=may_create))
    return feed


async def post_command(
    feed: Feed, actor: Actor, command: pb.Command, refusal: Fault | None
) -> None:
    """Posts a stream's command. Even a refusal waits its turn, so that acks keep their order."""
    session = feed.session
    if not refusal and (wait_id := courier.child_wait_id(command)):
        try:
            await feed.attached()
            feed.acknowledge(await courier.answer_child(session, actor, command, wait_id))
            return
        except Fault as fault:
            refusal = fault

    def decide(draft: Draft) -> pb.Ack:
        if refusal or draft.policy.draining:
            raise refusal or shutting_down()
        if not feed.admitted:
            raise Fault(Code.FAILED_PRECONDITION, "NOT_ATTACHED", "the attach was refused")
        return session.decide_command(draft, command, actor)

    def failed(fault: Fault) -> None:
        feed.acknowledge(commands.refused(command, fault))

    session.post(Job(decide, feed.acknowledge, failed, command))


async def submit(host: Host, actor: Actor, request: pb.SubmitRequest) -> pb.Ack:
    session, command = host.session(actor.tenant, request.session_id), request.command
    if wait_id := courier.child_wait_id(command):
        ack = await courier.answer_child(session, actor, command, wait_id)
    else:
        decide = functools.partial(session.decide_command, command=command, actor=actor)
        ack = await session.ask(decide, command=command)
    if ack.HasField("failure"):
        raise Fault.of(ack.failure)
    if command.HasField("cancel"):
        await session.steps.cleaned_up()
    return ack


async def run_turn(host: Host, actor: Actor, request: pb.RunTurnRequest) -> pb.RunTurnResponse:
    if request.command_id and not request.session_id:
        raise invalid("command_id", "needs a session_id, or a repeat would make another session")
    options = request.options if request.HasField("options") else None
    send = pb.SendCommand(input=request.input, options=options)
    command = pb.Command(id=request.command_id, send=send)
    # Before anything is created, so that a refusal leaves no session behind.
    checks.check_input("input", request.input)
    checks.check_name("command_id", request.command_id, required=False)
    session, may_create = _open(host, actor, request)
    number, seen = 0, dict[str | None, pb.Event]()

    def decide(draft: Draft) -> pb.Ack:
        nonlocal number
        if not draft.state.last_seq:
            agent_name = request.agent.name or "default"
            checks.check_options("options", request.options, draft.policy, agent_name)
            for attachment in request.input.attachments:
                if attachment.blob_id:
                    raise no_blob(attachment.blob_id)
            actor.permit(draft.state, command)
        _create(draft, request.agent, request.metadata)
        ack = session.decide_command(draft, command, actor)
        number = ack.turn
        return ack

    def answerable(events: list[pb.Event], state: State) -> pb.Session | None:
        seen.update((event.WhichOneof("kind"), event) for event in events if event.turn == number)
        pending = any(turn.number == number for turn in state.open_turns)
        working = pending and state.status == pb.SESSION_STATUS_RUNNING
        return None if working or not number else _view(session, state)

    with Until(session, answerable) as ended:
        ack = await session.ask(decide, command=command, creates=may_create)
        if ack.HasField("failure"):
            raise Fault.of(ack.failure)
        view = await ended.wait()
    pending = number == view.active_turn or number in view.queued_turns
    # A commit that reported failure may have landed unseen.
    if ack.duplicate or not (pending or "turn_finished" in seen):
        key, journal = session.ref.key, host.store.journal
        (turn,) = await turns_between(journal, key, number - 1, 1, view.active_turn)
    else:
        turn = views.turn_view(seen["turn_queued"], seen.get("turn_finished"), view.active_turn)
    return pb.RunTurnResponse(turn=turn, session=view)
