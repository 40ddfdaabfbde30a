"""A live session's secrets: gives them to its work, and hides them in what comes back."""

import asyncio
import contextlib
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import Any, cast

from sojourn import v1 as pb
from sojourn.text import without_values
from sojourn_server.core import inputs
from sojourn_server.core.authority import Actor
from sojourn_server.core.calls import secrets, workers
from sojourn_server.core.calls.dispatch import RunTool
from sojourn_server.core.calls.guards import JudgeCall, JudgeMessage
from sojourn_server.core.delegation.exchange import Deliver
from sojourn_server.core.delegation.state import ChildPhase
from sojourn_server.core.effects import Effect
from sojourn_server.core.input import Input
from sojourn_server.core.machine import Round
from sojourn_server.core.state import State
from sojourn_server.core.turn.replies import ModelCall
from sojourn_server.core.units import copied
from sojourn_server.effects.scene import Deliverer
from sojourn_server.engine.parcels import Sealed, hide_in_result, sealed, without_secrets
from sojourn_server.errors import Code, Fault, invalid
from sojourn_server.store import SessionRef

LATE_STEER_SECONDS = 10.0
"""For so long after a turn, its secrets are kept for a steer that has just missed it."""
_MAX_SEARCHED_BYTES = 2 * 1024**3
_REFRESH_PAUSES = (0.1, 0.5, 2, 5, 10, 0)
_refreshing: set[asyncio.Task[None]] = set()  # The loop holds tasks only weakly.


class Vault:
    def __init__(self, deliver: Deliverer) -> None:
        self._deliver = deliver
        self._linger: asyncio.TimerHandle | None = None
        self.clear()

    @property
    def for_decisions(self) -> dict[int, Sealed]:
        """By turn, the secrets of its work, and those that a late steer may still take over."""
        return self._lingering | self.by_turn if self._lingering else self.by_turn

    def clear(self) -> None:
        self._drop_lingering()
        self._clear_work()

    def _drop_lingering(self) -> None:
        if self._linger:
            self._linger.cancel()
        self._lingering: dict[int, Sealed] = {}
        self._linger = None

    def _keep_for_late_steer(self, decided: Round) -> None:
        """A turn that was cancelled or has failed keeps nothing."""
        last = decided.state.last_started
        for event in decided.events:
            completed = event.turn_finished.result.status == pb.TURN_STATUS_COMPLETED
            if completed and last and event.turn == last[0] and event.turn in decided.secrets:
                self._drop_lingering()
                self._lingering = {event.turn: cast(Sealed, decided.secrets[event.turn])}
                later = asyncio.get_running_loop().call_later
                self._linger = later(LATE_STEER_SECONDS, self._drop_lingering)

    def _clear_work(self) -> None:
        self.by_turn: dict[int, Sealed] = {}
        self.relayed: dict[int, tuple[int, Sealed]] = {}
        self.in_use = False
        """Whether a child or a worker is at work with some, so that the session stays in memory."""
        # It is None while the session has no secrets.
        self._state: State | None = None
        # By wait, what its turn had when a worker was given the call.
        self._lent: dict[str, Sealed] = {}
        # By child, what it was last sent, and the waits for secrets that it showed then.
        self._sent: dict[str, tuple[Sealed, set[str]]] = {}
        self._refreshes: dict[str, asyncio.Task[None]] = {}

    @property
    def has_secrets(self) -> bool:
        return self._state is not None

    def submission(self, actor: Actor, command: pb.Command) -> Input[pb.Ack]:
        """The input for a client's command, with no value left in the command."""
        try:
            parcel = sealed(command.secrets)
        except Fault as fault:
            return inputs.Refuse(fault)
        command = without_secrets(command)
        if command.HasField("tool_result"):
            known = [*filter(None, (parcel, self._for_wait(command.tool_result.wait_id)))]
            if hidden := {spelling for each in known for spelling in each.spellings}:
                # A client chooses both the text and the secrets, so the search has a limit.
                if len(hidden) * command.ByteSize() > _MAX_SEARCHED_BYTES:
                    problem = "is too large to be searched for so many secrets: send less of it"
                    return inputs.Refuse(invalid("tool_result", problem))
                hide = partial(hide_in_result, command.tool_result, hidden)
                return inputs.Submit(actor, command, secrets=parcel, hide_secrets=hide)
        return inputs.Submit(actor, command, secrets=parcel)

    def delivery(self, request: pb.DeliverRequest) -> Input[Any]:
        """The input for a message from another session or from a worker."""
        if not request.HasField("worker"):
            return inputs.delivered(request, sealed(request.secrets))
        message = request.worker
        known = [self._lent.get(message.result.ticket or message.progress.ticket)]
        with contextlib.suppress(Fault):
            known.append(sealed(message.result.secrets))
        parcels = [parcel for parcel in known if parcel]
        if parcels or message.result.secrets:
            message, hidden = copied(message), {s for p in parcels for s in p.spellings}
            if message.HasField("result"):
                message.result.ClearField("secrets")
                hide_in_result(message.result, hidden)
            else:
                progress = message.progress.progress
                progress.message = without_values(progress.message, hidden)
        return workers.input_for(message, {name for parcel in parcels for name in parcel.names})

    def follow(self, ref: SessionRef, decided: Round) -> None:
        """Takes over what a round has decided, once that is on disk."""
        if not (decided.secrets or decided.relayed_secrets or self._state):
            return
        self._keep_for_late_steer(decided)
        state, at_work = decided.state, decided.state.turns_at_work
        kept = {turn: parcel for turn, parcel in decided.secrets.items() if turn in at_work}
        relayed = {n: each for n, each in decided.relayed_secrets.items() if each[0] in at_work}
        if not (kept or relayed):
            self._clear_work()
            return
        self.by_turn, self._state = cast(dict[int, Sealed], kept), state
        self.relayed = cast(dict[int, tuple[int, Sealed]], relayed)
        for item, answer in decided.answers:
            if isinstance(item, workers.TakeCalls) and isinstance(answer, list):
                self._lend(state, answer)
        self._lent = {name: each for name, each in self._lent.items() if name in state.waits}
        self._sent = {name: each for name, each in self._sent.items() if name in state.children}
        self._refreshes = {name: task for name, task in self._refreshes.items() if not task.done()}
        self.in_use = bool(self._lent)
        for child_id, child in state.children.items():
            if parcel := self._for_child(child_id):
                self.in_use |= child.phase is ChildPhase.WORKING
                self._refresh(ref, child_id, parcel, state)

    def equip(self, effect: Effect) -> Sequence[str]:
        """Gives an effect its turn's secrets, and returns what to hide in its outcome."""
        if self._state is None:
            return ()
        if isinstance(effect, Deliver):
            request = effect.request
            if parcel := self._for_child(request.session_id):
                self._note_sent(request.session_id, parcel, set())
                request.secrets.update(parcel.values)
            if relayed := self.relayed.get(request.number):
                request.secrets.update(relayed[1].values)
        elif isinstance(effect, RunTool | JudgeCall | JudgeMessage | ModelCall):
            context = effect.context
            if context and (parcel := self.by_turn.get(context.turn)):
                effect.context = replace(context, secrets=MappingProxyType(parcel.values))
                return parcel.spellings if isinstance(effect, RunTool) else ()
        return ()

    def _lend(self, state: State, calls: Collection[pb.WorkerCall]) -> None:
        for call in calls:
            wait, parcel = state.waits.get(call.ticket), self.by_turn.get(call.context.turn)
            if wait and parcel:
                self._lent[call.ticket] = parcel
                for name in parcel.names.intersection(wait.worker.secret_names):
                    call.context.secrets[name] = parcel.values[name]

    def _for_wait(self, wait_id: str) -> Sealed | None:
        if (state := self._state) is None:
            return None
        # The wait may have begun in a round that this has not yet followed.
        turn = secrets.turn_of_wait(state, wait_id) or state.origin_of("")
        return self.by_turn.get(turn)

    def _for_child(self, child_id: str) -> Sealed | None:
        assert self._state is not None
        return self.by_turn.get(secrets.turn_of_child(self._state, child_id))

    def _note_sent(self, child_id: str, parcel: Sealed, wait_ids: set[str]) -> None:
        self._sent[child_id] = parcel, wait_ids
        # Older values must not arrive after these.
        if earlier := self._refreshes.pop(child_id, None):
            earlier.cancel()

    def _refresh(self, ref: SessionRef, child_id: str, parcel: Sealed, state: State) -> None:
        """Sends a child its turn's secrets where they have changed, or where it has lost them."""
        if child_id in state.outboxes:
            # Its orders carry them, and a refresh could end the wait that one of those answers.
            return
        shown = state.children[child_id].waits.values()
        wanting = {wait.id for wait in shown if not parcel.names.isdisjoint(wait.secret.names)}
        last, answered = self._sent.get(child_id, (None, set()))
        if last is parcel and wanting <= answered:
            return
        self._note_sent(child_id, parcel, wanting)
        request = pb.DeliverRequest(
            tenant=ref.tenant, session_id=child_id, sender=ref.id, refresh=True
        )
        request.secrets.update(parcel.values)
        task = self._refreshes[child_id] = asyncio.create_task(_insist(self._deliver, request))
        _refreshing.add(task)
        task.add_done_callback(_refreshing.discard)


async def _insist(deliver: Deliverer, request: pb.DeliverRequest) -> None:
    """A refresh is in no journal. If it is lost, the child's wait still says what it lacks."""
    for pause in _REFRESH_PAUSES:
        try:
            await deliver(request)
            return
        except Fault as fault:
            if fault.code != Code.UNAVAILABLE:
                return
        await asyncio.sleep(pause)
