"""The checkers notice a rewind that breaks a promise."""

from sojourn import v1 as pb
from sojourn_server.core.context import rewind
from sojourn_server.core.context.tail import Runs, Tail
from tests.simulation.breaking import each_case, expect, swap

BROKEN = {
    "plain": [(Tail, "takes_back", lambda *_: False, "the model sees a rewound turn")],
    "summaries": [
        (rewind, "_earlier", lambda state, _: state.as_earlier(0), "context is not restored"),
    ],
    "background": [
        (Runs, "begin", lambda *_: None, "the model is not told what has run"),
        (rewind, "_past_calls", lambda *_: pb.PastCalls(), "a call that ran is not told"),
        (rewind, "_unseen", lambda *_: [], "a rewind loses an outcome|an earlier turn's steer"),
    ],
}


@each_case(BROKEN)
def test_the_checkers_notice_a_broken_rewind(monkeypatch, kind, owner, name, broken, complaint):
    swap(monkeypatch, owner, name, broken)
    expect(kind, complaint)
