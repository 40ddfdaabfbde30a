"""The blocking API, which runs the async classes over BlockingIO with one line for each method."""

import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterator
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, Unpack

from sojourn._client import DEFAULT_ADDRESS, AsyncClient, ClientOptions
from sojourn._io import BlockingIO, finish
from sojourn._reply import Chunk, Reply, T
from sojourn._session import AsyncSession
from sojourn._session.waits import Waits
from sojourn._turn import AsyncStream
from sojourn._workflow import AsyncWorkflow

P = ParamSpec("P")
R = TypeVar("R")


def _adapt(method: Callable[..., Any], convert: Callable[[Any], Any]) -> Any:
    @functools.wraps(method)
    def adapted(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return convert(method(self._async, *args, **kwargs))

    return adapted


def _blocks(
    method: Callable[Concatenate[Any, P], Awaitable[R]],
) -> Callable[Concatenate[Any, P], R]:
    return _adapt(method, finish)  # type: ignore[no-any-return]


def _iterates(
    method: Callable[Concatenate[Any, P], AsyncIterator[R]],
) -> Callable[Concatenate[Any, P], Generator[R, None, None]]:
    return _adapt(method, _iterate)  # type: ignore[no-any-return]


def _streams(
    method: Callable[Concatenate[Any, P], AsyncStream[R]],
) -> Callable[Concatenate[Any, P], "Stream[R]"]:
    return _adapt(method, Stream)  # type: ignore[no-any-return]


def _gives(
    wrap: Callable[[Any], R], method: Callable[Concatenate[Any, P], object]
) -> Callable[Concatenate[Any, P], R]:
    def convert(made: object) -> R:
        return wrap(finish(made) if isinstance(made, Awaitable) else made)

    return _adapt(method, convert)  # type: ignore[no-any-return]


def _iterate(items: Any) -> Generator[Any, None, None]:
    try:
        while True:
            yield finish(anext(items))
    except StopAsyncIteration:
        return
    finally:
        finish(items.aclose())


class Stream(Generic[T]):
    """A turn's text as it comes. After the last chunk, `reply` says how the turn stands.

    Nothing is sent until the stream is entered or iterated. Leaving it never stops the turn.
    """

    def __init__(self, stream: AsyncStream[T]) -> None:
        self._async = stream

    @property
    def turn(self) -> int:
        """The turn's number, once the stream was entered or has yielded."""
        return self._async.turn

    @property
    def reply(self) -> Reply[T]:
        """What `call` would have returned. The stream must have been read to its end."""
        return self._async.reply

    def finish(self) -> Reply[T]:
        """Skips the rest of the text and returns the reply."""
        return finish(self._async.finish())

    close = _blocks(AsyncStream.close)

    def __iter__(self) -> Iterator[Chunk]:
        return self

    def __next__(self) -> Chunk:
        try:
            return finish(anext(self._async))
        except StopAsyncIteration:
            raise StopIteration from None

    def __enter__(self) -> Self:
        finish(self._async.__aenter__())
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _session(session: AsyncSession) -> "Session":
    return Session(session)


class _Waits:
    def __init__(self, target: Waits) -> None:
        self._async = target

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.id!r})"

    @property
    def id(self) -> str:
        """The session's id. It is known before the session is created."""
        return self._async.id

    reviews = _blocks(Waits.reviews)
    approve = _blocks(Waits.approve)
    deny = _blocks(Waits.deny)
    held_reply = _blocks(Waits.held_reply)
    give_result = _blocks(Waits.give_result)
    questions = _blocks(Waits.questions)
    answer = _blocks(Waits.answer)
    decline = _blocks(Waits.decline)
    give_secrets = _blocks(Waits.give_secrets)
    retry_tool = _blocks(Waits.retry_tool)


class Session(_Waits):
    """A conversation on the server, from `Client.session`. Threads can share it."""

    call = _blocks(AsyncSession.call)
    stream = _streams(AsyncSession.stream)
    cast = _blocks(AsyncSession.cast)
    wait = _blocks(AsyncSession.wait)
    follow = _streams(AsyncSession.follow)
    outcome = _blocks(AsyncSession.outcome)
    retry = _blocks(AsyncSession.retry)
    stream_retry = _streams(AsyncSession.stream_retry)
    cast_retry = _blocks(AsyncSession.cast_retry)
    rewind = _blocks(AsyncSession.rewind)
    edit = _blocks(AsyncSession.edit)
    stream_edit = _streams(AsyncSession.stream_edit)
    cast_edit = _blocks(AsyncSession.cast_edit)
    regenerate = _blocks(AsyncSession.regenerate)
    stream_regenerate = _streams(AsyncSession.stream_regenerate)
    cast_regenerate = _blocks(AsyncSession.cast_regenerate)
    steer = _blocks(AsyncSession.steer)
    cancel = _blocks(AsyncSession.cancel)
    cancel_call = _blocks(AsyncSession.cancel_call)
    pause = _blocks(AsyncSession.pause)
    resume = _blocks(AsyncSession.resume)
    active_turn = _blocks(AsyncSession.active_turn)
    outage = _blocks(AsyncSession.outage)
    queue = _blocks(AsyncSession.queue)
    turns = _iterates(AsyncSession.turns)

    events = _iterates(AsyncSession.events)
    updates = _iterates(AsyncSession.updates)
    transcript = _blocks(AsyncSession.transcript)
    search = _iterates(AsyncSession.search)
    redact = _blocks(AsyncSession.redact)
    anchor = _blocks(AsyncSession.anchor)
    anchors = _iterates(AsyncSession.anchors)
    reset = _blocks(AsyncSession.reset)
    compact = _blocks(AsyncSession.compact)
    read_blob = _blocks(AsyncSession.read_blob)
    export = _blocks(AsyncSession.export)

    start_loop = _blocks(AsyncSession.start_loop)
    loops = _iterates(AsyncSession.loops)
    pause_loop = _blocks(AsyncSession.pause_loop)
    resume_loop = _blocks(AsyncSession.resume_loop)
    stop_loop = _blocks(AsyncSession.stop_loop)
    run_loop = _blocks(AsyncSession.run_loop)
    retry_loop = _blocks(AsyncSession.retry_loop)
    signal = _blocks(AsyncSession.signal)

    info = _blocks(AsyncSession.info)
    chat = _blocks(AsyncSession.chat)
    slash = _blocks(AsyncSession.slash)
    update = _blocks(AsyncSession.update)
    annotate = _blocks(AsyncSession.annotate)
    set_owner = _blocks(AsyncSession.set_owner)
    give_feedback = _blocks(AsyncSession.give_feedback)
    withdraw_feedback = _blocks(AsyncSession.withdraw_feedback)
    set_tools = _blocks(AsyncSession.set_tools)
    tools = _blocks(AsyncSession.tools)
    preview_request = _blocks(AsyncSession.preview_request)
    model_request = _blocks(AsyncSession.model_request)
    fork = _gives(_session, AsyncSession.fork)
    delete = _blocks(AsyncSession.delete)


class Workflow(_Waits):
    """An instance of a workflow, from `Client.start_workflow` or `Client.workflow`."""

    info = _blocks(AsyncWorkflow.info)
    wait = _blocks(AsyncWorkflow.wait)
    follow = _iterates(AsyncWorkflow.follow)
    steer = _blocks(AsyncWorkflow.steer)
    replace = _blocks(AsyncWorkflow.replace)
    cancel = _blocks(AsyncWorkflow.cancel)
    retry = _blocks(AsyncWorkflow.retry)


class _ClientOverBlockingIO(AsyncClient):
    _io_class = BlockingIO


class Client:
    """A blocking connection to a Sojourn server, with the arguments and methods of AsyncClient.

    It runs no event loop, and threads can share it.
    """

    def __init__(self, address: str = DEFAULT_ADDRESS, **options: Unpack[ClientOptions]) -> None:
        self._async = _ClientOverBlockingIO(address, **options)

    session = _gives(Session, AsyncClient.session)
    list_sessions = _iterates(AsyncClient.list_sessions)
    session_page = _blocks(AsyncClient.session_page)
    search_sessions = _iterates(AsyncClient.search_sessions)
    search_page = _blocks(AsyncClient.search_page)
    watch_sessions = _iterates(AsyncClient.watch_sessions)
    get_session = _blocks(AsyncClient.get_session)
    delete_session = _blocks(AsyncClient.delete_session)
    import_session = _gives(Session, AsyncClient.import_session)
    start_workflow = _gives(Workflow, AsyncClient.start_workflow)
    workflow = _gives(Workflow, AsyncClient.workflow)
    usage = _iterates(AsyncClient.usage)
    memories = _iterates(AsyncClient.memories)
    erase = _blocks(AsyncClient.erase)
    delete_memories = _blocks(AsyncClient.delete_memories)
    deliver_due = _blocks(AsyncClient.deliver_due)
    reload_config = _blocks(AsyncClient.reload_config)
    close = _blocks(AsyncClient.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
