"""A counting tool, and the ways in which a test has its server killed.

With KILL_AT="before 2" or "after 2" the server dies on that side of its second commit. With
KILL_AT="tool" it dies in the tool, once that has taken effect.
"""

import itertools
import os
import signal
from pathlib import Path

from sojourn_server import Context
from sojourn_server.store.journal import Journal

WHERE, _, COMMIT = os.environ.get("KILL_AT", "").partition(" ")


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def charge(ledger: str, context: Context) -> str:
    with Path(ledger).open("a") as file:
        file.write(context.idempotency_key + "\n")
    if WHERE == "tool":
        die()
    return "Charged."


def fatal(append):
    numbers = itertools.count(1)

    def appending(journal, commit, *more):
        doomed = bool(commit.events) and next(numbers) == int(COMMIT)
        if doomed and WHERE == "before":
            die()
        durable = append(journal, commit, *more)
        if doomed:
            durable.add_done_callback(die)
        return durable

    return appending


if COMMIT:
    Journal.append = fatal(Journal.append)
