"""Which secrets an end user may give: those of their own turns that nobody else has given.

The names that others gave are in the journal, since the server forgets their values.
"""

from collections.abc import Iterable

from sojourn import v1 as pb
from sojourn_server.core.draft import Draft
from sojourn_server.core.fold import transition
from sojourn_server.core.state import State


def may_give(state: State, turn: int, names: Iterable[str]) -> bool:
    return turn in state.user_turns and {*names}.isdisjoint(state.user_turns[turn])


def reserve(draft: Draft, turn: int, names: Iterable[str]) -> None:
    known = draft.state.user_turns.get(turn)
    if known is not None and (new := sorted({*names}.difference(known))):
        draft.emit(pb.SecretsReserved(turn=turn, names=new), turn=0)


def note_turn(state: State, number: int, queued: pb.TurnQueued) -> None:
    """A retry, and the outcome of a background call, carry on the turn that they come from."""
    source = queued.retry_of
    if queued.call_id and state.ended_call and (origin := state.ended_call[0].origin):
        source = origin.turn
    if queued.by_user or source in state.user_turns:
        reserved = list(state.user_turns.get(source, ()))
        wanted = state.turns_at_work
        wanted.update(state.last_started[:1] if state.last_started else ())
        wanted.update([state.retryable.number] if state.retryable else ())
        state.user_turns = {n: names for n, names in state.user_turns.items() if n in wanted}
        state.user_turns[number] = reserved


@transition
def secrets_reserved(state: State, event: pb.Event, body: pb.SecretsReserved) -> None:
    state.user_turns[body.turn] = sorted({*state.user_turns[body.turn], *body.names})
