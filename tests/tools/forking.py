"""Tools that fork, for a server or a worker in a process of its own."""

import multiprocessing
import signal

FORK = multiprocessing.get_context("fork")


def spread():
    """Each pool terminates its children as it closes."""
    for _ in range(5):
        with FORK.Pool(2) as pool:
            sizes = pool.map(abs, [-1, -2])
    child = FORK.Process(target=signal.pause)
    child.start()
    child.terminate()
    child.join()
    return [sizes, child.exitcode]


def leave_a_child():
    began = FORK.Event()
    child = FORK.Process(target=lambda: (began.set(), signal.pause()), daemon=True)
    child.start()
    began.wait()
    return child.pid
