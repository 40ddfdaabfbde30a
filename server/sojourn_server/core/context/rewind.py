"""Takes the model's context back to before a turn, and puts another turn in its place."""

from collections import Counter

from sojourn import v1 as pb
from sojourn_server.core import checks
from sojourn_server.core.bounds import bound
from sojourn_server.core.calls import background
from sojourn_server.core.commands import Starts, check_storage, command
from sojourn_server.core.context import past_calls, summaries
from sojourn_server.core.context.state import Earlier, is_rewound
from sojourn_server.core.context.tail import Tail
from sojourn_server.core.draft import Draft
from sojourn_server.core.policy import ASSUMED_WINDOW, Policy
from sojourn_server.core.session import following, spec
from sojourn_server.core.state import State
from sojourn_server.core.turn import turns
from sojourn_server.core.turn.commands import check_queue
from sojourn_server.core.units import copied
from sojourn_server.errors import Code, Fault, invalid
from sojourn_server.slices import paced

# The calls that a notice lists fill about a tenth of the window.
_NOTICE_BYTES_PER_TOKEN = 0.3
_LEAST_NOTICE_BYTES = 1024


def _starts(body: pb.RewindCommand) -> Starts:
    return Starts.AGENT if body.HasField("input") or body.regenerate else Starts.NOTHING


@command("chat", "user", starts=_starts)
def rewind(draft: Draft, body: pb.RewindCommand) -> pb.Event:
    """Gives the event that the ack names, since the endings that come first are other turns'."""
    check_storage(draft, draft.actor)
    tail = _tail(draft, _first_turn(draft.state, body.turn))
    if replaces := _starts(body) is Starts.AGENT:
        _check_replaceable(tail, body)
    elif body.HasField("options"):
        raise invalid("rewind.options", "are for a new turn: give an input, or regenerate")
    _, newest = draft.state.newest_options
    _end_work(draft, tail)
    _catch_up(draft, tail)
    rewound = pb.TurnsRewound(last_turn=draft.state.turn_count)
    earlier = _earlier(draft.state, tail)
    if tail.began:
        _restore(draft, tail, earlier, rewound)
    draft.emit(rewound, turn=tail.queued.turn)
    receipt = draft.events[-1]
    _undo_handoffs(draft, tail, earlier)
    if not replaces:
        return receipt
    original = tail.queued.turn_queued
    options = _options(draft, original.options, newest, body.options)
    # An import, or another agent, may have left options that this agent does not allow.
    checks.check_options("the turn's options", options, draft.policy, draft.state.agent.name)
    check_queue(draft)
    message = original.input if body.regenerate else draft.stored_input(body.input)
    (queued := pb.TurnQueued(options=options)).input.CopyFrom(message)
    if body.regenerate:
        queued.copy_of = original.copy_of or tail.queued.seq
    queued.by_user = draft.actor.is_end_user
    turns.queue_turn(draft, queued)
    return draft.events[-1]


def _refusal(message: str, reason: str = "TURN_NOT_REWINDABLE") -> Fault:
    return Fault(Code.FAILED_PRECONDITION, reason, message)


def _first_turn(state: State, named: int) -> int:
    if not 0 < (number := named or state.last_standing_turn) <= state.turn_count:
        which = f"turn {named}" if named else "turn to rewind"
        raise Fault(Code.NOT_FOUND, "TURN_NOT_FOUND", f"the session has no {which}")
    if is_rewound(state.rewound, number):
        raise _refusal(f"turn {number} is rewound already", "TURN_REWOUND")
    if state.link is not None:
        raise _refusal("this session is a child: rewind its parent, or fork it")
    if state.workflow and number <= state.workflow.turn:
        raise _refusal(f"turn {number} is a workflow, which cannot be rewound")
    return number


def _overtaken() -> Fault:
    message = "the session changed as the rewind arrived: try again"
    return Fault(Code.UNAVAILABLE, "REWIND_OVERTAKEN", message)


def _tail(draft: Draft, number: int) -> Tail:
    """Earlier inputs of the round may have made the turn, or outdated what was looked up."""
    if any(event.HasField("turns_rewound") for event in draft.events):
        raise _overtaken()
    if found := draft.facts.tails.get(number):
        tail = found.copy()
    else:
        own = (e for e in draft.events if e.turn == number and e.HasField("turn_queued"))
        if (queued := next(own, None)) is None or queued.turn_queued.retry_of:
            raise _overtaken()
        tail = Tail(queued, tuple(draft.state.rewound), last_seq=queued.seq - 1)
    _catch_up(draft, tail)
    return tail


def _catch_up(draft: Draft, tail: Tail) -> None:
    for event in paced(draft.events):
        if event.seq > tail.last_seq:
            tail.take(event)


def _earlier(state: State, tail: Tail) -> Earlier:
    """A state from which the context before the turns follows by leaving out their messages."""
    if not tail.turning_point:
        return state.as_earlier(0)
    for known in (tail.earlier, state.earlier):
        if known and known.seq == tail.turning_point:
            return known
    raise _overtaken()


def _check_replaceable(tail: Tail, body: pb.RewindCommand) -> None:
    number, original = tail.queued.turn, tail.queued.turn_queued
    if original.loop or original.call_id:
        what = "is a loop's" if original.loop else "tells how a background call ended"
        raise _refusal(f"turn {number} {what}, and no user sent it: name another turn")
    if not body.regenerate:
        checks.check_input("input", body.input)
    elif tail.queued.seq in tail.stopped | tail.shortened:
        raise _refusal(f"the message of turn {number} was blocked or withdrawn: edit it instead")
    elif tail.redacted or not original.input.ByteSize():
        raise _refusal(f"turn {number} has no message to send again")


def _end_work(draft: Draft, tail: Tail) -> None:
    state, first = draft.state, tail.queued.turn
    for turn in paced([turn for turn in state.open_turns if turn.number >= first]):
        turns.cancel_turn(draft, turn)
    for call in list(state.background.values()):
        if call.origin and call.origin.turn >= first:
            background.abandon(draft, call, "its turn was rewound")
    if tail.began:
        turns.cancel_compaction(draft)


def _restore(draft: Draft, tail: Tail, earlier: Earlier, rewound: pb.TurnsRewound) -> None:
    state, before, restored = draft.state, earlier.context.copy(), rewound.context
    # The state forgets what a summary replaced once it is undone, so none may come back.
    if redacted := summaries.to_undo(before):
        summaries.undo(before, redacted)
    seqs = [seq for seq in paced(before.seqs) if not tail.takes_back(seq)]
    tail.runs.close()
    stays_told = before.notice in seqs and before.notice not in tail.shortened
    if tail.runs.totals or tail.notices or (before.notice and not stays_told):
        rewound.past_calls.CopyFrom(_past_calls(draft, tail, earlier))
        # The new notice says all that the last one did, and only the end of a context may change.
        if seqs[-1:] == [before.notice]:
            seqs.pop()
    elif before.notice:
        restored.notice = before.notice
        restored.past_calls.CopyFrom(before.past_calls)
    kept, shared = set(seqs), 0
    for seq, present in zip(seqs, state.context.seqs, strict=False):
        if seq != present:
            break
        restored.kept_through, shared = seq, shared + 1
    restored.SetInParent()
    restored.seqs.extend(seqs[shared:])
    restored.shortened.extend(sorted(kept & {*before.shortened, *tail.shortened}))
    restored.erased.extend(sorted(kept & {*before.erased, *tail.erased}))
    restored.carried.extend(seq for seq in before.carried if seq in kept)
    restored.proven = len(kept.intersection(before.seqs[: before.proven]))
    gone = sum(tail.tokens.get(seq, 0) for seq in before.seqs if seq not in kept)
    restored.tokens = max(0, before.tokens - gone) if seqs else 0
    restored.has_large_result = before.has_large_result
    restored.unseen.extend(_unseen(state, tail, earlier, kept))


def _past_calls(draft: Draft, tail: Tail, earlier: Earlier) -> pb.PastCalls:
    state, policy, runs, before = draft.state, draft.policy, tail.runs, earlier.context
    told = past_calls.joined(before.past_calls, tail.told)
    if not tail.shortened.isdisjoint({before.notice, *tail.notices}):
        told = past_calls.bare(told)
    window = ASSUMED_WINDOW if policy.missing(state) else policy.window(state)
    return past_calls.bounded(
        [*told.calls, *runs.calls],
        Counter(dict(told.totals)) + runs.totals,
        [*told.in_doubt, *runs.in_doubt],
        max(_LEAST_NOTICE_BYTES, int(window * _NOTICE_BYTES_PER_TOKEN)),
    )


def _unseen(state: State, tail: Tail, earlier: Earlier, kept: set[int]) -> list[pb.UnseenMessage]:
    """What earlier turns left for the model, which the rewound turns must not take with them."""
    left = (*earlier.unseen, *state.as_earlier(0).unseen, *tail.outcomes.values())
    barred = kept | tail.stopped | tail.shortened
    unseen = {each.seq: each for each in left if not tail.takes_back(each.seq)}
    return [unseen[seq] for seq in sorted(unseen.keys() - barred)]


def _undo_handoffs(draft: Draft, tail: Tail, earlier: Earlier) -> None:
    """The session stays where it is if a client has set its agent, or may not use the earlier."""
    state, actor, agent = draft.state, draft.actor, copied(earlier.agent)
    if tail.agent_was_set or agent.name == state.agent.name:
        return
    if actor.agents is not None and agent.name not in actor.successors:
        return
    del agent.client_tools[:]
    agent.client_tools.extend(state.agent.client_tools)
    held = spec.restrictions_of(state, draft.policy)
    if following.is_behind(draft.policy, agent):
        agent = following.revised(draft.policy, agent, held)
    try:
        spec.for_import(draft.policy, agent)
    except Fault:
        return
    # The restrictions are the present ones, so going back lifts none.
    agent, carried = spec.within(draft.policy, agent, held)
    back = pb.HandedOff(agent=agent, from_agent=state.agent.name, restrictions=carried)
    back.reason = "The handoff was rewound."
    draft.emit(back, turn=0)


def _options(
    draft: Draft, original: pb.TurnOptions, newest: pb.TurnOptions, given: pb.TurnOptions
) -> pb.TurnOptions:
    options = copied(original)
    may_widen = "configure" in draft.actor.scopes
    if not may_widen:
        # Going back must not bring back a context or a model that a backend has since replaced.
        options.context_json = newest.context_json
        if original.profile.model not in ("", newest.profile.model):
            options.ClearField("profile")
    for field, _ in given.ListFields():
        if field.name != "profile" and (may_widen or field.name != "deny_tools"):
            options.ClearField(field.name)  # type: ignore[arg-type]
    options.MergeFrom(given)
    options.deny_tools[:] = list(dict.fromkeys(options.deny_tools))
    if not may_widen and original.HasField("allow_tools"):
        options.allow_tools.names[:] = _in_both(
            draft.policy, original.allow_tools, options.allow_tools
        )
    return options


def _in_both(policy: Policy, first: pb.ToolNames, second: pb.ToolNames) -> list[str]:
    """The name of an MCP server stands for each of its tools."""
    tools, lists = policy.tools, (set(first.names), set(second.names))

    def is_in(names: set[str], name: str) -> bool:
        return name in names or (name in tools and tools[name].source in names)

    named = dict.fromkeys([*first.names, *second.names])
    return [name for name in paced(named) if all(is_in(names, name) for names in lists)]


@bound
def turns_rewound(state: State, body: pb.TurnsRewound) -> None:
    for past in (body.past_calls, body.context.past_calls):
        too_many = len(past.calls) > past_calls.MAX_CALLS
        too_many |= len(past.totals) > past_calls.MAX_TOOLS + 1
        too_many |= len(past.in_doubt) > past_calls.MAX_IN_DOUBT
        if too_many or past.ByteSize() > checks.MAX_SETTINGS_BYTES:
            raise invalid("a rewind's past calls", "are too many or too large")
