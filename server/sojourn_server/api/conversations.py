"""What clients do to live sessions: follow them, and send them commands."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from sojourn import v1 as pb
from sojourn_server.access.quotas import Quotas
from sojourn_server.access.reach import may_create
from sojourn_server.api.reads import turns_between
from sojourn_server.clock import after_copying
from sojourn_server.core import checks, commands, inputs, views
from sojourn_server.core.authority import Actor
from sojourn_server.core.input import Input
from sojourn_server.core.state import State
from sojourn_server.engine.feed import Feed
from sojourn_server.engine.host import Host
from sojourn_server.engine.parcels import sealed
from sojourn_server.engine.vault import Vault
from sojourn_server.engine.watch import Until
from sojourn_server.errors import Code, Fault, invalid
from sojourn_server.memory import COPIES, REQUEST, SMALL, Budget
from sojourn_server.store import Store

# Beyond this many commands without an ack, the client's next is left unread.
_UNANSWERED = 256


class Conversations:
    def __init__(self, host: Host, store: Store, quotas: Quotas, budget: Budget) -> None:
        self._budget = budget
        self._host = host
        self._store = store
        self._quotas = quotas

    async def delete_session(
        self, actor: Actor, request: pb.DeleteSessionRequest
    ) -> pb.DeleteSessionResponse:
        # A client that hangs up must not leave a session half erased.
        await asyncio.shield(self._host.eraser.delete(actor.tenant, request.session_id, by=actor))
        return pb.DeleteSessionResponse()

    async def submit(self, actor: Actor, request: pb.SubmitRequest) -> pb.SubmitResponse:
        session = self._host.session(actor.tenant, request.session_id)
        ack = await session.ask(session.vault.submission(actor, request.command))
        if request.command.HasField("cancel"):
            await session.effects.cleaned_up()
        return pb.SubmitResponse(ack=ack)

    async def run_turn(self, actor: Actor, request: pb.RunTurnRequest) -> pb.RunTurnResponse:
        if request.command_id and not request.session_id:
            raise invalid("command_id", "needs a session_id, or a repeat would make a new session")
        secrets = sealed(request.secrets)
        submit = inputs.Submit(actor, _send(request), _create(request), secrets=secrets)
        if (held := REQUEST.get()).claim.size > SMALL:
            await after_copying(held.claim.size // COPIES)
        session = self._host.session_or_new(actor.tenant, request.session_id)
        ack, seen = pb.Ack(), dict[str | None, pb.Event]()

        def answered(answer: pb.Ack | Fault) -> None:
            if isinstance(answer, Fault):
                ended.close(answer)
            else:
                ack.CopyFrom(answer)
                held.release()

        def answerable(events: list[views.Published], state: State) -> pb.Session | Fault | None:
            # A large event is read again at the end, and not kept for the length of its turn.
            seen.update(
                (e.WhichOneof("kind"), e)
                for e, sent, size, _ in events
                if e.turn == ack.turn and size <= SMALL and not sent.whole_blob_id
            )
            if ack.turn and (fault := actor.has_lost(state)):
                return fault
            is_open = any(turn.number == ack.turn for turn in state.open_turns)
            if not ack.turn or (is_open and state.status == pb.SESSION_STATUS_RUNNING):
                return None
            return views.session_view(session.ref.id, state, hibernated=False)

        with Until[pb.Session](session, answerable) as ended:
            session.post(submit, answered)
            del request, secrets, submit
            view = await ended.wait()
        is_open = ack.turn == view.active_turn or ack.turn in view.queued_turns
        # The turn's end goes unseen if it was in a commit that reported failure and yet landed.
        if "turn_queued" not in seen or ack.duplicate or not (is_open or "turn_finished" in seen):
            journal, key = self._store.journal, session.ref.key
            (turn,) = await turns_between(actor, journal, key, ack.turn - 1, 1, view.active_turn)
        else:
            ends = seen["turn_queued"], seen.get("turn_finished"), view.active_turn
            turn = views.turn_view(*ends)
        return pb.RunTurnResponse(turn=turn, session=view)

    async def converse(
        self, actor: Actor, first: pb.ConverseRequest, rest: AsyncIterator[pb.ConverseRequest]
    ) -> AsyncIterator[pb.ConverseResponse]:
        if not first.HasField("attach"):
            message = "the first request of a stream must be an attach"
            raise Fault(Code.FAILED_PRECONDITION, "NOT_ATTACHED", message)
        with self._attach(actor, first.attach) as feed, contextlib.ExitStack() as stack:
            # Commands may share the attach's commit, unless it could be refused while they are not.
            if _may_be_refused(first.attach) or self._store.leases.shared:
                await feed.attached()
            reading = feed.session.on_share(self._read_commands, actor, feed, rest)
            stack.callback(asyncio.create_task(reading).cancel)
            del first
            await feed.attached()
            REQUEST.get().release()
            while responses := await feed.next():
                while responses:
                    yield responses.pop(0)

    async def watch_session(
        self, actor: Actor, request: pb.WatchSessionRequest
    ) -> AsyncIterator[pb.ConverseResponse]:
        """A ConverseResponse has the fields of a WatchSessionResponse, and so can stand for one."""
        checks.check_name("session_id", request.session_id)
        after_seq = request.after_seq if request.HasField("after_seq") else None
        attach = pb.Attach(session_id=request.session_id, after_seq=after_seq)
        with self._attach(actor, attach) as feed:
            while responses := await feed.next():
                while responses:
                    yield responses.pop(0)

    def _attach(self, actor: Actor, request: pb.Attach) -> Feed:
        session = self._host.session_or_new(actor.tenant, request.session_id)
        after_seq = request.after_seq if request.HasField("after_seq") else None
        feed = Feed(session, actor, self._store.journal, self._budget.responses, after_seq)
        session.post(inputs.Attach(actor, request.after_seq, _create(request)), feed.begin)
        return feed

    async def _read_commands(
        self, actor: Actor, feed: Feed, requests: AsyncIterator[pb.ConverseRequest]
    ) -> None:
        try:
            async for request in requests:
                if feed.fault:
                    return
                # The ack of a relayed answer comes late, and no later one may overtake it.
                most = 1 if commands.is_relayed(request.command) else _UNANSWERED
                stored = self._post(actor, feed, request)
                # A stream that falls silent must not keep its last request.
                del request
                if stored:
                    await stored.wait()
                while feed.unanswered >= most:
                    await feed.acks_taken()
        except Fault as fault:
            feed.close(fault)
        else:
            feed.half_close()

    def _post(self, actor: Actor, feed: Feed, request: pb.ConverseRequest) -> asyncio.Event | None:
        """Gives an event to wait for, if the command must be answered before another is read."""
        command_id, claim = request.command.id, self._budget.requests.claim(actor.tenant)
        size, stored = request.ByteSize(), None
        if size <= SMALL and self._budget.requests.fits(actor.tenant, size):
            claim.set(size)
        else:
            # The transport's claim covers it until then.
            stored = asyncio.Event()

        def answered(answer: pb.Ack | Fault) -> None:
            claim.set(0)
            feed.acknowledge(command_id, answer)
            if stored:
                stored.set()

        feed.unanswered += 1
        feed.session.post(self._input(actor, request, feed.session.vault), answered)
        return stored

    def _input(self, actor: Actor, request: pb.ConverseRequest, vault: Vault) -> Input[pb.Ack]:
        if request.HasField("attach"):
            message = "a stream attaches once: open another for another session"
            return inputs.Refuse(Fault(Code.FAILED_PRECONDITION, "ALREADY_ATTACHED", message))
        try:
            self._quotas.take_request(actor)
        except Fault as fault:
            return inputs.Refuse(fault)
        return vault.submission(actor, request.command)


def _send(request: pb.RunTurnRequest) -> pb.Command:
    """It copies the message once, where constructors would encode and parse it twice."""
    (command := pb.Command(id=request.command_id)).send.input.SetInParent()
    command.send.input.CopyFrom(request.input)
    if request.HasField("options"):
        command.send.options.SetInParent()
        command.send.options.CopyFrom(request.options)
    return command


def _create(request: pb.Attach | pb.RunTurnRequest) -> inputs.Create | None:
    agent, metadata, owner = request.agent, request.metadata, request.owner
    if not ((creates := may_create(request)) or metadata or owner):
        return None
    wanted = pb.CreateSessionRequest(agent=agent, metadata=metadata, owner=owner)
    wanted.annotations.MergeFrom(request.annotations)
    wanted.for_message = isinstance(request, pb.Attach) and request.for_message
    return inputs.Create(wanted, creates)


def _may_be_refused(attach: pb.Attach) -> bool:
    described = attach.agent.name or attach.metadata or attach.owner
    return bool(attach.after_seq or (attach.session_id and described))
