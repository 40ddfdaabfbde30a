"""What a process has used, read from outside it."""

import contextlib
import ctypes
import sqlite3
import time
from pathlib import Path

import psutil

_libc = ctypes.CDLL(None)


def cpu_seconds(*pids: int) -> float:
    """Of these processes and all their descendants, ended ones included."""
    roots = [psutil.Process(pid) for pid in pids]
    total = 0.0
    for process in [member for root in roots for member in (root, *root.children(recursive=True))]:
        # The process's own clock counts nanoseconds, where /proc counts ticks of 10 ms.
        clock = ctypes.c_int()
        if _libc.clock_getcpuclockid(process.pid, ctypes.byref(clock)) == 0:
            with contextlib.suppress(OSError, psutil.NoSuchProcess):  # it has just ended
                ended = process.cpu_times()
                total += time.clock_gettime(clock.value)
                total += ended.children_user + ended.children_system
    return total


def rss_mib(pid: int) -> float:
    return float(psutil.Process(pid).memory_info().rss / 2**20)


def peak_rss_mib(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def sqlite_bytes(path: Path) -> int:
    """The size that the file will have once its write-ahead log is folded in."""
    query = "select page_count * page_size from pragma_page_count, pragma_page_size"
    with contextlib.closing(sqlite3.connect(path)) as database:
        return int(database.execute(query).fetchone()[0])


def main_thread_seconds(pid: int) -> float:
    """The CPU time of a process's first thread, or 0 once the process has gone."""
    try:
        return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9
    except OSError:
        return 0.0
