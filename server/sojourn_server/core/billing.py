"""Counts every model call once, in the round that ends its effect.

The driver keeps a tab for each effect that may ask a model, with a record for each request. The
decision that ends the effect takes the tab: its records go to the ledger in that commit, and their
usage into one of its events. Where no decision has, `note_ended` does, so no way of ending an
effect can make it free. After a crash the tabs are gone. The store then has each call that another
followed, and an estimate stands in for the last, unless the store says that it was in line.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sojourn import v1 as pb
from sojourn_server.config import hosted
from sojourn_server.core.costs import add_cost
from sojourn_server.core.draft import Draft
from sojourn_server.core.facts import UNSENT, Purpose, Record
from sojourn_server.core.policy import Policy
from sojourn_server.core.sent import Sent
from sojourn_server.core.session.budgets import Charge
from sojourn_server.core.state import State
from sojourn_server.core.units import millis, tokens, total_usage

# A planner and a judge are shown a few excerpts, whose size the state does not keep.
_BRIEF_REQUEST_TOKENS = 1000
_LONGEST_GUESS_TOKENS = 1000


class Bill(NamedTuple):
    """The model calls that one commit ends."""

    owner: str
    records: Sequence[Record]
    charges: Sequence[Charge]


def take(draft: Draft, began: int) -> pb.Usage:
    """What an effect has spent. The caller must put that in the next event."""
    return total_usage(record.usage for record in draft.take_tab(began))


def take_for_reply(draft: Draft, began: int) -> pb.Usage | None:
    """What the reply's own request spent, which also measures the context. The rest is noted."""
    records = draft.take_tab(began)
    if len(records) == 1 and records[0].purpose == "reply":
        return records[0].usage
    own = next((record for record in reversed(records) if record.purpose == "reply"), None)
    _note(draft, total_usage(record.usage for record in records if record is not own))
    return own.usage if own else None


def note(draft: Draft, began: int) -> None:
    """Counts an effect whose end has no event with a place for usage."""
    if (tab := draft.tabs.get(began)) is not None:
        active = draft.state.active
        _note(draft, take(draft, began), tab[0] if active and active.number == tab[0] else 0)


def _note(draft: Draft, usage: pb.Usage, turn: int | None = None) -> None:
    if usage.ByteSize():
        draft.emit(pb.UsageNoted(usage=usage), turn=turn)


def note_ended(draft: Draft) -> None:
    for began in [began for began in draft.tabs if began not in draft.state.effects]:
        note(draft, began)
    if draft.owes_requests:
        # They were refused and cost nothing, and no other event may follow to hold them.
        draft.emit(pb.UsageNoted(), turn=0)


def note_turn(draft: Draft) -> None:
    """The active turn is about to end, and its result must include what it cuts."""
    for began in _of_turn(draft):
        note(draft, began)


def take_turn(draft: Draft) -> pb.Usage | None:
    return _take_all(draft, _of_turn(draft))


def _of_turn(draft: Draft) -> list[int]:
    return [began for began, (turn, _) in draft.tabs.items() if turn]


def _take_all(draft: Draft, seqs: Iterable[int]) -> pb.Usage | None:
    usage = total_usage(take(draft, began) for began in seqs)
    return usage if usage.ByteSize() else None


def suspended(draft: Draft, *, of_turn: bool) -> pb.WorkSuspended:
    """Counts the calls that a shutdown cuts, and names them so that recovery does not again."""
    seqs = [began for began, (turn, _) in draft.tabs.items() if bool(turn) == of_turn]
    return pb.WorkSuspended(usage=_take_all(draft, seqs), counted_seqs=seqs)


class _Assumed(NamedTuple):
    calls: Sequence[Record]

    def records(self) -> Sequence[Record]:
        return self.calls

    def requests(self) -> Sequence[Sent]:
        return ()


class Asked(NamedTuple):
    purpose: Purpose
    model: str
    input_tokens: int
    hosted_tools: frozenset[str] = frozenset()


def asked_by(state: State, policy: Policy, began: pb.Event) -> Asked | None:
    """The model call that an effect makes, as far as the state tells."""
    match began.WhichOneof("kind"):
        case "reply_started":
            size = state.context.tokens
            if not state.context.last_reply:
                # Later on, the provider's own count includes the instructions.
                size += len(state.agent.instructions) // 4
            return Asked(
                "reply", policy.model(state), size, policy.hosted(state, state.turn.options)
            )
        case "compaction_started":
            return Asked("summary", policy.model(state), state.context.tokens)
        case "loop_plan_started":
            spec = state.loops[began.loop_plan_started.loop].spec
            if spec.HasField("model_planner"):
                model = spec.options.profile.model or state.agent.profile.model
                return Asked("planner", model, _BRIEF_REQUEST_TOKENS)
        case "check_started":
            if (check := policy.config.checks.get(began.check_started.check)) and check.judge:
                return Asked("judge", check.judge, _BRIEF_REQUEST_TOKENS)
    return None


def cut_by_crash(state: State, policy: Policy) -> list[tuple[pb.Event, Asked]]:
    """The model calls of a state that has just been loaded, unless they were counted before."""
    left = (began for began in state.effects.values() if began.seq not in state.counted)
    return [(began, asked) for began in left if (asked := asked_by(state, policy, began))]


def assume_cut_calls(draft: Draft) -> None:
    """Gives each effect that a crash has cut a tab again, with an estimate for its last call."""
    state = draft.state
    for began, (purpose, model, size, offered) in cut_by_crash(state, draft.policy):
        kept = draft.facts.kept_calls.get(began.seq, ())
        earlier = [each for each in kept if each.id > 0]
        if any(each.id == UNSENT and each.usage.ByteSize() for each in kept):
            draft.tabs[began.seq] = began.turn, _Assumed(earlier)
            continue
        tally = next((each.usage for each in kept if not each.id), None)
        usage = pb.Usage()
        if tally is not None or not draft.facts.has_tallies:
            usage.CopyFrom(_guess(state) if tally is None else tally)
        usage.input_tokens = usage.input_tokens or max(size, 1)
        usage.estimated_tokens = tokens(usage)
        # Nothing says which hosted tools it had used, so each counts once.
        add_cost(usage, draft.facts.prices.get(model), uses=sorted(offered - hosted.FREE))
        cut = Record(0, millis(began.time), state.agent.name, model, purpose, usage)
        draft.tabs[began.seq] = began.turn, _Assumed([*earlier, cut])


def _guess(state: State) -> pb.Usage:
    """With no note of how far the call had come, it is taken to be half-way through a usual one."""
    usual = state.usage.output_tokens // max(state.turn_count - 1, 1)
    return pb.Usage(output_tokens=min(usual // 2, _LONGEST_GUESS_TOKENS))


def note_late(draft: Draft) -> None:
    # No effect begins at the position 0.
    draft.tabs[0] = 0, _Assumed(draft.facts.late_calls)
    note(draft, 0)


def note_recovered(draft: Draft) -> None:
    """An effect that outlasts a restart asks again, and that is a new call."""
    for began in list(draft.tabs):
        note(draft, began)
    if any(began in draft.state.effects for began in draft.state.counted):
        draft.emit(pb.UsageNoted(begun_again=True), turn=0)
