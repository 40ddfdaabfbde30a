"""`make abuse`"""

import asyncio
import resource
import sys
import time

import click

from benchmarks.abuse import cases, memory  # noqa: F401
from benchmarks.abuse.bystander import Finding, endure
from benchmarks.abuse.case import CASES
from benchmarks.abuse.growth import growth
from benchmarks.abuse.mishaps import MISHAPS, survive
from benchmarks.table import machine, number, table

INPUTS = [*CASES, *MISHAPS]
STUDIES = ["hibernation", "growth", "soak"]
HEADING = ["Input", "The abuser got", "Worst turn, ms", "Loop's CPU, ms", "Peak memory, MiB"]


def row(found: Finding) -> list[str]:
    times = ["not timed" if ms is None else number(ms) for ms in (found.worst_ms, found.busy_ms)]
    return [found.what, "; ".join([found.got, *found.problems]), *times, number(found.peak_mib)]


async def run(names: list[str], minutes: float, attached: bool) -> list[str]:
    """Gives the names of those that failed."""
    rows, failed = [HEADING], []
    for name in (name for name in names if name in INPUTS):
        began = time.monotonic()
        found = await (endure(name, attached=attached) if name in CASES else survive(name))
        rows.append(row(found))
        print(
            f"{'ok' if found.passed else 'FAILED':6} {name} ({time.monotonic() - began:.0f} s):",
            *rows[-1][1:],
            sep="  ",
            file=sys.stderr,
        )
        failed += [] if found.passed else [name]
    if rows[1:]:
        print(f"{table(rows)}\n", flush=True)
    for name in (name for name in names if name in STUDIES):
        study = (
            memory.soak(minutes)
            if name == "soak"
            else growth()
            if name == "growth"
            else memory.hibernation()
        )
        figures, passed = await study
        print(f"{figures}\n", flush=True)
        failed += [] if passed else [name]
    return failed


@click.command(epilog=f"NAMES are any of: {', '.join([*INPUTS, *STUDIES])}.")
@click.argument("names", nargs=-1, type=click.Choice([*INPUTS, *STUDIES]), metavar="[NAMES]...")
@click.option("--minutes", type=click.FloatRange(0.1), default=10, help="The length of the soak.")
@click.option("--attached", is_flag=True, help="The bystander keeps one stream open.")
def main(names: tuple[str, ...], minutes: float, attached: bool) -> None:
    """Times a bystander's turns while another caller brings each abusive input.

    It exits with 1 if a turn fails or takes over 100 ms, or if the server passes 1 GB. With no
    names it runs everything but the soak.
    """
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    failed = asyncio.run(run(list(names or [*INPUTS, "hibernation", "growth"]), minutes, attached))
    print(machine())
    if failed:
        sys.exit(f"Failed: {' '.join(failed)}")


main()
