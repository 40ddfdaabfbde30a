"""Cores that miscount model calls, each of which the ledger's checker must catch."""

from sojourn_server.core import billing, fold
from sojourn_server.core.draft import Draft
from tests.simulation import breaking


def _forgetting_cut_calls(draft, began, note=billing.note):
    if began in draft.tabs and draft.tabs[began][1].under_way:
        del draft.tabs[began]
    note(draft, began)


def _keeping_the_tab(draft, began, take_tab=Draft.take_tab):
    tabs, records = dict(draft.tabs), take_tab(draft, began)
    if len(draft.taken) == 1:
        draft.tabs = tabs
    return records


def _noting_twice(draft, usage, turn=None, note=billing._note):
    note(draft, usage, turn)
    note(draft, usage, turn)


def _uncounting(name):
    def transition(state, event, body, sound=fold.TRANSITIONS[name]):
        sound(state, event, body)
        state.counted = []

    return fold.TRANSITIONS, name, transition


MISCOUNTING = {
    "plain": [
        (billing, "note", _forgetting_cut_calls, "a call is not in the ledger"),
        (Draft, "take_tab", _keeping_the_tab, "in the ledger twice"),
        (billing, "_note", lambda *_: None, "missing from the usage"),
        (billing, "_note", _noting_twice, "counted twice"),
        (billing, "assume_cut_calls", lambda _: None, "a crash cut is not in the ledger"),
        (*_uncounting("work_suspended"), "was counted before"),
        (*_uncounting("session_imported"), "is another session's"),
    ]
}


@breaking.each_case(MISCOUNTING)
def test_a_core_that_miscounts_is_caught(monkeypatch, kind, owner, name, broken, complaint):
    breaking.swap(monkeypatch, owner, name, broken)
    breaking.expect(kind, complaint)
