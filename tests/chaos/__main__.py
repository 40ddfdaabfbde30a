"""A chaos run of any length. It exits with 1, and keeps the servers' logs, if a promise broke.

SIGTERM ends the faults early, and still checks.
"""

import argparse
import asyncio
import itertools
import os
import shutil
import signal
import sys
import tempfile
import threading
from pathlib import Path

import click

from tests.chaos.run import Chaos

parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
parser.add_argument("--kills", type=int, default=100, help="other faults come in proportion")
parser.add_argument("--reloads", type=int, default=0, help="with --kills 0, no stream may end")
parser.add_argument("--postgres", action="store_true", help="two nodes on a throw-away database")
parser.add_argument("--seats", type=int, default=6, help="sessions in use, with 3 clients each")
parser.add_argument("--seed", type=int, default=0, help="fixes the faults' order, not their timing")
options = parser.parse_args()

folder = Path(tempfile.mkdtemp(prefix="sojourn-chaos-"))
chaos = Chaos(
    folder,
    postgres=options.postgres,
    seed=options.seed,
    seats=options.seats,
    calm=not options.kills,
)
stopping = threading.Event()
signal.signal(signal.SIGTERM, lambda *_: stopping.set())
label = f"Process {os.getpid()} in {folder}"
schedule = chaos.schedule(options.kills, options.reloads)
with click.progressbar(schedule, label=label, file=sys.stderr) as faults:
    problems = asyncio.run(chaos.run(itertools.takewhile(lambda _: not stopping.is_set(), faults)))
for name, figure in (*chaos.figures.items(), ("problems", len(problems))):
    print(f"{name.replace('_', ' '):24}{figure:>10,}")
if problems:
    sys.exit("\n".join(problems))
shutil.rmtree(folder)
