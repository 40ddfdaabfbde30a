"""Cores that get annotations, feedback or activity wrong are caught."""

from sojourn_server.core import bounds, fold
from tests.simulation.breaking import each_case, expect, swap

BROKEN = {
    "questions": [
        (fold, "_REMARKS", (), "put off the session's expiry"),
        (fold, "ACTIVITY", fold.ACTIVITY | {"anchor_set"}, "the activity is not"),
        (fold.TRANSITIONS, "annotated", lambda *_: None, "the annotations are not"),
        (bounds.BOUNDS, "feedback_given", lambda *_: None, "a turn that there never was"),
    ]
}


@each_case(BROKEN)
def test_the_checkers_notice_a_broken_remark(monkeypatch, kind, owner, name, broken, complaint):
    swap(monkeypatch, owner, name, broken)
    expect(kind, complaint)
