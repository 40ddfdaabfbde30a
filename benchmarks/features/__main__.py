"""`make bench-features`"""

import asyncio
import importlib
import pkgutil
import resource
import time
from types import ModuleType

import click

from benchmarks.features import scenarios
from benchmarks.rig import Rig
from benchmarks.table import machine, number, table

NAMES = [module.name for module in pkgutil.iter_modules(scenarios.__path__)]


async def measure(scenario: ModuleType, sizes: tuple[int, ...]) -> str:
    columns = []
    for size in sizes:
        async with Rig.open() as rig:
            columns.append(await scenario.measure(rig, size))
    rows = [[name, *(number(column[name]) for column in columns)] for name in columns[0]]
    return table([[scenario.UNIT, *(f"{size:,}" for size in sizes)], *rows])


async def run(names: list[str], quick: bool) -> None:
    for name in names:
        scenario = importlib.import_module(f"{scenarios.__name__}.{name}")
        began = time.perf_counter()
        figures = await measure(scenario, scenario.QUICK if quick else scenario.SIZES)
        title = str(scenario.__doc__).splitlines()[0]
        print(f"{name} ({time.perf_counter() - began:.0f} s): {title}\n\n{figures}\n", flush=True)
    print(machine())


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(NAMES))
@click.option("--quick", is_flag=True, help="Use small sizes, to check that the scenarios work.")
def main(names: tuple[str, ...], quick: bool) -> None:
    """Runs the scenarios against real server processes, and prints a table for each."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    asyncio.run(run(list(names or NAMES), quick))


main()
