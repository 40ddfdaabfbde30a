"""The report of `make bench` turns one run's figures into ratios and verdicts."""

import pytest

from benchmarks.compare.contenders import OURS
from benchmarks.compare.install import PEERS
from benchmarks.compare.notes import NOTES
from benchmarks.compare.report import Samples, close_calls, report


def targets(samples: Samples) -> list[list[str]]:
    _heading, _rule, *rows = report(samples).split("\n\n")[-1].splitlines()
    return [[cell.strip() for cell in row.strip("|").split("|")] for row in rows]


@pytest.mark.parametrize(
    ("theirs", "lead", "verdict"),
    [(5.8, "2.9x", "no"), (6, "3x", "yes"), (8, "4x", "yes, and the aim")],
)
def test_a_target_is_a_ratio_of_medians(theirs: float, lead: str, verdict: str) -> None:
    [row] = targets({"sojourn": {"chat": [1, 2, 9]}, "restate": {"chat": [theirs]}})
    note = NOTES["restate"].in_short
    assert row[1:] == ["restate", "2", f"{theirs:g}", lead, "3x", "4x", verdict, note]


def test_a_target_counts_from_the_best_of_its_group_and_says_how_many_ran() -> None:
    figures = {"sojourn": 1, "sojourn-postgres": 2, "restate": 4, "agno": 12, "adk": 30}
    samples = {name: {"tool": [value], "agent": [value]} for name, value in figures.items()}
    assert [(row[1], row[4], row[7]) for row in targets(samples)] == [
        ("agno, best of 2 of the 6 Python peers", "12x", "yes"),
        ("restate, best of 3 of the 8 peers", "4x", "no"),
    ]


@pytest.mark.parametrize(("large", "verdict"), [(3, "yes, and the aim"), (4, "yes"), (5, "no")])
def test_a_large_prompt_is_held_against_a_small_one(large: float, verdict: str) -> None:
    [row] = targets({"sojourn": {"prompt-1x": [2], "prompt-10x": [large]}})
    assert (row[4], row[7]) == (f"costs {large / 2:g}x", verdict)


def test_later_passes_run_a_peer_only_where_it_could_decide_a_target() -> None:
    samples: Samples = {
        "sojourn": {"chat": [1], "growth": [1]},
        "restate": {"chat": [50]},
        "langgraph": {"chat": [10], "growth": [40]},
        "agno": {"chat": [11], "growth": [1]},
        "adk": {"chat": [30], "growth": [2]},
    }
    assert {name: close_calls(samples, name) for name in samples} == {
        "sojourn": set(),
        "restate": {"chat"},
        "langgraph": {"chat"},
        "agno": {"chat", "long"},
        "adk": set(),
    }


def test_every_contender_has_a_note() -> None:
    assert set(NOTES) == {*OURS, *PEERS}
