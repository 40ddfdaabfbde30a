"""Nothing that a user's function does can stop its caller, or the loop."""

import asyncio
import contextlib
import functools
import threading
import types

import pytest

from sojourn_server.errors import StartupError
from sojourn_server.hooks import Context
from sojourn_server.tools import FunctionFailed, FunctionTimedOut, UserFunction
from tests.harness import until
from tests.tools.support import CONTEXT


def user(function):
    return UserFunction(function, ".", "somewhere")


def first(where: Context, text):
    return text, where


def unannotated(text, context):
    return text, context


async def by_keyword(text: "OnlyForTypeCheckers", *, where: "Context | None" = None):  # noqa: F821
    return text, where


@functools.wraps(by_keyword)
def decorated(*args, **kwargs):
    return by_keyword(*args, **kwargs)


class Callable:
    async def __call__(self, text, where: "Context"):
        return text, where


@pytest.mark.parametrize(
    "function",
    [first, unannotated, by_keyword, decorated, Callable(), functools.partial(by_keyword)],
)
async def test_the_context_goes_to_the_parameter_that_asks(function):
    assert await user(function)("hi", context=CONTEXT, timeout=60) == ("hi", CONTEXT)


async def test_the_context_goes_nowhere_else():
    def function(context: str = "mine"):
        return context

    assert await user(function)(context=CONTEXT, timeout=60) == "mine"
    assert user(function).name == "function"


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("error", "message"),
    [
        (ValueError("bad \ud800"), "ValueError: bad \ufffd"),
        (SystemExit(3), "SystemExit: 3"),
        (KeyboardInterrupt(), "KeyboardInterrupt"),
        (asyncio.CancelledError(), "CancelledError"),
        (GeneratorExit(), "GeneratorExit"),
        (TimeoutError("its own"), "TimeoutError: its own"),
        (ExceptionGroup("group", [KeyError("k")]), "KeyError: 'k'"),
        (Unprintable(), "Unprintable"),
    ],
    ids=lambda value: type(value).__name__,
)
async def test_whatever_is_raised_becomes_one_exception(error, message, is_async):
    def raises():
        raise error

    async def raises_async():
        raise error

    with pytest.raises(FunctionFailed) as caught:
        await user(raises_async if is_async else raises)(timeout=60)
    assert (type(caught.value), str(caught.value)) == (FunctionFailed, message)


async def test_stop_iteration_from_a_thread_is_a_failure():
    with pytest.raises(FunctionFailed, match="StopIteration"):
        await user(lambda: next(iter(())))(timeout=60)


async def test_a_function_that_cancels_its_own_task_only_fails():
    async def cancels():
        asyncio.current_task().cancel()
        await asyncio.Event().wait()

    with pytest.raises(FunctionFailed, match="CancelledError"):
        await user(cancels)(timeout=60)


@pytest.fixture
def stubborn():
    state = types.SimpleNamespace(began=False, cancelled=False, release=asyncio.Event())

    async def function():
        state.began = True
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        state.cancelled = True
        await state.release.wait()

    state.function = user(function)
    return state


async def test_a_swallowed_cancellation_still_reaches_the_caller(stubborn):
    caller = asyncio.create_task(stubborn.function(timeout=60))
    await until(lambda: stubborn.began)
    caller.cancel()
    await until(lambda: caller.cancelled() and stubborn.cancelled)
    stubborn.release.set()


async def test_a_swallowed_timeout_still_reaches_the_caller(stubborn):
    with pytest.raises(FunctionTimedOut, match=r"timed out after 0\.01 s"):
        await stubborn.function(timeout=0.01)
    await until(lambda: stubborn.cancelled)
    stubborn.release.set()


async def test_hung_threads_hold_up_no_other_call():
    release = threading.Event()
    function = user(lambda hang: release.wait() if hang else "done")
    calls = [function(True, timeout=0.05) for _ in range(200)]
    errors = await asyncio.gather(*calls, return_exceptions=True)
    assert {type(error) for error in errors} == {FunctionTimedOut}
    assert await function(False, timeout=60) == "done"
    release.set()


async def test_a_call_that_got_no_thread_never_runs(monkeypatch):
    monkeypatch.setattr("sojourn_server.tools.threads.MAX_THREADS", 1)
    release, ran = threading.Event(), []
    function = user(lambda n: (ran.append(n), release.wait()))
    holder = asyncio.create_task(function(1, timeout=60))
    await until(lambda: ran)
    with pytest.raises(FunctionFailed, match="not run") as caught:
        await function(2, timeout=0.01)
    assert not isinstance(caught.value, FunctionTimedOut)
    assert await user(lambda: "another function")(timeout=60)
    release.set()
    await holder
    await function(3, timeout=60)
    assert ran == [1, 3]


async def test_idle_threads_end(monkeypatch):
    monkeypatch.setattr("sojourn_server.tools.threads.IDLE_SECONDS", 0.01)
    function = user(threading.current_thread)
    thread = await function(timeout=60)
    await until(lambda: not thread.is_alive())
    assert await function(timeout=60) is not thread


def test_a_generator_is_refused():
    def generator():
        yield

    with pytest.raises(StartupError, match=r"somewhere: .* not yield"):
        user(generator)


def test_a_module_whose_error_cannot_be_printed_is_still_named(tmp_path):
    (tmp_path / "unprintable.py").write_text(f"from {__name__} import *\nraise Unprintable")
    with pytest.raises(StartupError, match=r"cannot import 'unprintable:f': Unprintable$"):
        UserFunction("unprintable:f", str(tmp_path), "somewhere")
