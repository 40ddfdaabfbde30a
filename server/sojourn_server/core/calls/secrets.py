"""Decides which turn secrets belong to, and holds up the calls that lack one.

The core handles sealed parcels, of which it can read only the names. They are no part of the
state: each round is told which turns have one, and says which have one afterwards.
"""

import contextlib
from collections.abc import Iterable

from sojourn import v1 as pb
from sojourn_server.core import commands, waits
from sojourn_server.core.authority import Actor
from sojourn_server.core.calls import fold, results, user_secrets
from sojourn_server.core.calls.state import OpenCall, call_of
from sojourn_server.core.commands import Starts, command
from sojourn_server.core.delegation.relay import Relay
from sojourn_server.core.draft import Draft
from sojourn_server.core.facts import Parcel
from sojourn_server.core.policy import ToolRule
from sojourn_server.core.state import State
from sojourn_server.core.waits import WAITS, WaitKind
from sojourn_server.errors import Fault, invalid


def turn_of_child(state: State, child_id: str) -> int:
    """The turn whose secrets a child uses. It is 0 once the child has ended or has been told to."""
    child = state.children.get(child_id)
    return state.origin_of(child.call_id) if child and not child.cancelled else 0


def turn_of_wait(state: State, wait_id: str) -> int:
    """The same for a wait. It is 0 where the wait has ended, unless it was a background call's."""
    if "/" in wait_id:
        return turn_of_child(state, wait_id.partition("/")[0])
    if wait := state.waits.get(wait_id):
        return state.origin_of(call_of(wait).id)
    origins = (call.origin for call in state.background.values())
    return next((origin.turn for origin in origins if origin and wait_id in origin.waits), 0)


def decide(draft: Draft, actor: Actor, sent: pb.Command, parcel: Parcel | None) -> pb.Ack | Relay:
    """Decides a command, and gives its secrets to the turn that it is about, also on a repeat."""
    state, name = draft.state, sent.WhichOneof("kind") or ""
    wait_id = getattr(getattr(sent, name, None), "wait_id", "")
    turn = turn_of_wait(state, wait_id) if wait_id else 0
    wanted = wait.secret.names if (wait := state.shown_wait(wait_id)) else ()
    answer = commands.decide(draft, actor, sent)
    if isinstance(answer, pb.Ack) and name == "retry" and not (answer.turn or answer.duplicate):
        # A retry during an outage's try writes nothing to its turn, so its ack names none.
        turn = state.turn.number
    turn, names = getattr(answer, "turn", 0) or turn, parcel.names if parcel else ()
    if not actor.is_end_user:
        user_secrets.reserve(draft, turn, names)
    elif turn not in state.turns_at_work:
        turn = 0
    elif not user_secrets.may_give(state, turn, names):
        actor.require("giving secrets to another's turn, or in place of another's", "chat")
    replaces = sent.rewind.HasField("input") or sent.rewind.regenerate
    if not (wait_id or replaces) and name not in ("send", "steer", "retry", "retry_workflow"):
        where = "send, steer, retry, an edit, a regeneration or the answer to a wait"
        raise invalid("secrets", f"go only with {where}")
    if wanted and not (parcel and parcel.names.intersection(wanted)):
        raise invalid("secrets", f"has none of those that are waited for: {_listed(wanted)}")
    _keep_for(draft, turn, parcel, answer)
    return answer


def take_from_parent(
    draft: Draft, parent_id: str, parcel: Parcel | None, answer: object = None
) -> None:
    """A parent's secrets are only for the turn that works for it."""
    if parcel and draft.state.link and draft.state.parent_id == parent_id:
        if reserved := draft.state.user_turns.get(draft.state.link.turn):
            # These were given to the child itself, and the parent's may be an end user's.
            parcel = parcel.without(reserved)
        _keep_for(draft, draft.state.link.turn, parcel, answer)


def _keep_for(draft: Draft, turn: int, parcel: Parcel | None, answer: object) -> None:
    """An answer that is refused leaves no secrets, so those of a relay wait for its verdict."""
    if parcel and isinstance(answer, Relay):
        if earlier := draft.secrets.get(turn):
            earlier.updated(parcel)  # This refuses too many, while the client can still be told.
        draft.relayed_secrets[answer.order] = turn, parcel
    elif not isinstance(answer, Fault) and not getattr(answer, "failure", pb.Failure()).code:
        keep(draft, turn, parcel)


def relay_ended(draft: Draft, order: int, verdict: pb.Ack) -> None:
    if (relayed := draft.relayed_secrets.pop(order, None)) and not verdict.HasField("failure"):
        # If the turn has filled up since, it goes on with those that it has.
        with contextlib.suppress(Fault):
            keep(draft, *relayed)


def keep(draft: Draft, turn: int, parcel: Parcel | None) -> None:
    """Adds to a turn's secrets, and ends the waits that then have all that they name."""
    if parcel is None or not turn:
        return
    if earlier := draft.secrets.get(turn):
        parcel = earlier.updated(parcel)
    for wait in [wait for wait in draft.state.waits.values() if wait.HasField("secret")]:
        if turn_of_wait(draft.state, wait.id) == turn and parcel.names >= {*wait.secret.names}:
            waits.end(draft, wait.id, pb.WAIT_OUTCOME_SATISFIED)
    draft.secrets[turn] = parcel


def _at_hand(draft: Draft, call: OpenCall) -> frozenset[str]:
    parcel = draft.secrets.get(draft.state.origin_of(call.call.id))
    return parcel.names if parcel else frozenset()


def granted(draft: Draft, call: OpenCall, rule: ToolRule) -> list[str]:
    """The names of the secrets that the call's tool is given."""
    names = _at_hand(draft, call)
    return sorted(names if rule.secrets is None else names.intersection(rule.secrets))


def missing(draft: Draft, call: OpenCall, rule: ToolRule) -> list[str]:
    return sorted({*rule.secrets} - _at_hand(draft, call)) if rule.secrets else []


def are_awaited(draft: Draft, call: OpenCall, rule: ToolRule, *, cleared: bool) -> bool:
    """Opens a wait if the call lacks a secret, unless an approval may yet bring it."""
    may_be_reviewed = not (cleared or call.approved) and (rule.review or rule.has_predicate)
    if may_be_reviewed or not (names := missing(draft, call, rule)):
        return False
    others = _at_hand(draft, call)
    reason = (
        f"{call.call.name} needs the secret {_listed(names)}, which was not sent with this turn or "
        f"is no longer in memory{f' (it has {_listed(others)})' if others else ''}: "
        "send it with give_secrets"
    )
    seconds = draft.policy.agent(draft.state.seen_by(call)).question_timeout
    wanted = pb.SecretWait(call=call.call, names=names)
    wanted.for_user = user_secrets.may_give(draft.state, draft.state.origin_of(call.call.id), names)
    waits.start(
        draft, pb.Wait(reason=reason, secret=wanted, expire_time=waits.expiry(draft, seconds))
    )
    return True


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, sorted(names)))


@command("chat", "user", starts=Starts.NOTHING, answers=("secret",))
def give_secrets(draft: Draft, body: pb.GiveSecretsCommand) -> None:
    """The call is checked again, and opens another wait for whatever it still lacks."""
    waits.end(draft, body.wait_id, pb.WAIT_OUTCOME_SATISFIED)


def _expired(draft: Draft, wait: pb.Wait) -> None:
    why = f"nobody gave the secret {_listed(wait.secret.names)} in time"
    results.abandon(draft, draft.state.call(wait.secret.call.id), why)


WAITS["secret"] = WaitKind("chat", fold.hold_call, fold.free_call, _expired)
