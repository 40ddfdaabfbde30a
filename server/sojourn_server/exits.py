"""Ends the process where users' code would keep it alive."""

import contextlib
import logging
import os
import sys
import threading

_THREADS_SECONDS = 2

log = logging.getLogger(__name__)


def within(seconds: float, status: int, cause: str) -> None:
    """Ends the process after this long, unless it has ended by then. The store survives that."""

    def end() -> None:
        log.warning("exiting, although %s", cause)
        os._exit(status)

    timer = threading.Timer(seconds, end)
    timer.daemon = True
    timer.start()


def despite_threads(status: int) -> None:
    """Python waits at exit for every thread that is no daemon, such as an open connection's."""
    others = [
        t.name for t in threading.enumerate() if not t.daemon and t is not threading.main_thread()
    ]
    if others:
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        within(_THREADS_SECONDS, status, f"threads still run: {', '.join(others)}")
