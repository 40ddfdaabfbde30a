"""The table of medians, with Sojourn's lead over the best peer beside its targets."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.table import number, table

Samples = dict[str, dict[str, list[float]]]
"""By contender, then by figure."""


class Figure(NamedTuple):
    label: str
    # The target and the aim, as figures on the two-core reference machine...
    limits: tuple[float, ...] = ()
    # ...and as leads over the best of all six peers, which hold on any machine.
    leads: tuple[float, ...] = ()


FIGURES = {
    "chat": Figure("chat: CPU ms a turn", (1.9, 1.2), (6, 10)),
    "tool": Figure("tool: CPU ms a turn", (3.2, 1.9), (6, 10)),
    "paced": Figure("paced: CPU µs a token", (100, 60), (2.35, 3.9)),
    "first-token": Figure("first-token: ms", (4, 2.6), (1.05, 1.6)),
    "long": Figure("long: ms a turn, last 20", (7, 4), (4, 7)),
    "growth": Figure("long: database MB", (0.4, 0.16)),
    "agent": Figure("agent: CPU ms a step"),
    "prompt-1x": Figure("prompt: CPU ms a turn"),
    "prompt-10x": Figure("prompt: the same at ten times"),
    "prompt": Figure("prompt: ten times over once", (2, 1.5)),
    "rss": Figure("RSS at the end: MiB", (120, 90)),
    "ready": Figure("start to ready: s", (1,)),
    "first-turn": Figure("start to first reply: s"),
}


def report(samples: Samples, peers: Sequence[str]) -> str:
    rows = [["", *samples, "lead", "target", "aim", "reached"]]
    for taken in samples.values():
        if "prompt-1x" in taken:
            pairs = zip(taken["prompt-10x"], taken["prompt-1x"], strict=True)
            taken["prompt"] = [large / small for large, small in pairs]
    for name, figure in FIGURES.items():
        if name in samples["sojourn"]:
            medians = {who: statistics.median(t[name]) for who, t in samples.items() if name in t}
            ours = medians["sojourn"]
            lead = min((medians[peer] for peer in peers if peer in medians), default=0) / ours
            cells = [number(medians[who]) if who in medians else "" for who in samples]
            cells.append(f"{number(lead)}x" if lead else "")
            rows.append([figure.label, *cells, *_goals(figure, ours, lead)])
    return table(rows)


def _goals(figure: Figure, ours: float, lead: float | None) -> list[str]:
    if lead and figure.leads:
        goals = [f"{goal:g}x" for goal in figure.leads]
        reached = sum(lead >= goal for goal in figure.leads)
    else:
        goals = [f"{limit:g}" for limit in figure.limits]
        reached = sum(ours <= limit for limit in figure.limits)
    verdict = ("no", "target", "aim")[reached] if goals else ""
    return [*goals, *[""] * (2 - len(goals)), verdict]
