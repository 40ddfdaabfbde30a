"""`make bench`"""

import asyncio
import collections
import shlex
import sys
import time
import traceback
from collections.abc import Sequence

import click

from benchmarks.compare.contenders import ON_POSTGRES
from benchmarks.compare.install import HOW_TO_GET_NODE, NODE_PEERS, PEERS, can_run_node, install
from benchmarks.compare.measure import measure
from benchmarks.compare.offline import leave_network
from benchmarks.compare.report import Samples, close_calls, report
from benchmarks.compare.workloads import WORKLOADS
from benchmarks.table import machine, number

FASTEST_IN_PYTHON = "openai-agents"


def take(
    samples: Samples, name: str, workloads: Sequence[str], launcher: Sequence[str], scale: float
) -> None:
    """Measures one contender, adds its figures to the samples, and shows them as progress."""
    began = time.monotonic()
    results = asyncio.run(measure(name, workloads, launcher, scale))
    taken = [item for result in results for item in result.items()]
    for figure, value in taken:
        samples[name][figure].append(value)
    shown = " ".join(f"{figure}={number(value)}" for figure, value in taken)
    print(f"{name}, in {time.monotonic() - began:.0f} s: {shown}", file=sys.stderr)


def peer_names(_context: click.Context, _option: click.Parameter, text: str) -> list[str]:
    if text == "fastest" and not can_run_node():
        print(f"Two peers are left out. {HOW_TO_GET_NODE}", file=sys.stderr)
        return [FASTEST_IN_PYTHON]
    fastest = [*NODE_PEERS, FASTEST_IN_PYTHON]
    # The fastest go first, so that a run that is ended early has those that the targets count from.
    groups = {"fastest": fastest, "all": list(dict.fromkeys(fastest + PEERS)), "none": []}
    names = groups.get(text, text.split(","))
    if unknown := set(names) - set(PEERS):
        raise click.BadParameter(f"{', '.join(sorted(unknown))} is not among {', '.join(PEERS)}")
    return names


@click.command(context_settings={"show_default": True})
@click.argument("workloads", nargs=-1, type=click.Choice(list(WORKLOADS)))
@click.option(
    "--peers",
    default="fastest",
    callback=peer_names,
    help=f"fastest, all, none, or some of {', '.join(PEERS)}.",
)
@click.option("--postgres", is_flag=True, help="Also run Sojourn on PostgreSQL, on 1 and 2 nodes.")
@click.option("--repeats", default=3, type=click.IntRange(1), help="Passes over the contenders.")
@click.option("--rounds", default=1, type=click.IntRange(1), help="Workload runs in each process.")
@click.option(
    "--scale",
    default=1.0,
    type=click.FloatRange(0, 1, min_open=True),
    help="Run this share of the sessions and the warm-up, to check that all works.",
)
@click.option("--launcher", default="python", help="What runs `-m sojourn_server serve`.")
def main(
    workloads: tuple[str, ...],
    peers: list[str],
    postgres: bool,
    repeats: int,
    rounds: int,
    scale: float,
    launcher: str,
) -> None:
    """Runs the workloads on Sojourn and its peers in turn, and prints the medians.

    CPU time covers a contender's whole process tree, but neither this driver nor the model.
    Sojourn, Restate and pi-durable are warmed up with 2,000 turns, and then measured until their
    cost stops falling. A Python peer gets 2 s of CPU to warm up, and is measured for at least 2 s.
    After the first pass, a peer runs only the workloads at which it is within a fifth of the best.
    Ctrl-C ends the run and prints what has been measured.

    Every reply, the number of model requests, and the history that the model gets are checked.
    Once the peers are installed, the run moves to a network of its own that has only a loopback.

    Peers are installed under PEERS_CACHE (default: .cache/peers). Restate and pi-durable need
    micromamba, which installs Node. Aegra needs Python 3.12 or later, which AEGRA_PYTHON can name.

    Aegra and --postgres need PostgreSQL installed. Each run starts its own, whose CPU time counts.

    \b
    To profile Sojourn alone on one workload, with py-spy installed:
      chat --peers none --repeats 1 --rounds 10 --launcher "py-spy record -o out.svg -- python"
    """
    for name in peers:
        install(name)
    # Restate asks GitHub for its newest release at each start, and no setting turns that off.
    if not leave_network() and "restate" in peers:
        print("Restate is left out: it needs a network namespace to stay offline.", file=sys.stderr)
        peers.remove("restate")
    others = [*peers, *(ON_POSTGRES if postgres else ())]
    samples: Samples = {name: collections.defaultdict(list) for name in ("sojourn", *others)}
    plan, command = list(workloads or WORKLOADS) * rounds, shlex.split(launcher)
    faults = []
    try:
        for repeat in range(repeats):  # Taking turns spreads the machine's noise over all.
            take(samples, "sojourn", plan, command, scale)
            for name in others:
                wanted = close_calls(samples, name) if repeat else WORKLOADS
                try:
                    if due := [each for each in plan if each in wanted]:
                        take(samples, name, due, command, scale)
                except Exception as error:  # The minutes that the others took are not thrown away.
                    traceback.print_exc()
                    faults.append(f"{name} failed in pass {repeat + 1}: {error!r:.200}")
    except KeyboardInterrupt:
        faults.append(f"The run was interrupted in pass {repeat + 1}.")
    for name in others:  # Only their first pass does all the work that Sojourn's passes do.
        del samples[name]["rss"][1:]
    print(f"\n{report(samples, with_targets=scale == 1)}\n\n{machine()}.")
    sys.exit("\n".join(faults) or None)


main()
