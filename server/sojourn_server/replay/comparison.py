"""Says how a replayed turn differs from the recorded one."""

from collections.abc import Iterator, Sequence

from sojourn import enum_word
from sojourn import v1 as pb
from sojourn_server.config.agents import DEFAULT_MODEL
from sojourn_server.core import schemas
from sojourn_server.core.calls.arguments import as_given
from sojourn_server.replay.matching import TYPED_ANSWER, Ignored, Matcher
from sojourn_server.replay.report import Difference, MadeCall, Side, TurnReport, parsed
from sojourn_server.replay.turns import Call, Clearance, Turn
from sojourn_server.text import shorten

_OWN_FAILURES = frozenset(
    {
        *("MAX_STEPS", "MAX_TOKENS", "MAX_TOOL_CALLS", "MAX_ACTIVE_TIME", "SESSION_BUDGET"),
        *("REPEATED_CALL", "REPEATED_FAILURE", "GUARD_BLOCKED", "REFUSED", "CONTEXT_OVERFLOW"),
        *("INVALID_OUTPUT", "OUTPUT_LIMIT", "EMPTY_REPLY", "CALL_AS_TEXT", "REPLY_TOO_LARGE"),
    }
)
"""The failures that say something about an agent. Any other means that nothing was tested."""
_CLEARANCES: dict[Clearance, str] = {
    "": "skipped",
    "allowed": "allowed without a review",
    "reviewed": "held for a review",
    "refused": "refused",
}


def side_of(turn: Turn) -> Side:
    result = turn.result or pb.TurnResult()
    calls = tuple(
        MadeCall(c.call.name, parsed(c.call.arguments_json), c.result.content if c.result else "")
        for c in turn.calls
    )
    output = parsed(result.output_json) if result.output_json else None
    return Side(_outcome(turn.result), result.text, output, calls, turn.usage)


def _outcome(result: pb.TurnResult | None) -> str:
    if result is None:
        return "unfinished"
    if result.status == pb.TURN_STATUS_FAILED:
        return f"failed ({result.failure.reason})"
    if (
        result.status == pb.TURN_STATUS_COMPLETED
        and result.finish_reason == pb.FINISH_REASON_LENGTH
    ):
        return "cut by the output limit"
    return enum_word(pb.TurnStatus, result.status)


def compare(
    report: TurnReport, recorded: Turn, replayed: Turn, matcher: Matcher, ignored: Ignored
) -> None:
    report.replayed = side_of(replayed)
    failure = replayed.result.failure if replayed.result else pb.Failure()
    if failure.reason and failure.reason not in _OWN_FAILURES:
        report.error = f"the replay failed with {failure.reason}: {failure.message}"
        return
    if DEFAULT_MODEL in replayed.models - recorded.models:
        # It makes no calls, so it would pass most turns where the config was not even found.
        report.error = f"{DEFAULT_MODEL} answered, which tests nothing: is this the right config?"
        return
    if recorded.models and replayed.models and recorded.models != replayed.models:
        was, is_now = (", ".join(sorted(turn.models)) for turn in (recorded, replayed))
        report.notes.append(f"The model was {was}, and is now {is_now}.")
    matches = [(matcher.take(call.call), call) for call in replayed.calls]
    pairs = [(then, now) for then, now in matches if then]
    calls = [
        *(f"not made: {_text(call)}" for call in matcher.left),
        *(f"not recorded: {_text(now)}" for then, now in matches if then is None),
        *(found for then, now in pairs for found in _handling(then, now)),
        *_reordered(pairs),
    ]
    report.differences += (Difference("calls", detail) for detail in calls)
    report.differences += (Difference("outcome", d) for d in _endings(recorded, replayed, ignored))
    report.notes += (
        f"Taken as the same: {_text(then)} and {_text(now)}"
        for then, now in pairs
        if _words(then) != _words(now) and _given(then) != _given(now)
    )


def _words(call: Call) -> str:
    return schemas.fingerprint(call.call)


def _given(call: Call) -> str:
    return schemas.fingerprint(as_given(call.call))


def _text(call: Call) -> str:
    return f"{call.call.name} {shorten(as_given(call.call).arguments_json, 800)}"


def _handling(then: Call, now: Call) -> Iterator[str]:
    """A recorded result would otherwise hide that a review or a guard has come or gone."""
    if not then.clearance:
        return
    if then.clearance != now.clearance:
        why = f": {now.result.content}" if now.result and now.clearance in ("", "refused") else ""
        was, is_now = _CLEARANCES[then.clearance], _CLEARANCES[now.clearance]
        yield f"{_text(now)} was {was}, and is now {is_now}{why}"
    elif then.background != now.background:
        yield f"{_text(now)} {'now' if now.background else 'no longer'} runs in the background"


def _reordered(pairs: Sequence[tuple[Call, Call]]) -> Iterator[str]:
    """The calls of one reply have no order, so to join or split replies changes nothing."""
    latest: tuple[Call, Call] | None = None
    for then, now in sorted(pairs, key=lambda pair: (pair[1].reply, pair[0].reply)):
        if latest and then.reply < latest[0].reply:
            yield f"{_text(now)} came before {_text(latest[1])}, and now comes after it"
            return
        latest = then, now


def _endings(recorded: Turn, replayed: Turn, ignored: Ignored) -> Iterator[str]:
    then, now = recorded.result or pb.TurnResult(), replayed.result or pb.TurnResult()
    was, is_now = _outcome(recorded.result), _outcome(replayed.result)
    # Nobody knows how a turn that was cut short would have ended, but it had not failed by then.
    if now.status == pb.TURN_STATUS_FAILED if recorded.was_cut_short else was != is_now:
        yield f"{was} -> {is_now}{now.failure.message and ': '}{now.failure.message}"
    elif not recorded.was_cut_short and (
        ignored.mark(TYPED_ANSWER, then.output_json) != ignored.mark(TYPED_ANSWER, now.output_json)
    ):
        answers = (shorten(each.output_json, 800) or "none" for each in (then, now))
        yield f"the typed answer: {' -> '.join(answers)}"
    before, after = ({subject for subject, _ in turn.reviews} for turn in (recorded, replayed))
    yield from (f"the {subject} now needs a review" for subject in sorted(after - before))
    yield from (f"the {subject} no longer needs a review" for subject in sorted(before - after))
    if replayed.blocked_steers > recorded.blocked_steers or (
        replayed.blocked_steers and len(replayed.steers) < len(recorded.steers)
    ):
        yield "a guard now blocks a steer"
