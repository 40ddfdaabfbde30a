"""`make bench`"""

import asyncio
import collections
import shlex
import sys
from collections.abc import Sequence

import click

from benchmarks import meter
from benchmarks.compare.contenders import ON_POSTGRES, OURS, PEERS, install, peer
from benchmarks.compare.report import Samples, report
from benchmarks.compare.workloads import WORKLOADS, Figures, warm_up
from benchmarks.rig import Rig
from benchmarks.table import machine, number


async def measure(name: str, workloads: Sequence[str], launcher: Sequence[str]) -> list[Figures]:
    plan = [WORKLOADS[each] for each in workloads]
    results = []
    for setup in dict.fromkeys(setup for workload in plan for setup in workload.setups):
        if setup.size and name not in OURS:
            continue
        async with Rig.open(setup.tls) as rig:
            size = setup.size
            contender = OURS[name](rig, size, launcher) if name in OURS else peer(name, rig, size)
            await contender.start()
            results.append(await warm_up(contender))
            results += [await each.run(contender) for each in plan if setup in each.setups]
            if not size:
                results.append({"rss": meter.rss_mib(contender.pids[0])})
    return results


def peer_names(_context: click.Context, _option: click.Parameter, text: str) -> list[str]:
    names = {"all": PEERS, "none": []}.get(text, text.split(","))
    if unknown := set(names) - set(PEERS):
        raise click.BadParameter(f"{', '.join(sorted(unknown))} is not among {', '.join(PEERS)}")
    return names


@click.command(context_settings={"show_default": True})
@click.argument("workloads", nargs=-1, type=click.Choice(list(WORKLOADS)))
@click.option(
    "--peers",
    default="openai-agents,agno",
    callback=peer_names,
    help=f"all, none, or some of {', '.join(PEERS)}.",
)
@click.option("--postgres", is_flag=True, help="Also run Sojourn on PostgreSQL, on 1 and 2 nodes.")
@click.option("--repeats", default=3, type=click.IntRange(1), help="Processes for each contender.")
@click.option("--rounds", default=1, type=click.IntRange(1), help="Workload runs in each process.")
@click.option("--launcher", default="python", help="What runs `-m sojourn_server serve`.")
def main(
    workloads: tuple[str, ...],
    peers: list[str],
    postgres: bool,
    repeats: int,
    rounds: int,
    launcher: str,
) -> None:
    """Runs the workloads on Sojourn and its peers in turn, and prints the medians.

    CPU time covers a contender's whole process tree, but neither this driver nor the model.
    Peers are installed under PEERS_CACHE (default: .cache/peers). Aegra needs Python 3.12 or
    later, which AEGRA_PYTHON can name.

    Aegra and --postgres need PostgreSQL installed. Each run starts its own, whose CPU time counts.
    With two nodes, one holds every session and clients talk to the other. The CPU time is that of
    both, and the RSS is the holder's.

    \b
    To profile Sojourn alone on one workload, with py-spy installed:
      chat --peers none --repeats 1 --rounds 10 --launcher "py-spy record -o out.svg -- python"
    """
    for name in peers:
        install(name)
    names = ["sojourn", *(ON_POSTGRES if postgres else ()), *peers]
    samples: Samples = {name: collections.defaultdict(list) for name in names}
    plan = list(workloads or WORKLOADS) * rounds
    for _ in range(repeats):  # Taking turns spreads the machine's noise over all contenders.
        for name, figures in samples.items():
            results = asyncio.run(measure(name, plan, shlex.split(launcher)))
            taken = [item for result in results for item in result.items()]
            print(f"{name}:", *(f"{key}={number(value)}" for key, value in taken), file=sys.stderr)
            for key, value in taken:
                figures[key].append(value)
    print(f"\n{report(samples, peers)}\n")
    print(f"Less is better. The lead is the best peer's figure over Sojourn's. {machine()}.")


main()
