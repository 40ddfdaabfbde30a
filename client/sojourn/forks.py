"""Keeps a child that a tool forks, as `multiprocessing` does, from acting as a part of Sojourn.

A child that kept the signal handlers could not be terminated. One that kept a lock or a socket
would hold it after its parent had died, and so stop a restart and leave clients waiting.
"""

import contextlib
import functools
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

STOP_SIGNALS: dict[int, Any] = {
    signal.SIGTERM: signal.SIG_DFL,
    signal.SIGINT: signal.default_int_handler,
}
"""Each with the handler that a Python program starts with."""
_HANG_UP: dict[int, Any] = {signal.SIGHUP: signal.SIG_DFL} if hasattr(signal, "SIGHUP") else {}
_HANDLED = STOP_SIGNALS | _HANG_UP

# Without this flag, a default timeout would make the parent's descriptor non-blocking too.
_UNCHANGED = socket.SOCK_STREAM | getattr(socket, "SOCK_NONBLOCK", 0)

_descriptors: list[int] = []
_ports: list[int] = []
_forking = threading.local()


class _Handler(functools.partial[Any]):
    """A signal handler of Sojourn's. A child keeps any that the program has set for itself."""


def leave_grpc_behind() -> None:
    """Call it before gRPC's first use. Its fork handlers crash the child of a busy process."""
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")


def on_stop_signals(handler: Callable[[int, Any], object]) -> None:
    """Handles SIGTERM and SIGINT in this process alone."""
    _watch_forks()
    for number in STOP_SIGNALS:
        signal.signal(number, _Handler(handler))


def on_hang_up(handler: Callable[[int, Any], object]) -> None:
    """Handles SIGHUP in this process alone, also one that has been held back until now."""
    _watch_forks()
    for number in _HANG_UP:
        signal.signal(number, _Handler(handler))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])


def unshared_descriptor(descriptor: int) -> contextlib.AbstractContextManager[None]:
    return _listed(_descriptors, descriptor)


def unshared_port(port: int) -> contextlib.AbstractContextManager[None]:
    """Covers the sockets that listen on it, and the connections that they have accepted."""
    return _listed(_ports, port)


@contextlib.contextmanager
def _listed(numbers: list[int], number: int) -> Iterator[None]:
    _watch_forks()
    numbers.append(number)
    try:
        yield
    finally:
        numbers.remove(number)


@functools.cache
def _watch_forks() -> None:
    if hasattr(os, "fork"):
        os.register_at_fork(before=_hold, after_in_parent=_release, after_in_child=_part)


def _hold() -> None:
    """A signal that came before the child had its own handlers would be lost."""
    vars(_forking).setdefault("masks", []).append(
        signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED)
    )


def _release() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.masks.pop())


def _part() -> None:
    try:
        signal.set_wakeup_fd(-1)
        for number, usual in _HANDLED.items():
            if isinstance(signal.getsignal(number), _Handler):
                signal.signal(number, usual)
        # The numbers stay taken, since the objects that own them may yet close them.
        with Path(os.devnull).open("rb") as nothing:
            for descriptor in [*_descriptors, *_sockets()]:
                os.dup2(nothing.fileno(), descriptor, inheritable=False)
    finally:
        _release()


def _sockets() -> Iterator[int]:
    """gRPC does not tell its descriptors, so they are found by their port."""
    for entry in list(Path("/dev/fd").iterdir()) if _ports else ():
        with contextlib.suppress(OSError):  # It is no socket.
            view = socket.SocketType(socket.AF_INET6, _UNCHANGED, 0, int(entry.name))
            try:
                address = view.getsockname()
            finally:
                view.detach()
            if isinstance(address, tuple) and address[1] in _ports:
                yield int(entry.name)
