"""Calls the user's guards, predicates and other functions from the config."""

import asyncio
import functools
import inspect
import logging
from collections.abc import Callable, Mapping
from typing import Any

from sojourn.adapter.callables import Outline
from sojourn.text import spellings, traceback_of
from sojourn_server.config import resolve
from sojourn_server.config.fields import Function
from sojourn_server.errors import StartupError
from sojourn_server.hooks import Context
from sojourn_server.text import describe
from sojourn_server.tools.threads import Threads

log = logging.getLogger(__name__)


class FunctionFailed(Exception):
    """The function raised something, whatever it was, or never began. The message says what."""


class FunctionTimedOut(FunctionFailed):
    """The function began and its time ran out. It may still be running."""


def secrets_of(context: Context | None) -> list[str]:
    """What to hide in the words of a function that was given this context."""
    return spellings(context.secrets.values()) if context else []


class UserFunction:
    """A function from the config, called so that nothing it does can stop the server.

    An async function runs in a task of its own. A sync one runs in a thread, from a pool of its
    own, so calls that hang hold up no other function. Neither is waited for after a timeout or a
    cancellation: the task is cancelled, and the thread is left to finish.
    """

    logs_failures = True

    def __init__(self, function: Function, folder: str, place: str) -> None:
        self._place = place
        self._function = resolve(function, folder, place)
        try:
            outline = Outline(self._function)
        except TypeError as error:
            raise StartupError(f"{place}: {error}") from None
        if outline.yields:
            raise StartupError(f"{place}: the function must return its result, not yield it")

        self.name, parameters = outline.name, outline.parameters
        self._context = next(filter(outline.is_context, parameters.values()), None)
        self.takes_context = self._context is not None
        self._context_index = list(parameters).index(self._context.name) if self._context else 0
        self.parameters = {name: p for name, p in parameters.items() if p is not self._context}
        """The function's parameters, except the one that takes the Context."""
        self._threads = None if outline.is_async else Threads(self.name)
        self._tasks: set[asyncio.Task[None]] = set()  # The loop holds tasks only weakly.

    async def __call__(
        self, /, *args: Any, context: Context | None = None, timeout: float, **kwargs: Any
    ) -> Any:
        """Calls the function. Raises FunctionFailed, FunctionTimedOut or a cancellation."""
        return await self.apply(args, kwargs, context, timeout)

    async def apply(
        self,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        context: Context | None,
        timeout: float,
    ) -> Any:
        """Calls the function, whose own keywords may here include `context` and `timeout`."""
        if wanted := self._context:
            if wanted.kind is not wanted.KEYWORD_ONLY and self._context_index <= len(args):
                args = (*args[: self._context_index], context, *args[self._context_index :])
            else:
                kwargs = {**kwargs, wanted.name: context}
        loop = asyncio.get_running_loop()
        bound = functools.partial(self._function, *args, **kwargs)
        call = _Invocation(bound, loop.create_future(), context)
        task = loop.create_task(call.run(self._threads))
        timer = loop.call_later(timeout, call.expire, timeout)
        try:
            return await call.outcome
        except FunctionFailed as failure:
            if self.logs_failures and failure.__cause__:
                log.warning(
                    "%s failed\n%s",
                    self._place,
                    traceback_of(failure.__cause__, secrets_of(context)),
                )
            raise
        finally:
            timer.cancel()
            if task.cancel():
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)

    def taking(self, *names: str, besides: str = "") -> "UserFunction":
        """Checks that it accepts these arguments, and returns self. `besides` goes by keyword."""
        others = [parameter for name, parameter in self.parameters.items() if name != besides]
        try:
            inspect.Signature(others).bind(*names)
        except TypeError:
            wanted = ", ".join([*names, "and a Context if it likes"]) if names else "only a Context"
            raise StartupError(f"{self._place}: the function must take {wanted}") from None
        return self


class _Invocation:
    """One run of a function. The first of its end, timeout and cancellation settles `outcome`."""

    def __init__(
        self, function: Callable[[], Any], outcome: asyncio.Future[Any], context: Context | None
    ) -> None:
        self.outcome = outcome
        self._function = function
        self._context = context
        self._awaits_thread = False

    async def run(self, threads: Threads | None) -> None:
        if self.outcome.done():
            return
        try:
            value = await self._in_thread(threads) if threads else self._function()
            # A sync decorator around an async function also returns an awaitable.
            if inspect.isawaitable(value):
                value = await value
        except BaseException as error:  # SystemExit would stop the event loop if it left the task.
            self._fail(FunctionFailed(describe(error, secrets_of(self._context))), error)
        else:
            if not self.outcome.done():
                self.outcome.set_result(value)

    def expire(self, timeout: float) -> None:
        if self._awaits_thread:
            self._fail(FunctionFailed("not run: too many earlier calls have yet to return"))
        else:
            self._fail(FunctionTimedOut(f"timed out after {timeout:g} s"))

    async def _in_thread(self, threads: Threads) -> Any:
        self._awaits_thread = True
        running = await threads.start(self._begin)
        self._awaits_thread = False
        try:
            value, error = await running
        except asyncio.CancelledError:
            threads.abandon(running)
            raise
        if error is not None:
            raise error
        return value

    def _begin(self) -> Any:
        # A thread may come free just as the caller is told that nothing ran, and then nothing must.
        return None if self.outcome.done() else self._function()

    def _fail(self, failure: FunctionFailed, cause: BaseException | None = None) -> None:
        if not self.outcome.done():
            failure.__cause__ = cause
            self.outcome.set_exception(failure)
