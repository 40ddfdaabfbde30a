"""Hooks open and close what tools share, and nothing that they leave keeps the process alive."""

import contextlib
import signal

import pytest

from sojourn.adapter import lifespans
from sojourn_server import StartupError
from sojourn_server.testing import ScriptedServer
from tests.harness import ServerProcess


async def test_every_form_of_hook_is_entered_in_order_and_left_in_reverse():
    told = []

    def generator(name="generator"):
        told.append(name)
        yield
        told.append(f"/{name}")

    async def async_generator(name="async"):
        told.append(name)
        yield
        told.append(f"/{name}")

    def fails_to_close():
        yield
        raise OSError("stuck")

    async def start_only():
        told.append("start")

    manager = contextlib.contextmanager(generator)
    async_manager = contextlib.asynccontextmanager(async_generator)
    hooks = [generator, async_generator, fails_to_close, manager("a"), lambda: async_manager("b")]
    with pytest.raises(KeyError):
        async with lifespans([*hooks, start_only]):
            raise KeyError
    assert " ".join(told) == "generator async a b start /b /a /async /generator"


async def test_a_hook_that_fails_stops_start_up_and_the_earlier_ones_are_left():
    closed = []

    def first():
        yield
        closed.append("first")

    def pool():
        raise OSError("cannot reach postgres://app:hunter2@db/shop")

    with pytest.raises(StartupError, match=r"lifespan pool failed: OSError: .*app:\[secret\]@db"):
        async with ScriptedServer(lifespan=[first, pool]):
            pass
    assert closed == ["first"]


HOOKS = """
import pathlib, threading
import sojourn_server.server

def leaky():
    threading.Thread(target=threading.Event().wait, name="pool-worker").start()
    yield
    pathlib.Path("closed").touch()

def stuck():
    sojourn_server.server.CLOSING_SECONDS = 0.1
    yield
    threading.Event().wait()
"""


def serving(folder, hook):
    (folder / "hooks.py").write_text(HOOKS)
    return ServerProcess(folder, f'lifespan = ["hooks:{hook}"]\nshutdown_grace = 0')


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_closes_the_hooks_and_ends_the_process_despite_their_threads(tmp_path, how):
    with serving(tmp_path, "leaky") as server:
        assert server.stop(how) == 0
    assert (tmp_path / "closed").exists()
    assert "threads still run: pool-worker" in server.log


def test_a_hook_that_never_closes_does_not_keep_the_process_alive(tmp_path):
    with serving(tmp_path, "stuck") as server:
        assert server.stop() == 1
    assert "the server has not stopped" in server.log
