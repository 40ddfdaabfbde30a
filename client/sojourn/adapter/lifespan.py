"""Hooks that open what tools share, such as a pool of connections, and close it at the end."""

import asyncio
import contextlib
import inspect
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any

from sojourn.text import describe, traceback_of

CLOSE_SECONDS = 10

log = logging.getLogger("sojourn.tools")


class LifespanError(Exception):
    """A hook could not be entered. The message names it and the cause, without credentials."""


@contextlib.asynccontextmanager
async def lifespans(functions: Iterable[Any]) -> AsyncIterator[None]:
    """Enters each hook in order, on the event loop, and leaves them in the reverse order.

    A hook is a context manager, a function that returns one, or a generator function that yields
    once. Each may be sync or async. A function that returns None only runs at the start.
    """
    async with contextlib.AsyncExitStack() as stack:
        for function in functions:
            name = getattr(function, "__name__", type(function).__name__)
            try:
                leave = await _enter(function)
            except (Exception, SystemExit) as error:
                log.error("the lifespan %s failed\n%s", name, traceback_of(error))
                raise LifespanError(f"the lifespan {name} failed: {describe(error)}") from None
            stack.push_async_callback(_leave, name, leave)
        yield


async def _enter(function: Any) -> Callable[[], Any]:
    """Returns what leaves it. That is never told of an error, so code after a bare yield runs."""
    made = function if _is_manager(function) else function()
    if inspect.iscoroutine(made):
        made = await made
    if inspect.isasyncgen(made):
        made = contextlib.asynccontextmanager(lambda generator: generator)(made)
    elif inspect.isgenerator(made):
        made = contextlib.contextmanager(lambda generator: generator)(made)
    if isinstance(made, contextlib.AbstractAsyncContextManager):
        await made.__aenter__()
        return lambda: made.__aexit__(None, None, None)
    if isinstance(made, contextlib.AbstractContextManager):
        made.__enter__()
        return lambda: made.__exit__(None, None, None)
    if made is not None:
        raise TypeError(f"it must yield or return a context manager, not a {type(made).__name__}")
    return lambda: None


def _is_manager(value: Any) -> bool:
    managers = (contextlib.AbstractContextManager, contextlib.AbstractAsyncContextManager)
    return isinstance(value, managers)


async def _leave(name: str, leave: Callable[[], Any]) -> None:
    try:
        async with asyncio.timeout(CLOSE_SECONDS):
            if isinstance(leaving := leave(), Awaitable):
                await leaving
    except (Exception, SystemExit) as error:
        log.error("the lifespan %s failed to close\n%s", name, traceback_of(error))
