"""Runs plain code on the event loop in slices, so that a long computation holds nobody up.

The code marks where it may be interrupted with `pause`, and stays synchronous. A thread would need
no marks, but it would have to be chosen before the cost is known, and would fight for the GIL.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, AnyStr, ParamSpec, TypeVar

from greenlet import getcurrent, greenlet

from sojourn_server.clock import Pace

PIECE_SIZE = 3 * 2**18
"""About a millisecond of copying, hashing or encoding. Pieces of this size join up in base64."""

_P = ParamSpec("_P")
_T = TypeVar("_T")


class _Runner(greenlet):
    pace: Pace


class _Spares(threading.local):
    """A new greenlet costs ten times a switch, so each thread keeps one."""

    runner: _Runner | None = None


_spares = _Spares()


async def sliced(work: Callable[_P, _T], *args: _P.args, **keywords: _P.kwargs) -> _T:
    """Calls a function, and lets other tasks run at its pauses. A quick one is never suspended."""
    runner, _spares.runner = _spares.runner or _Runner(_serve), None
    runner.parent = caller = getcurrent()
    runner.pace, runner.gr_context = Pace(), caller.gr_context
    returned: list[_T] = []
    runner.switch([work, args, keywords, returned])
    while not returned:
        try:
            await runner.pace.breathe()
        except BaseException:
            runner.throw()
            raise
        runner.switch()
    runner.gr_context, _spares.runner = None, runner
    return returned[0]


def _serve(job: list[Any]) -> None:
    while True:
        job[3].append(job[0](*job[1], **job[2]))
        # A spare runner must keep nothing of its last job alive.
        job.clear()
        job = _yield()


def _yield() -> Any:
    caller = getcurrent().parent
    assert caller is not None
    return caller.switch()


def pause() -> None:
    """Lets other tasks run, if the code is under `sliced` and has had its share of the loop."""
    if type(runner := getcurrent()) is _Runner and runner.pace.is_due():
        _yield()


def paced(items: Iterable[_T]) -> Iterator[_T]:
    """The items, with a pause before each."""
    for item in items:
        pause()
        yield item


def in_pieces(data: AnyStr, size: int = PIECE_SIZE) -> Iterator[AnyStr]:
    """Text or bytes in consecutive pieces, with a pause before each."""
    return (data[start : start + size] for start in paced(range(0, len(data), size)))
