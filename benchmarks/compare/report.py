"""The table of medians, what each contender does, and Sojourn's figures beside their targets."""

import statistics
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.compare.install import PEERS, PYTHON_PEERS
from benchmarks.compare.notes import NOTES
from benchmarks.table import number, table

Samples = dict[str, dict[str, list[float]]]
"""By contender, then by figure."""

LABELS = {
    "chat": "chat: CPU ms a turn",
    "tool": "tool: CPU ms a turn",
    "paced": "paced: CPU µs a token",
    "first-token": "first token: ms",
    "long": "long: ms a turn, last 20",
    "growth": "long: database MB",
    "agent": "agent: CPU ms a step",
    "prompt-1x": "prompt: CPU ms a turn",
    "prompt-10x": "prompt: the same at ten times",
    "rss": "RSS at the end: MiB",
    "ready": "start to ready: s",
    "first-turn": "start to first reply: s",
}


class Target(NamedTuple):
    """A lead over the best of some peers. It is a ratio in one run, so it holds on any machine."""

    workload: str
    figure: str
    against: Sequence[str]
    must_reach: float
    aim: float


TARGETS = (
    Target("chat", "chat", ["restate"], 3, 4),
    Target("chat", "chat", ["pi-durable"], 4, 6),
    Target("chat", "chat", PYTHON_PEERS, 10, 15),
    Target("tool", "tool", PYTHON_PEERS, 10, 15),
    Target("paced", "paced", PYTHON_PEERS, 5, 7),
    Target("first-token", "first-token", PYTHON_PEERS, 2, 2.5),
    Target("long", "growth", PYTHON_PEERS, 1, 1.3),
    Target("agent", "agent", PEERS, 5, 10),
)
# What ten times the prompt may cost, as a multiple of the same turn at one time.
PROMPT_MUST_REACH, PROMPT_AIM = 2, 1.5
VERDICTS = ("no", "yes", "yes, and the aim")
# A peer further than this behind the best cannot decide a target, even on a noisy machine.
CLOSE = 1.2


def report(samples: Samples, with_targets: bool = True) -> str:
    rows = [["", *samples]]
    for figure, label in LABELS.items():
        if medians := _medians(samples, figure, list(samples)):
            cells = [number(medians[who]) if who in medians else "" for who in samples]
            rows.append([label, *cells])
    wrap = textwrap.TextWrapper(100, initial_indent="- ", subsequent_indent="  ").fill
    notes = "\n".join(wrap(f"{who}: {NOTES[who].in_full}") for who in samples)
    parts = [table(rows), "Less is better. A blank was not measured.", notes]
    if not with_targets:
        parts.append("The workloads were scaled down, so these figures say nothing of the targets.")
    elif targets := [*_leads(samples), *_prompt_cost(samples)]:
        heading = ["", "against", "Sojourn", "theirs", "lead", "must reach", "aim", "reached"]
        parts.append(table([[*heading, "the peer"], *targets]))
    return "\n\n".join(parts)


def close_calls(samples: Samples, peer: str) -> set[str]:
    """The workloads at which the peer sets the figure that a target counts from, or nearly."""
    workloads = set()
    for target in TARGETS:
        medians = _medians(samples, target.figure, target.against)
        if peer in medians and medians[peer] <= CLOSE * min(medians.values()):
            workloads.add(target.workload)
    return workloads


def _medians(samples: Samples, figure: str, names: Sequence[str]) -> dict[str, float]:
    taken = {who: samples.get(who, {}).get(figure) for who in names}
    return {who: statistics.median(values) for who, values in taken.items() if values}


def _leads(samples: Samples) -> list[list[str]]:
    rows = []
    for _, figure, against, must_reach, aim in TARGETS:
        medians = _medians(samples, figure, against)
        if not (medians and samples["sojourn"].get(figure)):
            continue
        best = min(medians, key=medians.__getitem__)
        ours, theirs = statistics.median(samples["sojourn"][figure]), medians[best]
        lead, note = theirs / ours, NOTES[best].in_short
        if len(against) > 1:
            group = "Python peers" if against == PYTHON_PEERS else "peers"
            best += f", best of {len(medians)} of the {len(against)} {group}"
        goals = [f"{must_reach:g}x", f"{aim:g}x", VERDICTS[(lead >= must_reach) + (lead >= aim)]]
        figures = [number(ours), number(theirs), f"{number(lead)}x"]
        rows.append([LABELS[figure], best, *figures, *goals, note])
    return rows


def _prompt_cost(samples: Samples) -> list[list[str]]:
    ours = samples["sojourn"]
    if "prompt-1x" not in ours:
        return []
    large, small = statistics.median(ours["prompt-10x"]), statistics.median(ours["prompt-1x"])
    cost = large / small
    figures = [number(large), number(small), f"costs {number(cost)}x"]
    verdict = VERDICTS[(cost <= PROMPT_MUST_REACH) + (cost <= PROMPT_AIM)]
    goals = [f"at most {PROMPT_MUST_REACH:g}x", f"{PROMPT_AIM:g}x", verdict]
    return [["prompt: ten times", "the same turn at one time", *figures, *goals, ""]]
