"""Takes one call from its arguments to its result, whatever the function does."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import functools
import inspect
import logging
import threading
from collections.abc import AsyncIterable, Awaitable, Callable, Generator, Iterable, Iterator
from typing import Any

from sojourn import v1 as pb
from sojourn.adapter import sources
from sojourn.adapter.functions import Function
from sojourn.adapter.results import failure_of, result, result_of
from sojourn.adapter.values import MAX_ITEMS, MAX_RESULT_BYTES, Reading
from sojourn.context import Context
from sojourn.text import describe, spellings, traceback_of, without_credentials, without_values

_QUICK_VALUES = 500
_QUICK_CHARS = 8192
_QUICK_LEVELS = 8

InThread = Callable[[Callable[[], Any]], Awaitable[Any]]
Write = Callable[[Any, Reading], pb.ToolResult]

log = logging.getLogger("sojourn.tools")
_running: set[asyncio.Task[None]] = set()  # The loop holds tasks only weakly.


async def run(tool: Function, arguments_json: str, context: Context) -> pb.ToolResult:
    """Runs a call. It raises nothing but a cancellation, which also sets `context.cancelled`."""
    call = Call(tool, arguments_json, context, _in_new_thread)
    try:
        return await call.result
    except asyncio.CancelledError:
        call.cancel()
        raise


async def _in_new_thread(work: Callable[[], Any]) -> Any:
    """In a pool, a call that hangs would starve the rest, and keep the process alive."""
    done: concurrent.futures.Future[Any] = concurrent.futures.Future()
    done.set_running_or_notify_cancel()
    variables = contextvars.copy_context()
    threading.Thread(target=lambda: done.set_result(variables.run(work)), daemon=True).start()
    return await asyncio.wrap_future(done)


class Call:
    """A call under way. It has a task of its own, since a function may ignore a cancellation."""

    def __init__(
        self,
        tool: Function,
        arguments_json: str,
        context: Context,
        in_thread: InThread,
        write: Write = result_of,
    ) -> None:
        """Begins it. `in_thread` runs work that may block, and that work never raises."""
        self._tool, self._arguments_json, self._context = tool, arguments_json, context
        self._in_thread, self._write = in_thread, write
        self._secrets = spellings([*tool.secrets, *context.secrets.values()])
        self._beginning = threading.Lock()
        self._stopped = False
        self._pieces = _Pieces()
        self.began = False
        """Whether any of the user's code has run. After `cancel`, it no longer changes."""
        self.result: asyncio.Future[pb.ToolResult] = asyncio.get_running_loop().create_future()
        self.task = asyncio.create_task(self._run())
        _running.add(self.task)
        self.task.add_done_callback(_running.discard)

    def cancel(self) -> None:
        with self._beginning:
            self._stopped = True
        self._context.cancelled.set()
        self.task.cancel()

    async def _run(self) -> None:
        try:
            outcome = await self._outcome()
        except BaseException as error:  # SystemExit would stop the event loop if it left the task.
            outcome = await self._failed_on_loop(error)
        if not self.result.done():
            self.result.set_result(outcome)

    async def _outcome(self) -> pb.ToolResult:
        begun = self._begin() if self._begins_quickly() else await self._in_thread(self._begin)
        if isinstance(begun, pb.ToolResult):
            return begun
        [value] = begun
        while inspect.isawaitable(value):
            value = await value
        if isinstance(value, AsyncIterable):
            is_cursor = sources.is_cursor(value)
            async for item in value:
                piece = sources.named_row(value, item) if is_cursor else item
                if not self._pieces.add(piece) or self._stopped:
                    break
                await asyncio.sleep(0)  # A generator that never waits would hold the loop.
            value = self._pieces.items
        if _is_quick(value):
            return self._returned(value)
        reading = functools.partial(sources.through_loop, asyncio.get_running_loop())
        written: pb.ToolResult = await self._in_thread(lambda: self._returned(value, reading))
        return written

    async def _failed_on_loop(self, error: BaseException) -> pb.ToolResult:
        if not self._stopped and not _is_quick(self._pieces.items):
            with contextlib.suppress(RuntimeError):  # There is no thread to be had.
                failed: pb.ToolResult = await self._in_thread(
                    functools.partial(self._failed, error)
                )
                return failed
        return self._failed(error)

    def _begins_quickly(self) -> bool:
        """Calling an async function only makes its coroutine, but its arguments are read first."""
        arguments, tool = self._arguments_json, self._tool
        nested = (
            tool.has_definitions and arguments.count("{") + arguments.count("[") > _QUICK_LEVELS
        )
        return tool.is_async and len(arguments) <= _QUICK_CHARS and not nested

    def _begin(self) -> pb.ToolResult | tuple[Any]:
        """Calls the function, and returns its result, or else what must still be awaited."""
        with self._beginning:
            if self._stopped:
                return result(["Not run: it was cancelled."], pb.TOOL_OUTCOME_SKIPPED)
            self.began = True
        try:
            call = self._tool.bind(self._arguments_json, self._context)
        except BaseException as error:  # Validators are the user's code, and may raise anything.
            secrets, plain = self._secrets_for_errors(), type(error) is ValueError
            why = without_credentials(str(error), secrets) if plain else describe(error, secrets)
            return result([f"Invalid arguments: {why}"], pb.TOOL_OUTCOME_FAILED)
        try:
            value = call()
        except BaseException as error:
            return self._failed(error)
        # A sync decorator around an async function also returns an awaitable.
        if inspect.isawaitable(value) or isinstance(value, AsyncIterable):
            return (value,)
        # This thread also reads the value, since a cursor works only in the thread that made it.
        return self._returned(value)

    def _returned(self, value: Any, reading: Reading = iter) -> pb.ToolResult:
        try:
            # A generator's body is the tool's work, so an exception in it is a failure.
            if inspect.isgenerator(value):
                value = self._drained(reading(_with_last_word(value)))
            written = self._write(value, reading)
        except BaseException as error:
            return self._failed(error)
        if self._secrets:
            written.content = without_values(written.content, self._secrets)
        return written

    def _drained(self, generator: Iterable[Any]) -> list[Any]:
        for item in generator:
            if not self._pieces.add(item) or self._stopped:
                break
        return self._pieces.items

    def _failed(self, error: BaseException) -> pb.ToolResult:
        secrets = self._secrets_for_errors()
        if not (self._stopped and isinstance(error, asyncio.CancelledError)):
            where = f"the tool {self._tool.name} failed in the session {self._context.session_id}"
            log.warning("%s\n%s", where, traceback_of(error, secrets))
        return failure_of(error, secrets, () if self._stopped else self._pieces.items)

    def _secrets_for_errors(self) -> list[str]:
        """What the tool holds is looked up only now, since it may have renewed a key."""
        return [*self._secrets, *spellings(self._tool.held_secrets())]


def _with_last_word(generator: Generator[Any, Any, Any]) -> Iterator[Any]:
    if (returned := (yield from generator)) is not None:
        yield returned


class _Pieces:
    """What a generator has yielded, up to the limits of a result."""

    def __init__(self) -> None:
        self.items: list[Any] = []
        self._size = 0

    def add(self, item: Any) -> bool:
        if len(self.items) == MAX_ITEMS or self._size > MAX_RESULT_BYTES:
            self.items.append(f"[Left out: all after the first {len(self.items)} items]")
            return False
        self._size += len(item) if isinstance(item, str | bytes) else 0
        self.items.append(item)
        return True


def _is_quick(value: Any) -> bool:
    """Whether it is a little plain data, which takes less time to write than to hand over."""
    queue = [value]
    for item in queue:
        if type(item) in (dict, list, tuple):
            if len(queue) + len(item) > _QUICK_VALUES:
                return False
            queue += item.values() if type(item) is dict else item
        elif type(item) is str:
            if len(item) > 2**16:
                return False
        elif type(item) not in (int, float, bool, type(None)):
            return False
    return True
